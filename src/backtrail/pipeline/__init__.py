"""Recurring runs, their state and promotion."""

from backtrail.pipeline.project import Project
from backtrail.pipeline.steps import Need, Output, Skip, Step, StepContext

__all__ = ["Need", "Output", "Project", "Skip", "Step", "StepContext"]
