"""The former name of `ProcessGroup`."""

from backtrail.training.parallel import ProcessGroup as Team

__all__ = ["Team"]
