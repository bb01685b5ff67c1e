"""An environment's actions as rows of numbers, one for each entry of the space."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.episodes import Column
from backtrail.interop.spaces import Leaf, map_space, space_leaves
from backtrail.spec import (
    Actions,
    CompositeActions,
    ContinuousActions,
    DiscreteActions,
    LogError,
)
from backtrail.spec.spaces import MAX_COMBINATIONS

_UNBOUNDED = 1e30


class ActionEntries:
    """`labels` are the environment's names for the actions of a `Discrete` space, if it has any."""

    def __init__(self, space: spaces.Space[Any], labels: Sequence[str] = ()) -> None:
        self.space = space
        self._leaves = space_leaves(space)
        lows, highs = zip(*(leaf.bounds() for leaf in self._leaves), strict=True)
        low, high = np.concatenate(lows, axis=None), np.concatenate(highs, axis=None)
        self.low = np.where(low < -_UNBOUNDED, -np.inf, low.astype(float))
        self.high = np.where(high > _UNBOUNDED, np.inf, high.astype(float))
        self.size = len(self.low)
        self.bounded = np.isfinite(self.low) & np.isfinite(self.high)
        sizes = [leaf_low.size for leaf_low in lows]
        self.discrete = np.repeat([leaf.is_discrete for leaf in self._leaves], sizes)
        self.whole = np.repeat([leaf.space.dtype.kind != "f" for leaf in self._leaves], sizes)
        self.counts = np.where(self.discrete, self.high - self.low + 1, 0).astype(np.int64)
        """The choices of each discrete entry, whose masks lie side by side in this order."""
        self.mask_starts = np.cumsum(self.counts) - self.counts
        fits = isinstance(space, spaces.Discrete) and len(labels) == space.n
        self.labels = tuple(labels) if fits else ()
        self.names = [
            leaf.name("action") + (f".{entry}" if size > 1 else "")
            for leaf, size in zip(self._leaves, sizes, strict=True)
            for entry in range(size)
        ]

    def to_environment(self, entries: Column) -> list[Any]:
        if isinstance(self.space, spaces.Discrete):
            return list(entries[:, 0].astype(np.int64).tolist())
        if isinstance(self.space, spaces.Box):
            return [row.reshape(self.space.shape) for row in entries.astype(self.space.dtype)]
        return [map_space(partial(_next_value, iter(row)), self.space) for row in entries.tolist()]

    def from_environment(self, action: Any) -> Column:
        if isinstance(action, str) and action in self.labels:
            return np.array([self.low[0] + self.labels.index(action)])
        try:
            parts = [np.ravel(leaf.pick(action)) for leaf in self._leaves]
            entries = np.concatenate(parts).astype(float).reshape(self.size)
        except (ValueError, TypeError, LookupError):
            entries = np.full(self.size, np.nan)
        known = (entries >= self.low) & (entries <= self.high) & (entries == np.round(entries))
        if not np.where(self.discrete, known, np.isfinite(entries)).all():
            raise LogError(f"The action {action!r} is not in the action space {self.space}.")
        return entries

    def masks(self, masks: Sequence[Any]) -> Column | None:
        """The environment's masks as (rows, choices); a row without one allows everything."""
        if all(mask is None for mask in masks):
            return None
        stacked = np.ones((len(masks), self.counts.sum()), bool)
        for row, mask in enumerate(masks):
            if mask is None:
                continue
            flat = np.concatenate(mask) if isinstance(mask, tuple) else np.ravel(mask)
            if len(flat) != stacked.shape[1]:
                raise LogError(f"An action mask of {len(flat)} entries does not fit {self.space}.")
            stacked[row] = flat
        return stacked

    def allowed(self, masks: Column, table: Column) -> Column:
        """Which rows of `table`, each a whole action, the masks allow: (rows, actions)."""
        places = (self.mask_starts + table - self.low)[:, self.discrete].astype(np.intp)
        return np.asarray(masks[:, places].all(axis=-1))

    @cached_property
    def table(self) -> Column | None:
        """Every action, if they are few enough to be labels."""
        if not self.discrete.all():
            return None
        if self.size > 1 and math.prod(self.counts.tolist()) > MAX_COMBINATIONS:
            return None
        choices = map(np.arange, self.low, self.high + 1)
        return np.array(list(itertools.product(*choices)))

    def logged(self, entries: Column) -> tuple[Actions, Column]:
        """The spec of these actions in a log, and their column."""
        nested = isinstance(self.space, spaces.Dict | spaces.Tuple)
        parts = tuple(self.names) if nested and self.size > 1 else ()
        places = np.where(self.discrete, entries - np.where(self.discrete, self.low, 0), entries)
        if self.table is not None:
            rows = self.table.astype(np.int64).tolist()
            labels: tuple[Any, ...] = self.labels or tuple(
                row[0] if self.size == 1 else tuple(row) for row in rows
            )
            column = np.ravel_multi_index(tuple(places.astype(np.intp).T), tuple(self.counts))
            return DiscreteActions(labels=labels, parts=parts, declared=True), column.astype(
                np.int32
            )
        # An agent may overstep its bounds, and the log keeps what it did.
        low = np.minimum(np.where(self.bounded, self.low, np.inf), entries.min(axis=0)).tolist()
        high = np.maximum(np.where(self.bounded, self.high, -np.inf), entries.max(axis=0)).tolist()
        declared = bool(self.bounded.all())
        if not self.discrete.any():
            shape = (self.size,) if self.space.shape is None else self.space.shape
            spec = ContinuousActions(
                low=low, high=high, shape=shape, parts=parts, declared=declared
            )
            return spec, entries
        inner = [
            DiscreteActions(labels=tuple(range(int(least), int(most) + 1)), declared=True)
            if discrete
            else ContinuousActions(low=(least,), high=(most,), declared=declared)
            for least, most, discrete in zip(low, high, self.discrete, strict=True)
        ]
        return CompositeActions(spaces=tuple(inner), parts=parts), places


def _next_value(entries: Iterator[float], leaf: Leaf) -> Any:
    if leaf.kind == "Discrete":
        return int(next(entries))
    values = list(itertools.islice(entries, math.prod(leaf.space.shape)))
    return np.array(values).astype(leaf.space.dtype).reshape(leaf.space.shape)
