"""MARWIL: cloning, with more weight on decisions that turned out better than usual. Wang et al. 2018."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field

from backtrail.algorithms.base import ACTOR_CRITIC_UPDATES, Algorithm, Report, Step, Task
from backtrail.algorithms.losses import advantage_weights, cloning_loss, td_error
from backtrail.algorithms.networks import ActorNetwork, Critic, actor_and_critic
from backtrail.algorithms.optimising import Trained, warmed_rate
from backtrail.models import Actor
from backtrail.models.model import subkey
from backtrail.replay.batch import Batch
from backtrail.replay.devices import across_devices


class MARWILState(eqx.Module):
    actor: Trained[ActorNetwork]
    critic: Trained[Critic]
    mean_square: Array
    """A running mean of the squared advantage, which starts from the first batch's."""


class MARWIL(Algorithm):
    name: ClassVar = "marwil"
    action_kinds: ClassVar = ("discrete", "continuous", "composite")
    earliest_stop: ClassVar = ACTOR_CRITIC_UPDATES
    whole_returns: ClassVar = True
    traced: ClassVar = ("learning_rate", "beta")

    beta: float = Field(2.0, ge=0)
    """How strongly actions that turned out well are preferred. 0 is cloning."""
    smallest_weight: float = Field(0.1, ge=0, le=1)
    """The least weight that a logged action gets in cloning."""
    largest_weight: float = Field(100.0, ge=1)
    """The greatest weight that a logged action gets in cloning."""

    def init(self, task: Task, seed: int) -> MARWILState:
        actor, critic = actor_and_critic(task, seed, q_heads=0, v_head=True)
        return MARWILState(Trained.of(actor), Trained.of(critic), np.ones((), np.float32))  # type: ignore[arg-type]

    def update(
        self, state: MARWILState, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[MARWILState, Report]:
        old = state.critic.network
        returns = batch.target(lambda: old.v(batch.encode_next(old.encoder)))

        def value_loss(critic: Critic) -> tuple[Array, tuple[Array, Array]]:
            value = critic.v(batch.encode(critic.encoder, subkey(key, 0)), subkey(key, 1))
            error = td_error(value, returns, batch)
            square = batch.mean(error**2, batch.has_target)
            return square / 2, (square, -error)

        critic, (square, advantage) = state.critic.descend(value_loss, self.learning_rate)
        change = across_devices(square) - state.mean_square
        mean_square = state.mean_square + warmed_rate(0.01, step) * change
        scale = self.beta / jnp.sqrt(mean_square + 1e-8)
        weights = advantage_weights(advantage, scale, self.smallest_weight, self.largest_weight)

        def policy_loss(actor: ActorNetwork) -> tuple[Array, Array]:
            latent = actor.latent(batch, old, subkey(key, 2))
            loss = batch.mean(weights * cloning_loss(actor.head, latent, batch, subkey(key, 3)))
            return loss, loss

        actor, cloning = state.actor.descend(policy_loss, self.learning_rate)
        metrics = {"loss": cloning + square / 2, "policy_loss": cloning, "value_loss": square / 2}
        return MARWILState(actor, critic, mean_square), Report(metrics, jnp.abs(advantage))

    def actor(self, state: MARWILState) -> Actor:
        return state.actor.network.as_actor(state.critic.network)
