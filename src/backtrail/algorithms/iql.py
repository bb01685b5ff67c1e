"""IQL: values from logged actions alone, and cloning weighted by advantage. Kostrikov et al. 2021.

It acts from the actor and never from Q, which is untrained on actions that were not logged.
"""

from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field

from backtrail.algorithms.base import ACTOR_CRITIC_UPDATES, Algorithm, Report, Step, Task
from backtrail.algorithms.losses import advantage_weights, cloning_loss, td_error
from backtrail.algorithms.networks import ActorNetwork, Critic, actor_and_critic
from backtrail.algorithms.optimising import Trained, move_towards, warmed_rate
from backtrail.models import Actor
from backtrail.models.model import subkey
from backtrail.replay.batch import Batch, PerRow


def expectile_loss(advantage: PerRow, expectile: float) -> PerRow:
    """|expectile - 1(u < 0)| u²: above 0.5, V leans towards the better logged actions."""
    return jnp.where(advantage < 0, 1 - expectile, expectile) * advantage**2


class IQLState(eqx.Module):
    actor: Trained[ActorNetwork]
    critic: Trained[Critic]
    target: Critic


def _without_v(critic: Critic) -> Critic:
    return replace(critic, v_head=None)


class IQL(Algorithm):
    name: ClassVar = "iql"
    action_kinds: ClassVar = ("discrete", "continuous", "composite")
    earliest_stop: ClassVar = ACTOR_CRITIC_UPDATES
    traced: ClassVar = ("learning_rate", "target_rate", "expectile", "temperature")

    target_rate: float = Field(0.01, gt=0, le=1)
    """The share of the way that the target network moves at each update."""
    expectile: float = Field(0.7, gt=0, lt=1)
    """0.5 values a state as the logger plays it; nearer 1, by its best logged actions."""
    temperature: float = Field(2.0, ge=0)
    """Multiplies the advantage, which is in units of the reward's spread. 0 is cloning."""
    smallest_weight: float = Field(0.1, ge=0, le=1)
    """The least weight that a logged action gets in cloning."""
    largest_weight: float = Field(20.0, ge=1)
    """The greatest weight that a logged action gets in cloning."""

    def init(self, task: Task, seed: int) -> IQLState:
        actor, critic = actor_and_critic(task, seed, q_heads=2, v_head=True)
        return IQLState(Trained.of(actor), Trained.of(critic), _without_v(critic))

    def update(
        self, state: IQLState, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[IQLState, Report]:
        # All three losses use V from before this step, which saves a pass and lets them run side by side.
        old = state.critic.network
        target = batch.target(lambda: old.v(batch.encode_next(old.encoder)))
        logged_q = state.target.lowest_q(batch.encode(state.target.encoder), batch.action)

        def critic_loss(critic: Critic) -> tuple[Array, tuple[dict[str, Array], Array, Array]]:
            latent = batch.encode(critic.encoder, subkey(key, 0))
            advantage = logged_q - critic.v(latent, subkey(key, 1))
            errors = [
                td_error(q, target, batch) for q in critic.q(latent, batch.action, subkey(key, 2))
            ]
            td_loss = batch.mean(errors[0] ** 2 + errors[1] ** 2, batch.has_target)
            value_loss = batch.mean(expectile_loss(advantage, self.expectile))
            metrics = {"td_loss": td_loss, "value_loss": value_loss, "q": batch.mean(logged_q)}
            return td_loss + value_loss, (metrics, advantage, jnp.abs(errors[0]))

        critic, (metrics, advantage, errors) = state.critic.descend(critic_loss, self.learning_rate)
        weights = advantage_weights(
            advantage, self.temperature, self.smallest_weight, self.largest_weight
        )

        def policy_loss(actor: ActorNetwork) -> tuple[Array, Array]:
            latent = actor.latent(batch, old, subkey(key, 3))
            loss = batch.mean(weights * cloning_loss(actor.head, latent, batch, subkey(key, 4)))
            return loss, loss

        actor, cloning = state.actor.descend(policy_loss, self.learning_rate)
        metrics |= {
            "loss": metrics["td_loss"] + metrics["value_loss"] + cloning,
            "policy_loss": cloning,
        }
        rate = warmed_rate(self.target_rate, step)
        slow = move_towards(state.target, _without_v(critic.network), rate)
        return IQLState(actor, critic, slow), Report(metrics, errors)

    def actor(self, state: IQLState) -> Actor:
        return state.actor.network.as_actor(state.critic.network)
