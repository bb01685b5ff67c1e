"""One file per algorithm: settings, explicit state and a pure update."""

from backtrail.algorithms.base import Algorithm, Report, Task
from backtrail.algorithms.networks import acting_head
from backtrail.algorithms.optimising import Trained
from backtrail.algorithms.registry import register_algorithm, suitable
from backtrail.replay.batch import Batch

__all__ = [
    "Algorithm",
    "Batch",
    "Report",
    "Task",
    "Trained",
    "acting_head",
    "register_algorithm",
    "suitable",
]
