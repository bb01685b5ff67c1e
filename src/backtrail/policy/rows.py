"""Rows as JSON spells them, to coded columns; and actions back to JSON values.

This is the path of single decisions, so it builds no table: a row costs a few microseconds.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from backtrail.coding.coding import CATEGORIES, IMAGE, NUMBERS, UNKNOWN, Coding, category_code
from backtrail.episodes import Column
from backtrail.spec import (
    Actions,
    ContinuousActions,
    DiscreteActions,
    Feature,
    LogError,
    spell,
    suggest,
)

ABSENT = object()
Row = Mapping[str, Any]

_MISSING_TEXT = frozenset({"", "na", "n/a", "nan", "null", "none"})
_TRUTH = dict.fromkeys(["true", "t", "yes", "y"], 1.0) | dict.fromkeys(
    ["false", "f", "no", "n"], 0.0
)
_SEQUENCES = (list, tuple, np.ndarray)


class RowError(LogError):
    """A value that cannot be used. `row` counts from 0, though the message counts from 1."""

    def __init__(self, row: int, field: str, problem: str) -> None:
        super().__init__(f"Row {row + 1}, {field!r}: {problem}")
        self.row, self.field, self.problem = row, field, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return RowError, (self.row, self.field, self.problem)


def lookup(row: Any, name: str) -> Any:
    """The value under a dotted name, be it written out or nested; `ABSENT` if there is none."""
    if row is None:
        return None
    if isinstance(row, _SEQUENCES):
        row = {str(place): value for place, value in enumerate(row)}
    if not isinstance(row, Mapping):
        return ABSENT
    if name in row:
        return row[name]
    for cut, letter in enumerate(name):
        if letter == "." and name[:cut] in row:
            found = lookup(row[name[:cut]], name[cut + 1 :])
            if found is not ABSENT:
                return found
    return ABSENT


class RowCoder:
    """Reads raw rows for one coding. A null is a missing value; an absent feature is an error."""

    def __init__(self, coding: Coding) -> None:
        self._coding, self._actions = coding, coding.actions
        self._numeric = [(f.name, f, f.kind != "vector") for f in coding.numeric_features]
        self._images = [feature for feature in coding.features if feature.kind == "image"]
        self._labels = _json_labels(coding.actions)
        self._places = _places(coding.actions)

    def encode(self, rows: Sequence[Row], unseen: Counter[str] | None = None) -> dict[str, Column]:
        """The same columns as `Coding.encode` gives. `unseen` counts unknown categories by feature."""
        numbers: list[float] = []
        codes: list[int] = []
        vocabularies = self._coding.vocabularies
        for place, row in enumerate(rows):
            for name, feature, single in self._numeric:
                value = row.get(name, ABSENT)
                if single and type(value) is float and -math.inf < value < math.inf:
                    numbers.append(value)
                else:
                    numbers += _read(_entries, row, place, feature, value)
            for name, vocabulary in vocabularies.items():
                value = row.get(name, ABSENT)
                if type(value) is not str or not value:
                    value = _read(_category, row, place, self._feature(name), value)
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
                pixels[place] = _read(_pixels, row, place, feature, ABSENT)
        return coded

    def _feature(self, name: str) -> Feature:
        return next(feature for feature in self._coding.features if feature.name == name)

    def allowed(
        self, values: Sequence[Any], field: str = "allowed", unknown: Counter[str] | None = None
    ) -> Column | None:
        """A (rows, labels) mask from lists of labels or of flags. A null allows every action.

        Labels that the policy does not have cannot be chosen; `unknown` counts them.
        """
        if all(value is None for value in values):
            return None
        mask = np.ones((len(values), len(self._places)), bool)
        for place, value in enumerate(values):
            if value is not None:
                try:
                    mask[place] = self._mask(value, unknown)
                except LogError as error:
                    raise RowError(place, field, str(error)) from None
        return mask

    def _mask(self, value: Any, unknown: Counter[str] | None) -> list[bool]:
        if not isinstance(self._actions, DiscreteActions):
            raise LogError("only discrete actions can be allowed or forbidden.")
        items = _listed(value)
        if _is_mask(items, self._places):
            mask = [bool(item) for item in items]
        else:
            named = {spell(item) for item in items}
            mask = [label in named for label in self._places]
            if unknown is not None:
                unknown.update(named - self._places.keys())
        if not any(mask):
            hint = suggest(spell(items[0]) if items else "", self._places, "policy's actions")
            raise LogError(f"{_shown(value)} allows none of the policy's actions. {hint}")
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


def _shown(value: Any) -> str:
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # Python refuses to print thousands of digits or levels.
        text = "this value"
    return text if len(text) <= 60 else text[:57] + "..."


def number(value: Any, boolean: bool = False) -> float:
    """A finite number, or NaN for a missing one."""
    if value is None:
        return math.nan
    if isinstance(value, str):
        text = value.strip().lower()
        if text in _MISSING_TEXT:
            return math.nan
        if text in _TRUTH and (boolean or text in ("true", "false")):
            return _TRUTH[text]
    try:
        result = math.inf if isinstance(value, _SEQUENCES) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.inf
    if math.isinf(result) or (boolean and result == result and result not in (0, 1)):
        raise LogError(
            f"{_shown(value)} is not {'true or false' if boolean else 'a finite number'}."
        )
    return result


def _entries(value: Any, feature: Feature) -> list[float]:
    if feature.kind != "vector":
        return [number(value, feature.kind == "boolean")]
    return _numbers(value, feature.size)


def _numbers(value: Any, size: int) -> list[float]:
    if type(value) is list and len(value) == size:
        try:
            if math.isfinite(sum(value)):  # One pass shows that all are plain, finite numbers.
                return value
        except (TypeError, ValueError, OverflowError):
            pass
    if value is None:
        return [math.nan] * size
    entries = [value] if size == 1 and isinstance(value, int | float) else _listed(value)
    while any(isinstance(entry, _SEQUENCES) for entry in entries):
        entries = [
            e for entry in entries for e in (entry if isinstance(entry, _SEQUENCES) else [entry])
        ]
    if len(entries) != size:
        raise LogError(f"there are {len(entries)} values, and the policy takes {size}.")
    return [number(entry) for entry in entries]


def _listed(value: Any) -> list[Any]:
    """A list, also where a table cell spells it as JSON or joins it with commas or bars."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if not isinstance(value, str):
        raise LogError(f"{_shown(value)} is not a list.")
    text = value.strip()
    if text.startswith("["):
        try:
            return list(json.loads(text))
        except (ValueError, RecursionError):
            text = text.strip("[]")
    separator = next((mark for mark in ",|;" if mark in text), ",")
    return [part.strip().strip("'\"") for part in text.split(separator)] if text else []


