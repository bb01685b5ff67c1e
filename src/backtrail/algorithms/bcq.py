"""Discrete BCQ: Double DQN among the actions that a clone of the log finds likely. Fujimoto et al. 2019.

The head applies that filter, so it holds in the target and when acting alike.
"""

from typing import ClassVar

from jaxtyping import Array, PRNGKeyArray
from pydantic import Field

from backtrail.algorithms.base import Report, Step, Task
from backtrail.algorithms.losses import cross_entropy
from backtrail.algorithms.q_learning import QLearning, QState, q_state, q_step
from backtrail.models.heads import ScoreHead
from backtrail.replay.batch import Batch


class BCQ(QLearning):
    name: ClassVar = "bcq"

    threshold: float = Field(0.3, ge=0, le=1)
    """The least chance of an action, relative to the clone's favourite. 0 is DQN, and 1 is cloning."""
    logit_penalty: float = Field(0.01, ge=0)
    """The weight of a penalty on the clone's squared logits, which keeps it from certainty."""

    def init(self, task: Task, seed: int) -> QState:
        return q_state(self, task, seed, threshold=self.threshold)

    def update(
        self, state: QState, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[QState, Report]:
        def cloning(
            head: ScoreHead, latent: Array, values: Array
        ) -> tuple[Array, dict[str, Array]]:
            assert head.behaviour is not None
            logits = head.behaviour.values(latent)
            loss = batch.mean(cross_entropy(logits, batch.action, batch.allowed))
            size = batch.mean((logits**2).mean(-1))
            return loss + self.logit_penalty * size, {"cloning_loss": loss}

        return q_step(self, state, batch, step, key, cloning)
