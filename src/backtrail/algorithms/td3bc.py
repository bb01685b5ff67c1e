"""TD3+BC: TD3 whose actor also stays near the logged action. Fujimoto and Gu 2021."""

from typing import ClassVar

from jaxtyping import Array, PRNGKeyArray
from pydantic import Field

from backtrail.algorithms.base import Report, Step, Task
from backtrail.algorithms.deterministic import (
    Deterministic,
    TD3State,
    normalised_value,
    td3_state,
    td3_step,
)
from backtrail.algorithms.networks import Critic
from backtrail.replay.batch import Batch


class TD3BC(Deterministic):
    name: ClassVar = "td3bc"
    traced: ClassVar = (*Deterministic.traced, "alpha", "cloning")

    alpha: float = Field(2.5, ge=0)
    """The weight of the value. 0 is cloning."""
    cloning: float = Field(1.0, ge=0)
    """The weight of the squared distance from the logged action."""
    centred: bool = True
    """Scale values by their size around the log's usual value. The paper's way is `false`."""

    def init(self, task: Task, seed: int) -> TD3State:
        return td3_state(self, task, seed)

    def update(
        self, state: TD3State, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[TD3State, Report]:
        def actor_loss(critic: Critic, latent: Array, action: Array) -> Array:
            return self.actor_loss(critic.one_q(0, latent, action), action, batch)

        return td3_step(self, state, batch, step, key, actor_loss)

    def actor_loss(self, q: Array, action: Array, batch: Batch) -> Array:
        """-alpha Q / mean|Q| + cloning * (the mean over dimensions of the squared distance)."""
        distance = batch.mean(((action - batch.action) ** 2).mean(-1))
        return self.cloning * distance - self.alpha * normalised_value(q, batch, self.centred)