def _is_mask(items: list[Any], labels: Mapping[str, int]) -> bool:
    """Whether a list holds one flag per action. `[0, 1]` for the labels 0 and 1 names them both."""
    if len(items) != len(labels) or not all(
        isinstance(i, int | float) and i in (0, 1) for i in items
    ):
        return False
    named = {spell(item) for item in items}
    return len(named) < len(items) or not named <= labels.keys()


def _category(value: Any, feature: Feature) -> Any:
    if isinstance(value, (*_SEQUENCES, Mapping)):
        raise LogError(f"{_shown(value)} is not a category; give text, a number or null.")
    value = value.item() if isinstance(value, np.generic) else value
    return None if value == "" else value


def _pixels(value: Any, feature: Feature) -> Column:
    try:
        pixels = np.asarray(value)
    except (ValueError, OverflowError):
        pixels = np.zeros(0)
    if pixels.shape not in (feature.shape, (feature.size,)) or pixels.dtype.kind not in "iuf":
        raise LogError(f"the policy takes an image of shape {feature.shape}, as nested lists.")
    if (
        pixels.dtype != np.uint8
        and not ((pixels >= 0) & (pixels <= 255) & (pixels == pixels.round())).all()
    ):
        raise LogError("pixels must be whole numbers in 0..255.")
    return pixels.reshape(feature.shape)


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
            raise LogError(f"{_shown(value)} is not an action of this policy.")
        value = [value[part] for part in actions.parts]
    if isinstance(actions, DiscreteActions):
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        return [_places(actions).get(spell(value), -1)]
    if isinstance(actions, ContinuousActions):
        return _numbers(
            value if isinstance(value, _SEQUENCES) or actions.size > 1 else [value], actions.size
        )
    parts = _listed(value)
    if len(parts) != len(actions.spaces):
        raise LogError(f"there are {len(parts)} parts, and the action has {len(actions.spaces)}.")
    return [
        e
        for space, part in zip(actions.spaces, parts, strict=True)
        for e in _from_json(space, part)
    ]
