"""Playing environments, and recording what happens."""

from backtrail.rollouts.controllers import Decision
from backtrail.rollouts.results import Rollout
from backtrail.rollouts.rolling import rollout
from backtrail.rollouts.wrapper import Record

__all__ = ["Decision", "Record", "Rollout", "rollout"]
