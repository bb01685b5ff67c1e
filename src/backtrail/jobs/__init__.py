"""The calls that users make, on this machine or on a cluster."""

from backtrail.jobs.evaluating import evaluate
from backtrail.jobs.training import train

__all__ = ["evaluate", "train"]
