"""ReBRAC: TD3+BC with a cloning penalty in the target too, and normalised critics. Tarasov et al. 2023."""

from typing import ClassVar

import jax.numpy as jnp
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
from backtrail.replay.batch import Batch, PerRow


class ReBRAC(Deterministic):
    name: ClassVar = "rebrac"
    traced: ClassVar = (*Deterministic.traced, "actor_penalty", "critic_penalty")

    actor_penalty: float = Field(0.1, ge=0)
    critic_penalty: float = Field(0.01, ge=0)

    def init(self, task: Task, seed: int) -> TD3State:
        return td3_state(self, task, seed, critic_layers=task.layers.replace(layer_norm=True))

    def update(
        self, state: TD3State, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[TD3State, Report]:
        def actor_loss(critic: Critic, latent: Array, action: Array) -> Array:
            return self.actor_loss(critic.lowest_q(latent, action), action, batch)

        return td3_step(
            self, state, batch, step, key, actor_loss, lambda a: self.next_penalty(a, batch)
        )

    def actor_loss(self, q: Array, action: Array, batch: Batch) -> Array:
        """actor_penalty * squared distance - Q / mean|Q|."""
        distance = batch.mean(((action - batch.action) ** 2).sum(-1))
        return self.actor_penalty * distance - normalised_value(q, batch)

    def next_penalty(self, action: Array, batch: Batch) -> PerRow:
        """The squared distance from the logged next action, where there is one."""
        assert batch.next_action is not None and batch.has_next_action is not None
        distance = ((action - batch.next_action) ** 2).sum(-1)
        return self.critic_penalty * jnp.where(batch.has_next_action, distance, 0)
