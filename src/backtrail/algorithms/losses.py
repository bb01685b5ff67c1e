"""The mathematics that several algorithms share, as pure functions over rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from backtrail.models.heads import GaussianHead, Mask, ScoreHead, forbid
from backtrail.replay.batch import Batch, PerRow

PerAction = Float[Array, "rows actions"]
Vectors = Float[Array, "*rows size"]


def pick(values: PerAction, action: Int[Array, " rows"]) -> PerRow:
    """Each row's value of its action. Indexing would make the gradient a slow scatter."""
    return jnp.where(jnp.arange(values.shape[-1]) == action[:, None], values, 0).sum(-1)


def cross_entropy(logits: PerAction, action: Int[Array, " rows"], allowed: Mask = None) -> PerRow:
    """log(sum over allowed b of exp logits[b]) - logits[action]. With Q as logits, CQL's penalty."""
    masked = forbid(logits, allowed)
    top = jax.lax.stop_gradient(masked.max(-1))
    return top + jnp.log(jnp.exp(masked - top[:, None]).sum(-1)) - pick(logits, action)


def best_value(choosing: PerAction, scoring: PerAction, allowed: Mask = None) -> PerRow:
    """One network's value of the allowed action that another prefers."""
    return pick(scoring, forbid(choosing, allowed).argmax(-1))


def gaussian_log_density(value: Vectors, mean: Vectors, log_std: Vectors) -> Array:
    distance = (value - mean) * jnp.exp(-log_std)
    return -(0.5 * distance**2 + log_std + 0.5 * math.log(2 * math.pi)).sum(-1)


def gaussian_cloning(action: Vectors, mean: Vectors, log_std: Vectors) -> Array:
    """Squared error for the mean, plus a term that fits the spread and is 0 in value.

    Fitting both by likelihood would make the mean's gradient grow as the spread shrinks.
    """
    spread = -gaussian_log_density(action, jax.lax.stop_gradient(mean), log_std)
    return ((mean - action) ** 2).sum(-1) + spread - jax.lax.stop_gradient(spread)


def cloning_loss(
    head: ScoreHead | GaussianHead,
    latent: Array,
    batch: Batch,
    key: PRNGKeyArray | None = None,
) -> PerRow:
    """How badly a head predicts each logged action: cross-entropy, squared error, or their sum."""
    if isinstance(head, ScoreHead):
        return cross_entropy(head.values(latent, key), batch.action, batch.allowed)
    mean, log_std, logits = head.unsquashed(latent, key)
    if not logits:
        return gaussian_cloning(batch.action, jnp.tanh(mean), log_std)
    # A table puts the labels of discrete parts after the continuous entries.
    size = head.config.size
    loss = gaussian_cloning(batch.action[:, :size], jnp.tanh(mean), log_std)
    for place, part in enumerate(logits):
        loss += cross_entropy(part, batch.action[:, size + place].astype(jnp.int32))
    return loss


def advantage_weights(
    advantage: PerRow, temperature: Any, smallest: float, largest: float
) -> PerRow:
    """exp(temperature * advantage), within limits. No gradient passes.

    The floor keeps the actor cloning in states whose value is still overestimated, where every
    weight would otherwise vanish.
    """
    return jnp.clip(jnp.exp(temperature * jax.lax.stop_gradient(advantage)), smallest, largest)


def td_error(value: PerRow, target: PerRow, batch: Batch) -> PerRow:
    """Zero for rows that have no target."""
    return jnp.where(batch.has_target, value - jax.lax.stop_gradient(target), 0)
