"""How a policy trained on some log fits an environment's observations and actions."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.episodes import Column, Columns
from backtrail.interop.spaces import Leaf
from backtrail.rollouts.actions import ActionEntries
from backtrail.rollouts.observations import ObservationColumns
from backtrail.spec import (
    Actions,
    CompositeActions,
    DiscreteActions,
    Feature,
    OptionError,
    PolicyError,
    spell,
    warn,
)

FeatureReader = Callable[[Columns], dict[str, Column]]

_ROOT = re.compile(r"^(obs|observations?|state)(\.|$)")


def match_features(
    features: Sequence[Feature], layout: ObservationColumns, shared: bool = False
) -> FeatureReader:
    """From an environment's columns to a policy's features: by name, or else by position.

    A policy that is `shared` by different agents may have features that this one lacks.
    """
    by_name = {_ROOT.sub("", seen.name): seen for seen in layout.with_mask}
    by_name |= {seen.name: seen for seen in layout.with_mask}
    pairs = [(f, by_name.get(f.name) or by_name.get(_ROOT.sub("", f.name))) for f in features]
    texts = {name for name, leaf in layout.leaves.items() if leaf.kind == "Text"}
    if all(
        seen and seen.size == wanted.size and (wanted.kind == "category" or seen.name not in texts)
        for wanted, seen in pairs
    ):
        return partial(_by_name, pairs)

    size = sum(feature.size for feature in features)
    for offered in [] if texts else [layout.features, layout.with_mask]:
        leaves = [layout.leaves[seen.name] for seen in offered]
        if sum(seen.size for seen in offered) == size:
            return _by_position(features, leaves, one_hot=False)
        if sum(spaces.flatdim(leaf.space) for leaf in leaves) == size:
            return _by_position(features, leaves, one_hot=True)

    narrower = [seen.size <= wanted.size for wanted, seen in pairs if seen]
    if shared and narrower and all(narrower):
        return partial(_by_name, pairs)
    raise PolicyError(
        f"The policy takes {size} values ({_listed(features)}), but the environment's observations "
        f"have {sum(f.size for f in layout.features)} ({_listed(layout.features)}). Check --env, or "
        "train with --features set to the observation's columns."
    )


def _listed(features: Sequence[Feature]) -> str:
    names = [f.name + (str(list(f.shape)) if f.shape else "") for f in features]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def _by_name(
    pairs: Sequence[tuple[Feature, Feature | None]], columns: Columns
) -> dict[str, Column]:
    rows, matched = len(next(iter(columns.values()))), {}
    for feature, seen in pairs:
        values = columns[seen.name].reshape(rows, -1) if seen else np.zeros((rows, 0))
        if lack := feature.size - values.shape[1]:
            values = np.concatenate([values, np.full((rows, lack), np.nan)], axis=1)
        matched[feature.name] = values.reshape(rows, *feature.shape)
    return matched


def _by_position(
    features: Sequence[Feature], leaves: Sequence[Leaf], one_hot: bool
) -> FeatureReader:
    """Numbered columns go by their numbers, since files often hold obs_10 before obs_2."""
    numbered = [re.fullmatch(r"(.*?)(\d+)\]?", feature.name) for feature in features]
    if all(numbered) and len({found[1] for found in numbered if found}) == 1:
        numbers = [int(found[2]) for found in numbered if found]
        features = [features[place] for place in np.argsort(numbers)]
    stops = np.cumsum([feature.size for feature in features])

    def read(columns: Columns) -> dict[str, Column]:
        parts = [_entries(leaf, columns[leaf.name("obs")], one_hot) for leaf in leaves]
        flat = np.concatenate(parts, axis=1)
        return {
            feature.name: flat[:, stop - feature.size : stop].reshape(len(flat), *feature.shape)
            for feature, stop in zip(features, stops, strict=True)
        }

    return read


def _entries(leaf: Leaf, column: Column, one_hot: bool) -> Column:
    """With `one_hot`, discrete values are spread out as RLlib's logs hold them."""
    if one_hot and leaf.kind in ("Discrete", "MultiDiscrete"):
        return np.array([spaces.flatten(leaf.space, row) for row in column.astype(np.int64)], float)
    return column.reshape(len(column), -1)


