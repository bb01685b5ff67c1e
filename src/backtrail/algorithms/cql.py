"""Discrete CQL: Double DQN, plus a penalty on actions that the log does not support. Kumar et al. 2020."""

from typing import ClassVar

from jaxtyping import Array, PRNGKeyArray
from pydantic import Field

from backtrail.algorithms.base import Report, Step, Task
from backtrail.algorithms.losses import cross_entropy
from backtrail.algorithms.q_learning import QLearning, QState, q_state, q_step
from backtrail.models.heads import ScoreHead
from backtrail.replay.batch import Batch


class DiscreteCQL(QLearning):
    name: ClassVar = "cql"
    traced: ClassVar = (*QLearning.traced, "conservatism")

    conservatism: float = Field(0.3, ge=0)
    """The penalty's weight, beside errors in units of the reward's spread. A large one just clones."""

    def init(self, task: Task, seed: int) -> QState:
        return q_state(self, task, seed)

    def update(
        self, state: QState, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[QState, Report]:
        def penalty(
            head: ScoreHead, latent: Array, values: Array
        ) -> tuple[Array, dict[str, Array]]:
            gap = batch.mean(cross_entropy(values, batch.action, batch.allowed))
            return self.conservatism * gap, {"conservative_gap": gap}

        return q_step(self, state, batch, step, key, penalty)
