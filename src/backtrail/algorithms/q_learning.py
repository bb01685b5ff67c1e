"""What the Q-learning algorithms for discrete actions share: their state, settings and step."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field, PositiveInt

from backtrail.algorithms.base import Algorithm, Report, Step, Task
from backtrail.algorithms.losses import best_value, pick, td_error
from backtrail.algorithms.networks import acting_head
from backtrail.algorithms.optimising import Trained, move_towards, warmed_rate
from backtrail.models import Actor, ActorConfig
from backtrail.models.heads import ScoreHead
from backtrail.models.model import subkey
from backtrail.replay.batch import Batch

Penalty = Callable[[ScoreHead, Array, Array], tuple[Array, dict[str, Array]]]
"""From the head, the latent and the Q-values to a term of the loss, and metrics."""


class QState(eqx.Module):
    q: Trained[Actor]
    target: Actor


class QLearning(Algorithm):
    """Abstract: each algorithm defines `update` by calling `q_step`."""

    earliest_stop: ClassVar = 40
    traced: ClassVar[tuple[str, ...]] = ("learning_rate", "target_rate")

    target_rate: float = Field(0.01, gt=0, le=1)
    """The share of the way that the target network moves at each update."""
    target_every: PositiveInt | None = None
    """Copy the target network this often, instead of moving it a little at every update."""
    double: bool = True
    """Choose the next action with one network and value it with the other (Double DQN)."""
    duelling: bool = False
    """Learn a state's value and each action's advantage apart (a duelling network)."""

    def actor(self, state: QState) -> Actor:
        return state.q.network


def q_state(settings: QLearning, task: Task, seed: int, **head_settings: Any) -> QState:
    head = acting_head(task, duelling=settings.duelling, **head_settings)
    q = ActorConfig(encoder=task.encoder, head=head).build(seed=seed)
    return QState(Trained.of(q), q)


def q_step(
    settings: QLearning,
    state: QState,
    batch: Batch,
    step: Step,
    key: PRNGKeyArray,
    penalty: Penalty | None = None,
) -> tuple[QState, Report]:
    """A step on (Q(s, a) - r - d Q'(s', best allowed a'))² plus the penalty.

    The error is squared because Huber's loss does not estimate a mean, and so misjudges rare rewards.
    """

    def next_value() -> Array:
        # One network chooses and the other scores, so that their errors do not compound.
        chooser = state.q.network if settings.double else state.target
        choosing = chooser.head(batch.encode_next(chooser.encoder), batch.next_allowed)["scores"]
        scoring = _head(state.target).values(batch.encode_next(state.target.encoder))
        return best_value(choosing, scoring)

    target = batch.target(next_value)

    def loss(q: Actor) -> tuple[Array, Report]:
        latent = batch.encode(q.encoder, subkey(key, 0))
        values = _head(q).values(latent, subkey(key, 1))
        taken = pick(values, batch.action)
        error = td_error(taken, target, batch)
        td_loss = batch.mean(error**2, batch.has_target)
        extra, metrics = penalty(_head(q), latent, values) if penalty else (0.0, {})
        metrics |= {"loss": td_loss + extra, "td_loss": td_loss, "q": batch.mean(taken)}
        return metrics["loss"], Report(metrics, jnp.abs(error))

    q, report = state.q.descend(loss, settings.learning_rate)
    if settings.target_every is None:
        rate = warmed_rate(settings.target_rate, step)
    else:
        rate = jnp.where((step + 1) % settings.target_every == 0, 1.0, 0.0)
    return QState(q, move_towards(state.target, q.network, rate)), report


def _head(q: Actor) -> ScoreHead:
    assert isinstance(q.head, ScoreHead)
    return q.head
