"""The compiled loop, checkpoints, progress and metrics."""

from backtrail.training.fitting import fit
from backtrail.training.monitor import Progress

__all__ = ["Progress", "fit"]
