"""Live steps of many agents into preallocated buffers."""

from backtrail.collect.collector import Collector
from backtrail.collect.outputs import Finished, Inputs, TrainingBatch
from backtrail.collect.router import Router
from backtrail.collect.trajectory import Trajectory

__all__ = ["Collector", "Finished", "Inputs", "Router", "TrainingBatch", "Trajectory"]
