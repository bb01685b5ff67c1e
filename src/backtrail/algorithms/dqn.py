"""DQN, in its Double form by default. Mnih et al. 2015; van Hasselt et al. 2016.

Nothing holds it to the logged actions, so it suits logs in which every action was tried everywhere.
"""

from typing import ClassVar

from jaxtyping import PRNGKeyArray

from backtrail.algorithms.base import Report, Step, Task
from backtrail.algorithms.q_learning import QLearning, QState, q_state, q_step
from backtrail.replay.batch import Batch


class DQN(QLearning):
    name: ClassVar = "dqn"

    def init(self, task: Task, seed: int) -> QState:
        return q_state(self, task, seed)

    def update(
        self, state: QState, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[QState, Report]:
        return q_step(self, state, batch, step, key)