class ActionMatch:
    """From a policy's action column to the entries of an environment's actions.

    A policy that is `shared` by different agents may have labels that this one lacks.
    """

    def __init__(
        self, actions: Actions, layout: ActionEntries, rescale: bool, shared: bool = False
    ) -> None:
        self._layout, self._rescale = layout, rescale
        parts = actions.spaces if isinstance(actions, CompositeActions) else (actions,)
        self._tables = [_table(p, layout) if p.kind == "discrete" else None for p in parts]
        self._stops = np.cumsum([1 if part.kind == "discrete" else part.size for part in parts])
        # The least and the greatest value that the policy can give for each entry.
        spans = [
            np.array([part.low, part.high]) if part.kind != "discrete" else _span(table)
            for part, table in zip(parts, self._tables, strict=True)
        ]
        continuous = np.repeat(
            [table is None for table in self._tables], [s.shape[1] for s in spans]
        )
        if len(continuous) != layout.size:
            raise PolicyError(
                f"The policy's actions have {len(continuous)} values, but those of the "
                f"environment have {layout.size} ({layout.space}). Check --env."
            )
        self._order = _order(actions.parts, layout.names)
        continuous, span = continuous[self._order], np.concatenate(spans, axis=1)[:, self._order]
        self.table: Column | None = None
        """For discrete actions, the entries of each label."""
        self._possible: Column | None = None
        if isinstance(actions, DiscreteActions):
            table = _table(actions, layout)[:, self._order]
            self.table = np.clip(table, layout.low, layout.high)
            possible = (table == self.table).all(axis=1)
            if shared and possible.any() and not possible.all():
                self._possible, span = possible, _span(table[possible])
        self._check(continuous, *span)
        self._half = (layout.high - layout.low) / 2
        self.density_factor = 1 / math.prod(self._half[continuous]) if rescale else 1.0
        """What rescaling does to a propensity."""

    def _check(self, continuous: Column, low: Column, high: Column) -> None:
        layout = self._layout
        if (continuous & layout.discrete).any():
            raise PolicyError(
                f"The policy's actions are continuous, but the environment takes {layout.space}. "
                "Train with --action-kind discrete, or check --env."
            )
        outside = (low < layout.low - 1e-4) | (high > layout.high + 1e-4)
        if (outside & layout.discrete).any():
            raise PolicyError(
                f"The policy's actions run from {low.min():g} to {high.max():g}, but the "
                f"environment takes {layout.space}. Check --env."
            )
        if self._rescale and (layout.discrete.all() or not layout.bounded.all()):
            raise OptionError(
                f"--rescale needs continuous actions with bounds, not {layout.space}."
            )
        if outside.any() and not self._rescale:
            warn(
                f"The policy's actions run from {low.min():g} to {high.max():g}, and are clipped to "
                f"{layout.space}. If they were logged on the -1..1 scale, use --rescale."
            )

    def allowed(self, masks: Column | None, rows: int) -> Column | None:
        """The environment's masks over the policy's labels."""
        if masks is None:
            return None if self._possible is None else np.tile(self._possible, (rows, 1))
        if self.table is None:
            raise PolicyError(
                "The environment masks actions, which only a discrete policy can obey."
            )
        allowed = self._layout.allowed(masks, self.table)
        return allowed if self._possible is None else allowed & self._possible

    def entries(self, action: Column) -> Column:
        layout, column = self._layout, action.reshape(len(action), -1)
        parts = [
            part if table is None else table[part[:, 0].astype(np.intp)]
            for part, table in zip(np.hsplit(column, self._stops[:-1]), self._tables, strict=True)
        ]
        entries = np.concatenate(parts, axis=1, dtype=float)[:, self._order]
        if self._rescale:
            entries = np.where(layout.discrete, entries, layout.low + (entries + 1) * self._half)
        entries = np.minimum(np.maximum(entries, layout.low), layout.high)
        return np.where(layout.whole, np.round(entries), entries)


def _order(parts: Sequence[str], wanted: Sequence[str]) -> Column:
    """Where each of the environment's entries is among the policy's: by name if all are named."""
    own, theirs = ([name.split(".", 1)[-1] for name in names] for names in (parts, wanted))
    if sorted(own) != sorted(theirs):
        return np.arange(len(wanted))
    return np.array([own.index(name) for name in theirs])


def _span(table: Any) -> Column:
    return np.array([table.min(axis=0), table.max(axis=0)])


def _table(actions: Any, layout: ActionEntries) -> Column:
    """The entries that each label stands for."""
    spelled = [spell(label) for label in actions.labels]
    if set(spelled) <= set(layout.labels):
        return np.array([[layout.low[0] + layout.labels.index(text)] for text in spelled])
    try:
        table = np.array(actions.labels, float).reshape(actions.size, -1)
    except ValueError:
        own = f"has the labels {list(layout.labels)}" if layout.labels else f"takes {layout.space}"
        raise PolicyError(
            f"The policy's actions are {spelled[:10]}, but the environment {own}. An environment "
            "can name its actions in an `action_labels` attribute."
        ) from None
    if layout.discrete.all() and (table != np.round(table)).any():
        raise PolicyError(f"The policy's actions {spelled[:10]} are not in {layout.space}.")
    return table
