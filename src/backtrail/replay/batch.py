"""The batch that an algorithm sees, gathered from a table inside the compiled loop."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from backtrail.coding import ACTION, REWARD
from backtrail.episodes import gather
from backtrail.replay.devices import across_devices
from backtrail.replay.table import BatchLayout, Table

PerRow = Float[Array, " rows"]


class Batch(eqx.Module):
    """Rows, or sequences laid end to end as rows; `encode` and `mean` hide the difference.

    Rewards are scaled, continuous actions lie in -1..1, and `discount` is gamma to the power of
    the steps taken, or 0 after a termination.
    """

    inputs: dict[str, Array]
    """The coded columns that `encode` gives to an encoder."""
    action: Array
    """The position of each logged label, or the action's entries in -1..1."""
    reward: PerRow
    """The scaled, discounted sum of up to `n_step` rewards."""
    discount: PerRow
    """What the next state's value is multiplied by."""
    has_target: Bool[Array, " rows"]
    """False where the reward or the next state is unknown."""
    weight: PerRow
    """The sampler's weight for each row, times the log's."""
    real: Bool[Array, " rows"] | None = None
    """False for padding and burn-in."""
    next_inputs: dict[str, Array] | None = None
    next_slot: Int[Array, "sequences time"] | None = None
    """Sequences have one more slot of inputs than rows; this is the slot of each row's next state."""
    allowed: Bool[Array, "rows actions"] | None = None
    """A mask over the labels, or None if all are allowed."""
    next_allowed: Bool[Array, "rows actions"] | None = None
    """The same for the next state."""
    next_action: Array | None = None
    has_next_action: Bool[Array, " rows"] | None = None
    value_range: Float[Array, " 2"] | None = None
    value_offset: Float[Array, ""] | float = 0.0
    """What has been taken from every value."""
    extras: dict[str, Array] = eqx.field(default_factory=dict)
    """The columns that the algorithm's `extras` names."""
    bootstraps: bool = eqx.field(static=True, default=True)

    def encode(self, encoder: Any, key: PRNGKeyArray | None = None) -> Float[Array, "rows latent"]:
        """The latent of each row's state.

        Args:
            encoder: A built encoder, with or without memory.
            key: A JAX random key, which turns dropout on.
        """
        latent: Array = encoder(self.inputs, key=key)[0]
        return latent if self.next_slot is None else _as_rows(latent[:, :-1])

    def encode_next(self, encoder: Any) -> Float[Array, "rows latent"]:
        """The latent of the state that each row's target bootstraps from."""
        if self.next_slot is None:
            return jnp.asarray(encoder(self.next_inputs)[0])
        latent = encoder(self.inputs)[0]
        return _as_rows(jnp.take_along_axis(latent, self.next_slot[..., None], axis=1))

    def target(self, next_value: Callable[[], PerRow]) -> PerRow:
        """reward + discount * next_value(), which is not called if no row has a future.

        The next value is held to what the logged rewards could add up to. Offline, nothing else
        stops an error on an unlogged action from feeding on itself.

        Args:
            next_value: A function that gives the value of each row's next state.
        """
        if not self.bootstraps:
            return self.reward
        value = next_value()
        if self.value_range is not None:
            value = jnp.clip(value, self.value_range[0], self.value_range[1])
        return self.reward + self.discount * value

    def mean(self, values: PerRow, where: Bool[Array, " rows"] | None = None) -> Float[Array, ""]:
        """The weighted mean over rows, without padding and burn-in.

        Args:
            values: One for each row.
            where: Marks the rows that count. By default, all.
        """
        if self.real is not None:
            where = self.real if where is None else where & self.real
        if where is None:
            return (self.weight * values).mean()
        count = across_devices(where.sum(dtype=jnp.float32))
        return jnp.where(where, self.weight * values, 0).sum() / jnp.maximum(count, 1e-3)

    def per_item(self, errors: PerRow) -> Array:
        """An error for each sampled item. A sequence's is mostly its worst row's, as in R2D2."""
        if self.next_slot is None or self.real is None:
            return errors
        real = self.real.reshape(self.next_slot.shape)
        errors = jnp.where(real, errors.reshape(real.shape), 0)
        return 0.9 * errors.max(axis=1) + 0.1 * errors.sum(axis=1) / jnp.maximum(
            real.sum(axis=1), 1
        )


def _as_rows(values: Array) -> Array:
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def gather_batch(table: Table, layout: BatchLayout, items: Array, weights: Array) -> Batch:
    next_inputs = next_slot = real = None
    if layout.sequence is None:
        rows = table.items[items]
        inputs = _inputs(table, layout, rows)
        if layout.bootstraps:
            next_inputs = _inputs(table, layout, table.at(rows).window_last, ahead=1)
    else:
        start, begin, stop = table.items[items].T[..., None]
        slots = start + jnp.arange(layout.sequence + 1)
        held = jnp.minimum(slots, stop - 1)
        within, after = _inputs(table, layout, held), _inputs(table, layout, stop - 1, ahead=1)
        inputs = {name: _choose(slots < stop, within[name], after[name]) for name in within}
        rows = held[:, :-1]
        next_slot = table.at(rows).window_last + 1 - start
        real = _as_rows(
            (slots[:, :-1] >= begin) & (slots[:, :-1] < stop) & table.at(rows).trainable
        )
        rows, weights = _as_rows(rows), jnp.repeat(weights, layout.sequence)

    record = table.at(rows)
    end, last, has_target = record.window_last, record.last, record.has_target
    following = table.at(end).following
    if layout.sequence is not None:
        # Past a gap, the next slot is not the state that followed.
        has_target &= (end == last) | (following == end + 1)
    return Batch(
        inputs=inputs,
        action=table.action[rows],
        reward=record.reward,
        discount=record.discount,
        has_target=has_target,
        weight=weights if table.weight is None else weights * table.weight[rows],
        real=real,
        next_inputs=next_inputs,
        next_slot=next_slot,
        allowed=None if table.allowed is None else table.allowed[rows],
        next_allowed=None if table.allowed is None else table.allowed[jnp.maximum(following, 0)],
        next_action=table.action[jnp.minimum(end + 1, last)],
        has_next_action=(end < last) & (following == end + 1),
        value_range=table.value_range,
        value_offset=table.value_offset,
        extras={name: column[rows] for name, column in table.extras.items()},
        bootstraps=layout.bootstraps,
    )


class _Following:
    """The table's `following`, indexed as a column of its own would be."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __getitem__(self, rows: Array) -> Any:
        return self._table.at(rows).following


def _inputs(table: Table, layout: BatchLayout, rows: Array, ahead: int = 0) -> dict[str, Array]:
    """The model's inputs at these rows, or with `ahead=1` at the states after them."""
    inputs, first, last = {}, table.at(rows).first, table.at(rows).last
    for name, view in layout.views:
        shifts = tuple(shift + ahead for shift in view.shifts)
        shift = shifts[0] if isinstance(view.shift, int) else shifts
        following = None if view.column in (ACTION, REWARD) else _Following(table)
        inputs[name] = gather(table.columns[view.column], shift, rows, first, last, following)
    return inputs


def _choose(condition: Array, chosen: Array, other: Array) -> Array:
    return jnp.where(condition.reshape(condition.shape + (1,) * (chosen.ndim - 2)), chosen, other)
