"""Windows of n + 1 timesteps, laid out as TF-Agents' trajectories are."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from backtrail.episodes.store import Column, End, Episodes
from backtrail.spec import DiscreteActions, Feature, OptionError, spell

STEP_TYPE, NEXT_STEP = "step_type", "next_step."
"""Extras of a log of timesteps: its step types, and values from the row after each decision."""

_INFO = "policy_info"


def windows(episodes: Episodes, n: int) -> dict[str, Any]:
    """Every run of n decisions with the observation after it, as arrays of (windows, n + 1, ...).

    Reward, discount and next step type belong to the decisions, so their last slot repeats the one
    before. So do action and policy info where the last slot is a final observation that has none.
    """
    if not isinstance(n, int | np.integer) or n < 1:
        raise OptionError(f"A window needs at least one step, not {n!r}.")
    following = episodes.following
    # A run breaks wherever the next row does not follow: at an episode's end, and at a gap.
    joined = following == np.arange(episodes.rows) + 1
    joined[episodes.last_rows] = False
    breaks = np.concatenate([[0], np.cumsum(~joined)])
    starts = np.arange(max(episodes.rows - n + 1, 0))
    starts = starts[(breaks[starts + n - 1] == breaks[starts]) & (following[starts + n - 1] >= 0)]
    rows = starts[:, None] + np.minimum(np.arange(n + 1), n - 1)
    last = rows[:, -1]
    observed = np.column_stack([rows[:, :-1], following[last]])

    own_rows = np.column_stack([rows[:, :-1], last + joined[last]])

    def with_next(name: str, values: Column, later: Column | None = None) -> Column:
        own = np.asarray(values[own_rows])
        if (later := episodes.extras.get(NEXT_STEP + name, later)) is not None:
            own[:, -1] = later[last]
        return own

    ended = np.zeros(episodes.rows, bool)
    ended[episodes.last_rows] = episodes.ends != End.OPEN
    types = episodes.extras.get(STEP_TYPE, np.minimum(episodes.step, 1))
    next_types = episodes.extras.get(NEXT_STEP + STEP_TYPE, np.where(ended, 2, 1))
    discounts = np.where(
        episodes.terminated, 0.0, 1.0 if episodes.discount is None else episodes.discount
    )
    info = {k: with_next(k, v) for k, v in episodes.extras.items() if k.split(".")[0] == _INFO}
    return {
        "observation": _observations(episodes, observed),
        "action": _actions(episodes, own_rows, last),
        "step_type": with_next(STEP_TYPE, types, next_types).astype(np.int32),
        "next_step_type": next_types[rows].astype(np.int32),
        "reward": episodes.reward[rows],
        "discount": discounts[rows],
        _INFO: _nested(info).get(_INFO, {}),
    }


def _observations(episodes: Episodes, observed: Column) -> Any:
    """Plain numbers side by side as one vector. Anything else keeps its names."""
    features, every = episodes.spec.features, episodes.observations()
    values = {f.name: _decoded(f, every[f.name][observed]) for f in features}
    if any(f.kind == "category" or "." in f.name for f in features) or not features:
        nested = _nested(values)
        only = next(iter(nested.values())) if len(nested) == 1 else None
        return only if isinstance(only, dict) else nested
    if len(features) == 1 and features[0].shape:
        return values[features[0].name]
    if any(feature.kind == "image" for feature in features):
        return values
    return np.concatenate([values[f.name].reshape(*observed.shape, f.size) for f in features], -1)


def _decoded(feature: Feature, values: Column) -> Column:
    is_text = feature.kind == "category"
    return np.array([*feature.categories, None], object)[values] if is_text else values


def _actions(episodes: Episodes, rows: Column, last: Column) -> Column:
    """As logged. The closing row of a table of timesteps may have its own action, or none."""
    space, action = episodes.spec.actions, episodes.action[rows]
    closing = episodes.extras.get(NEXT_STEP + "action", episodes.action[:0])
    closing = closing[last] if len(closing) else action[:, -1]
    if not isinstance(space, DiscreteActions):
        action[:, -1] = np.where(np.isnan(closing), action[:, -1], closing)
        return action.reshape(*action.shape[:2], *getattr(space, "shape", (space.size,)))
    labels = {spell(label): label for label in space.labels}
    if closing.dtype.kind != "i":  # Stores of version 1 hold positions, and later ones text.
        for text in sorted(set(closing) - {None}, key=spell):
            labels.setdefault(spell(text), _like(space.labels[0], spell(text)))
        place_of = {text: place for place, text in enumerate(labels)}
        closing = np.array([-1 if x is None else place_of[spell(x)] for x in closing], int)
    action[:, -1] = np.where(closing < 0, action[:, -1], closing)
    is_mixed = len({type(label) for label in labels.values()} - {int, float}) > 1
    return np.asarray(np.array([*labels] if is_mixed else [*labels.values()])[action])


def _like(label: Any, text: str) -> Any:
    """What a text spells, in the type of a known label."""
    if isinstance(label, tuple):
        return tuple(map(_like, label, text.split("|")))
    with suppress(ValueError):
        return text if isinstance(label, str) else json.loads(text)
    return text


def _nested(columns: Mapping[str, Column]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, values in columns.items():
        *path, leaf = name.split(".")
        level = nested
        for key in path:
            level = level.setdefault(key, {})
        level[leaf] = values
    return nested
