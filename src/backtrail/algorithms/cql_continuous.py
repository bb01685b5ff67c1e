"""Continuous CQL: SAC, plus a penalty on the values of actions unlike the log's. Kumar et al. 2020."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field, NonNegativeInt, PositiveInt

from backtrail.algorithms.base import ACTOR_CRITIC_UPDATES, Algorithm, Report, Step, Task
from backtrail.algorithms.losses import gaussian_log_density, td_error
from backtrail.algorithms.networks import ActorNetwork, Critic, actor_and_critic
from backtrail.algorithms.optimising import Trained, move_towards, warmed_rate
from backtrail.models import Actor
from backtrail.models.heads import GaussianHead
from backtrail.models.model import subkey
from backtrail.replay.batch import Batch, PerRow
from backtrail.replay.chance import as_normal, uniform
from backtrail.replay.devices import own_rows

PerDraw = Float[Array, "rows draws"]
_TEMPERATURE_RATE = 0.01
"""Faster than the networks', or the entropy bonus drowns small differences for thousands of updates."""


def squash(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
    """tanh of a Gaussian draw, and its log density, which includes tanh's Jacobian."""
    raw = mean + jnp.exp(log_std) * noise
    log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
    return jnp.tanh(raw), gaussian_log_density(raw, mean, log_std) - log_slope.sum(-1)


def sampled_gap(drawn_q: PerDraw, log_density: PerDraw, logged_q: PerRow) -> PerRow:
    """An importance-sampled log of the integral of exp Q(s, ·), less the logged action's Q."""
    return jax.nn.logsumexp(drawn_q - log_density, axis=1) - math.log(drawn_q.shape[1]) - logged_q


def _draw(
    actor: ActorNetwork, latent: Array, noise: Array, key: PRNGKeyArray | None = None
) -> tuple[Array, Array]:
    """Actions and log densities for noise of shape (rows, draws, size)."""
    assert isinstance(actor.head, GaussianHead)
    mean, log_std, _ = actor.head.unsquashed(latent, key)
    return squash(mean[:, None], log_std[:, None], noise)


class CQLState(eqx.Module):
    actor: Trained[ActorNetwork]
    critic: Trained[Critic]
    target: Critic
    log_temperature: Trained[Array]


class ContinuousCQL(Algorithm):
    name: ClassVar = "cql"
    action_kinds: ClassVar = ("continuous",)
    earliest_stop: ClassVar = ACTOR_CRITIC_UPDATES
    traced: ClassVar = ("learning_rate", "target_rate", "conservatism")

    target_rate: float = Field(0.01, gt=0, le=1)
    """The share of the way that the target network moves at each update."""
    conservatism: float = Field(0.3, ge=0)
    """Per unit of the values' spread, since the errors that it guards against grow with that."""
    cloning_updates: NonNegativeInt = 2000
    """The actor is also drawn to the logged action at first, while values are still meaningless."""
    draws: PositiveInt = 2
    """Actions from each of the uniform, the policy here and the policy at the next state."""

    def init(self, task: Task, seed: int) -> CQLState:
        actor, critic = actor_and_critic(task, seed, q_heads=2, squashed=True)
        log_temperature: Array = np.full((), -1.0, np.float32)  # type: ignore[assignment]
        return CQLState(Trained.of(actor), Trained.of(critic), critic, Trained.of(log_temperature))

    def update(
        self, state: CQLState, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[CQLState, Report]:
        old, (rows, size) = state.critic.network, batch.action.shape
        spread = own_rows(lambda n: uniform(key, (n, 4, self.draws, size)), rows).swapaxes(0, 1)
        noise = as_normal(spread[1:])
        acting = state.actor.network
        here = acting.latent(batch, old)
        there = acting.next_latent(batch, old) if batch.bootstraps else here
        proposals = [
            (2 * spread[0] - 1, jnp.full((rows, self.draws), -size * math.log(2))),
            _draw(acting, here, noise[0]),
            _draw(acting, there, noise[1]),
        ]
        drawn, log_density = (
            jnp.concatenate(part, axis=1) for part in zip(*proposals, strict=True)
        )
        target = batch.target(
            lambda: state.target.lowest_q(batch.encode_next(state.target.encoder), drawn[:, -1])
        )

        def critic_loss(critic: Critic) -> tuple[Array, Report]:
            # Every action is scored at this state, the logged one first, in one pass.
            actions = jnp.concatenate([batch.action[:, None], drawn], axis=1)
            latent = jnp.repeat(
                batch.encode(critic.encoder, subkey(key, 0)), actions.shape[1], axis=0
            )
            values = [
                q.reshape(rows, -1)
                for q in critic.q(latent, actions.reshape(-1, size), subkey(key, 1))
            ]
            errors = [td_error(q[:, 0], target, batch) for q in values]
            td_loss = batch.mean(errors[0] ** 2 + errors[1] ** 2, batch.has_target)
            gaps = [sampled_gap(q[:, 1:], log_density, q[:, 0]) for q in values]
            gap = batch.mean(gaps[0] + gaps[1])
            loss = td_loss + self.conservatism * critic.gain * gap
            metrics = {"loss": loss, "td_loss": td_loss, "conservative_gap": gap}
            return loss, Report(metrics | {"q": batch.mean(values[0][:, 0])}, jnp.abs(errors[0]))

        def actor_loss(actor: ActorNetwork) -> tuple[Array, Array]:
            latent = actor.latent(batch, old, subkey(key, 2))
            action, log_density = _draw(actor, latent, noise[2, :, :1], subkey(key, 3))
            entropy = -batch.mean(log_density[:, 0])
            value = batch.mean(old.lowest_q(batch.encode(old.encoder), action[:, 0]))
            distance = batch.mean(((action[:, 0] - batch.action) ** 2).sum(-1))
            cloning = jnp.where(batch.bootstraps & (step < self.cloning_updates), distance, 0)
            return cloning - value - jnp.exp(state.log_temperature.network) * entropy, entropy

        critic, report = state.critic.descend(critic_loss, self.learning_rate)
        actor, entropy = state.actor.descend(actor_loss, self.learning_rate)
        log_temperature, _ = state.log_temperature.descend(
            lambda value: (value * (entropy + size), None), _TEMPERATURE_RATE
        )
        slow = move_towards(state.target, critic.network, warmed_rate(self.target_rate, step))
        return CQLState(actor, critic, slow, log_temperature), report

    def actor(self, state: CQLState) -> Actor:
        return state.actor.network.as_actor(state.critic.network)
