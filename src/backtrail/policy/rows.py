"""Rows as JSON spells them, to coded columns; and actions back to JSON values.

This is the path of single decisions, so it builds no table: a row costs a few microseconds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from backtrail.coding.coding import (
    CATEGORIES,
    IMAGE,
    NUMBERS,
    UNKNOWN,
    Coding,
    Counts,
    category_code,
)
from backtrail.episodes import Column
from backtrail.policy import cells
from backtrail.policy.cells import ABSENT, lookup, number
from backtrail.policy.parser import RowError
from backtrail.spec import (
    Actions,
    ContinuousActions,
    DiscreteActions,
    Feature,
    LogError,
    spell,
    suggest,
)

__all__ = ["ABSENT", "RowCoder", "RowError", "lookup", "number"]

Row = Mapping[str, Any]

_PLAIN, _HUGE = (float, int), 1e300


class RowCoder:
    """Reads raw rows for one coding. A null is a missing value; an absent feature is an error."""

    def __init__(self, coding: Coding) -> None:
        self._coding, self._actions = coding, coding.actions
        self._numeric = [(f.name, f, f.kind == "number") for f in coding.numeric_features]
        self._features = {feature.name: feature for feature in coding.features}
        self._images = [feature for feature in coding.features if feature.kind == "image"]
        self._labels = _json_labels(coding.actions)
        self._places = _places(coding.actions)

    def encode(self, rows: Sequence[Row], unseen: Counts | None = None) -> dict[str, Column]:
        """The same columns as `Coding.encode` gives. `unseen` counts unknown categories by feature."""
        numbers: list[float] = []
        codes: list[int] = []
        vocabularies = self._coding.vocabularies
        for place, row in enumerate(rows):
            for name, feature, single in self._numeric:
                value = row.get(name, ABSENT)
                if single and type(value) in _PLAIN and -_HUGE < value < _HUGE:
                    numbers.append(value)
                else:
                    numbers += _read(_entries, row, place, feature, value)
            for name, vocabulary in vocabularies.items():
                value = row.get(name, ABSENT)
                if type(value) is not str or not value:
                    value = _read(cells.category, row, place, self._features[name], value)
                codes.append(code := category_code(vocabulary, value))
                if code == UNKNOWN and unseen is not None:
                    unseen[name] += 1
        values = np.array(numbers, float).reshape(len(rows), len(self._coding.centre))
        coded = {NUMBERS: self._coding.scale_numbers(values)}
        if vocabularies:
            coded[CATEGORIES] = np.array(codes, np.int32).reshape(len(rows), len(vocabularies))
        for feature in self._images:
            coded[IMAGE + feature.name] = pixels = np.empty((len(rows), *feature.shape), np.uint8)
            for place, row in enumerate(rows):
                pixels[place] = _read(cells.pixels, row, place, feature, ABSENT)
        return coded

    def allowed(
        self,
        values: Sequence[Any],
        field: str = "allowed",
        unknown: Counts | None = None,
        joint: Actions | None = None,
    ) -> Column | None:
        """A (rows, labels) mask from lists of labels or of flags. A null allows every action.

        Labels that the policy does not have cannot be chosen; `unknown` counts them. With several
        agents, flags may also stand for their `joint` actions.
        """
        if all(value is None for value in values):
            return None
        every = self._places if joint is None or joint is self._actions else _places(joint)
        mask = np.ones((len(values), len(self._places)), bool)
        for place, value in enumerate(values):
            if value is not None:
                try:
                    mask[place] = self._mask(value, field, unknown, every)
                except LogError as error:
                    raise RowError(place, field, str(error)) from None
        return mask

    def _mask(
        self, value: Any, field: str, unknown: Counts | None, every: Mapping[str, int]
    ) -> list[bool]:
        if not isinstance(self._actions, DiscreteActions):
            raise LogError("only discrete actions can be allowed or forbidden.")
        if isinstance(value, Mapping):
            items = [label for label, flag in value.items() if number(flag, boolean=True) == 1]
        else:
            items = [value] if isinstance(value, int | float) else cells.listed(value)
        if _is_mask(items, self._places, field):
            mask = [bool(item) for item in items]
        elif _is_mask(items, every, field):
            mask = [bool(items[every[label]]) for label in self._places]
        else:
            named = {spell(item) for item in items}
            mask = [label in named for label in self._places]
            if unknown is not None:
                for label in named - every.keys():
                    unknown[label] += 1
        if not any(mask):
            hint = suggest("", self._places, "policy's actions")
            raise LogError(f"{cells.shown(value)} allows none of the policy's actions. {hint}")
        return mask

    def labels(self, action: Column) -> list[Any]:
        """An action column as JSON values. An action of named parts is a dict by those names."""
        if self._labels is not None:
            return [self._labels[place] for place in action.tolist()]
        return _to_json(self._actions, action)

    def actions(self, values: Sequence[Any], field: str = "action") -> Column:
        """The inverse of `labels`, with -1 or NaN for a null, and -1 for an unknown label."""
        discrete = isinstance(self._actions, DiscreteActions)
        column = np.full((len(values), 1 if discrete else self._actions.size), np.nan)
        for place, value in enumerate(values):
            try:
                if value is not None:
                    column[place] = _from_json(self._actions, value)
            except LogError as error:
                raise RowError(place, field, str(error)) from None
        return np.nan_to_num(column[:, 0], nan=-1).astype(np.int32) if discrete else column


def _read(
    parse: Callable[[Any, Feature], Any], row: Row, place: int, feature: Feature, value: Any
) -> Any:
    if value is ABSENT and (value := lookup(row, feature.name)) is ABSENT:
        hint = suggest(feature.name, map(str, row), "row's fields") if row else ""
        problem = f"the policy needs this feature; give null if it is missing. {hint}"
        raise RowError(place, feature.name, problem.strip())
    try:
        return parse(value, feature)
    except LogError as error:
        raise RowError(place, feature.name, str(error)) from None


def _entries(value: Any, feature: Feature) -> list[float]:
    if feature.kind != "vector":
        return [number(value, feature.kind == "boolean")]
    return cells.numbers(value, feature.size)


def _is_mask(items: list[Any], labels: Mapping[str, int], field: str) -> bool:
    """Whether a list holds one flag per action.

    For the labels 0 and 1, `[0, 1]` names them both, unless the field is called a mask.
    """
    flags = [item for item in items if isinstance(item, int | float) and item in (0, 1)]
    if not len(flags) == len(items) == len(labels):
        return False
    named = {spell(item) for item in items}
    return len(named) < len(items) or not named <= labels.keys() or "mask" in field.lower()


def _places(actions: Actions) -> dict[str, int]:
    labels = actions.labels if isinstance(actions, DiscreteActions) else ()
    return {spell(label): place for place, label in enumerate(labels)}


def _json_labels(actions: Actions) -> list[Any] | None:
    if not isinstance(actions, DiscreteActions):
        return None
    return [
        _joined(actions, label) if isinstance(label, tuple) else label for label in actions.labels
    ]


def _joined(actions: Actions, parts: Sequence[Any]) -> Any:
    return dict(zip(actions.parts, parts, strict=True)) if actions.parts else list(parts)


def _to_json(actions: Actions, action: Column) -> list[Any]:
    if isinstance(actions, DiscreteActions):
        labels = _json_labels(actions) or []
        return [labels[place] for place in action.astype(int).ravel().tolist()]
    if not isinstance(actions, ContinuousActions):
        spaces = zip(actions.spaces, actions.slices, strict=True)
        parts = zip(*(_to_json(space, action[:, part]) for space, part in spaces), strict=True)
        return [_joined(actions, row) for row in parts]
    if len(actions.parts) == actions.size > 1:
        return [_joined(actions, row) for row in action.tolist()]
    shape = actions.shape or ((actions.size,) if actions.size > 1 else ())
    return list(action.reshape(len(action), *shape).tolist())


def _from_json(actions: Actions, value: Any) -> list[float]:
    if isinstance(value, Mapping):
        if not actions.parts or not value.keys() >= set(actions.parts):
            raise LogError(f"{cells.shown(value)} is not an action of this policy.")
        value = [value[part] for part in actions.parts]
    if isinstance(actions, DiscreteActions):
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        return [_places(actions).get(spell(value), -1)]
    if isinstance(actions, ContinuousActions):
        return cells.numbers(
            value if isinstance(value, cells.SEQUENCES) or actions.size > 1 else [value],
            actions.size,
        )
    parts = cells.listed(value)
    if len(parts) != len(actions.spaces):
        raise LogError(f"there are {len(parts)} parts, and the action has {len(actions.spaces)}.")
    return [
        e
        for space, part in zip(actions.spaces, parts, strict=True)
        for e in _from_json(space, part)
    ]
