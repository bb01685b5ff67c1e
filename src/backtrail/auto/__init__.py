"""The default: stack cheap models, try networks where they can help, and keep the stages."""

from backtrail.auto.choosing import fit_auto
from backtrail.auto.request import TrainingRequest

__all__ = ["TrainingRequest", "fit_auto"]
