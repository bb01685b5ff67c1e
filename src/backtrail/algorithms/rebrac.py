"""ReBRAC: TD3+BC with a cloning penalty in the target too, and normalised critics. Tarasov et al. 2023.

With a `temperature`, better logged actions are cloned more, as in TD3-AWR. Jackson et al. 2025.
"""

from typing import Any, ClassVar

import jax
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
from backtrail.algorithms.losses import advantage_weights
from backtrail.algorithms.networks import Critic
from backtrail.replay.batch import Batch, PerRow
from backtrail.replay.devices import across_devices

_LARGEST_WEIGHT = 20


class ReBRAC(Deterministic):
    name: ClassVar = "rebrac"
    traced: ClassVar = (*Deterministic.traced, "actor_penalty", "critic_penalty")

    actor_penalty: float = Field(0.1, ge=0)
    """The weight of the actor's squared distance from the logged action."""
    critic_penalty: float = Field(0.01, ge=0)
    """The weight of the next action's squared distance from the logged one, in the target."""
    critic_layer_norm: bool = True
    centred: bool = True
    """Scale values by their size around the log's usual value. The paper's way is `false`."""
    temperature: float = Field(0.0, ge=0)
    """Clone better logged actions more, by exp(temperature * standardised advantage)."""

    def init(self, task: Task, seed: int) -> TD3State:
        return td3_state(self, task, seed)

    def update(
        self, state: TD3State, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[TD3State, Report]:
        def actor_loss(critic: Critic, latent: Array, action: Array) -> Array:
            q = critic.lowest_q(latent, action)
            if not self.temperature:
                return self.actor_loss(q, action, batch)
            advantage = critic.lowest_q(latent, batch.action) - q
            return self.actor_loss(q, action, batch, self.cloning_weights(advantage, batch))

        return td3_step(
            self, state, batch, step, key, actor_loss, lambda a: self.next_penalty(a, batch)
        )

    def actor_loss(self, q: Array, action: Array, batch: Batch, weights: Any = 1) -> Array:
        """actor_penalty * weighted squared distance - Q / mean|Q|."""
        distance = batch.mean(weights * ((action - batch.action) ** 2).sum(-1))
        return self.actor_penalty * distance - normalised_value(q, batch, self.centred)

    def cloning_weights(self, advantage: PerRow, batch: Batch) -> PerRow:
        """exp(temperature * standardised advantage), with a mean of 1."""
        advantage = jax.lax.stop_gradient(advantage - across_devices(batch.mean(advantage)))
        spread = jnp.sqrt(across_devices(batch.mean(advantage**2)) + 1e-12)
        weights = advantage_weights(advantage / spread, self.temperature, 0, _LARGEST_WEIGHT)
        return weights / jnp.maximum(across_devices(batch.mean(weights)), 1e-12)

    def next_penalty(self, action: Array, batch: Batch) -> PerRow:
        """The squared distance from the logged next action, where there is one."""
        assert batch.next_action is not None and batch.has_next_action is not None
        distance = ((action - batch.next_action) ** 2).sum(-1)
        return self.critic_penalty * jnp.where(batch.has_next_action, distance, 0)
