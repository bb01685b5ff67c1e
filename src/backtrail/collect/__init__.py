"""Live steps of many agents into preallocated buffers; rollouts and their recording."""

from backtrail.collect.choosers import Decision
from backtrail.collect.collector import Collector
from backtrail.collect.outputs import Finished, Inputs, TrainingBatch
from backtrail.collect.results import Rollout
from backtrail.collect.rollouts import rollout
from backtrail.collect.router import Router
from backtrail.collect.trajectory import Trajectory
from backtrail.collect.wrapper import Record

__all__ = [
    "Collector",
    "Decision",
    "Finished",
    "Inputs",
    "Record",
    "Rollout",
    "Router",
    "TrainingBatch",
    "Trajectory",
    "rollout",
]
