"""What TD3 and its offline descendants share: their state, settings and step."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field, PositiveInt

from backtrail.algorithms.base import ACTOR_CRITIC_UPDATES, Algorithm, Report, Step, Task
from backtrail.algorithms.losses import td_error
from backtrail.algorithms.networks import ActorNetwork, Critic, actor_and_critic
from backtrail.algorithms.optimising import Trained, move_towards, warmed_rate, when
from backtrail.models import Actor
from backtrail.models.model import subkey
from backtrail.replay.batch import Batch, PerRow
from backtrail.replay.chance import as_normal, uniform
from backtrail.replay.devices import across_devices, own_rows

ActorLoss = Callable[[Critic, Array, Array], Array]
"""From the critic, its latent and the actor's actions to the actor's loss."""


class TD3State(eqx.Module):
    actor: Trained[ActorNetwork]
    critic: Trained[Critic]
    target_actor: ActorNetwork
    target_critic: Critic


class Deterministic(Algorithm):
    """Abstract: each algorithm defines `update` by calling `td3_step`."""

    action_kinds: ClassVar = ("continuous",)
    earliest_stop: ClassVar = ACTOR_CRITIC_UPDATES
    traced: ClassVar[tuple[str, ...]] = ("learning_rate", "target_rate", "target_noise")

    target_rate: float = Field(0.02, gt=0, le=1)
    """The share of the way that the target networks move at each update of the actor."""
    target_noise: float = Field(0.2, ge=0)
    """The deviation of the noise added to the next action, on a scale of -1..1."""
    noise_clip: float = Field(0.5, ge=0)
    """The largest size of that noise."""
    delay: PositiveInt = 2
    """Updates of the critics for each of the actor."""
    critics: int = Field(2, ge=1, le=10)
    """The number of critics. Targets take the lowest of their values."""
    critic_layer_norm: bool = False
    """Layer norm in the critics alone, which bounds their values of unlogged actions."""

    def actor(self, state: TD3State) -> Actor:
        return state.actor.network.as_actor(state.critic.network)


def td3_state(settings: Deterministic, task: Task, seed: int) -> TD3State:
    layers = task.layers.replace(layer_norm=task.layers.layer_norm or settings.critic_layer_norm)
    actor, critic = actor_and_critic(task, seed, q_heads=settings.critics, critic_layers=layers)
    return TD3State(Trained.of(actor), Trained.of(critic), actor, critic)


def normalised_value(q: PerRow, batch: Batch, centred: bool) -> Array:
    """The mean of Q over the mean of |Q|, so that cloning keeps its weight as values grow.

    Networks learn values less a constant. The papers' |Q| includes it, and `centred` leaves it out:
    then no shift of the rewards matters, but the value weighs several times as much.
    """
    whole = q if centred else q + batch.value_offset
    size = across_devices(batch.mean(jnp.abs(jax.lax.stop_gradient(whole))))
    return batch.mean(q) / jnp.maximum(size, 0.1)


def td3_step(
    settings: Deterministic,
    state: TD3State,
    batch: Batch,
    step: Step,
    key: PRNGKeyArray,
    actor_loss: ActorLoss,
    next_penalty: Callable[[Array], PerRow] | None = None,
) -> tuple[TD3State, Report]:
    """Critics move towards r + d (min Q'(s', a') - next_penalty(a')), with a' the target actor's, blurred."""

    def next_value() -> PerRow:
        actor, critic = state.target_actor, state.target_critic
        action = actor.head(actor.next_latent(batch, critic))["mean"]
        rows, size = action.shape
        noise = settings.target_noise * as_normal(own_rows(lambda n: uniform(key, (n, size)), rows))
        action = jnp.clip(
            action + jnp.clip(noise, -settings.noise_clip, settings.noise_clip), -1, 1
        )
        value = critic.lowest_q(batch.encode_next(critic.encoder), action)
        return value - next_penalty(action) if next_penalty else value

    target = batch.target(next_value)

    def critic_loss(critic: Critic) -> tuple[Array, Report]:
        values = critic.q(
            batch.encode(critic.encoder, subkey(key, 0)), batch.action, subkey(key, 1)
        )
        errors = [td_error(q, target, batch) for q in values]
        loss = batch.mean(sum((error**2 for error in errors), jnp.zeros(())), batch.has_target)
        return loss, Report({"loss": loss, "q": batch.mean(values[0])}, jnp.abs(errors[0]))

    def improve_actor(trained: Trained[ActorNetwork]) -> Trained[ActorNetwork]:
        # Against the critic from before this step, so that the two can learn side by side.
        critic = state.critic.network

        def loss(actor: ActorNetwork) -> tuple[Array, None]:
            action = actor.head(actor.latent(batch, critic, subkey(key, 2)), key=subkey(key, 3))
            return actor_loss(critic, batch.encode(critic.encoder), action["mean"]), None

        return trained.descend(loss, settings.learning_rate)[0]

    is_actors_turn = (step + 1) % settings.delay == 0
    critic, report = state.critic.descend(critic_loss, settings.learning_rate)
    actor = when(is_actors_turn, improve_actor, state.actor)
    rate = warmed_rate(settings.target_rate, step)
    targets = when(
        is_actors_turn,
        lambda slow: move_towards(slow, (actor.network, critic.network), rate),
        (state.target_actor, state.target_critic),
    )
    return TD3State(actor, critic, *targets), report
