"""Decisions for some rows, and the columns that `act` makes of them."""

from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column, extend_actions
from backtrail.logs.ingest.roles import NONE
from backtrail.spec import (
    Actions,
    ContinuousActions,
    DiscreteActions,
    PolicyError,
    ReadOptions,
    spell,
)

PROBABILITY, SCORE, PREFERENCE = "p", "score", "preference"
"""What a decision can say of each label: its chance, its value in the reward's units, and the score
that was chosen by. The first two are also the starts of column names."""
_LACKING = {PROBABILITY: 0.0, SCORE: np.nan, PREFERENCE: -np.inf}


@dataclass(slots=True)
class Decisions:
    action: Column
    """As an `Episodes` column holds it."""
    propensity: Column
    by_label: dict[str, Column]
    """Arrays of shape (rows, labels). They can be large, so only those asked for are here."""

    @classmethod
    def blank(cls, actions: Actions, rows: int, wanted: Iterable[str]) -> "Decisions":
        """To be filled by `put`."""
        discrete = isinstance(actions, DiscreteActions)
        action = np.zeros(rows, np.int32) if discrete else np.full((rows, actions.size), np.nan)
        # Each label becomes a column of a table, which then needs no copy.
        by_label = {name: np.empty((rows, actions.size), order="F") for name in wanted}
        return cls(action, np.zeros(rows), by_label)

    def put(self, where: Column | slice, part: "Decisions") -> None:
        entries = (where, slice(part.action.shape[1])) if part.action.ndim > 1 else where
        self.action[entries], self.propensity[where] = part.action, part.propensity
        for name, values in self.by_label.items():
            values[where] = part.by_label[name]

    def take(self, rows: slice) -> "Decisions":
        by_label = {name: values[rows] for name, values in self.by_label.items()}
        return Decisions(self.action[rows], self.propensity[rows], by_label)

    def among(self, places: Column, size: int) -> "Decisions":
        """An agent's, with its labels at these places among `size`. It never takes the others."""
        by_label = {}
        for name, values in self.by_label.items():
            by_label[name] = np.full((len(values), size), _LACKING[name])
            by_label[name][:, places] = values
        return Decisions(places[self.action], self.propensity, by_label)


def joint_actions(spaces: Sequence[Actions]) -> Actions:
    """What several agents can do together: all their labels, or the longest of their vectors."""
    if len({space.kind for space in spaces}) > 1:
        raise PolicyError("Agents with different kinds of action cannot act in one table or file.")
    if spaces[0].kind == "continuous":
        return max(spaces, key=lambda space: space.size)
    joint = reduce(extend_actions, spaces)
    if isinstance(joint, DiscreteActions):
        # Agents' labels come from one log, whose masks list them in its own order.
        with suppress(TypeError):
            if all(list(x.labels) == sorted(x.labels) for x in spaces if x.kind == "discrete"):
                return joint.model_copy(update={"labels": tuple(sorted(joint.labels))})
    return joint


def label_places(own: Actions, joint: Actions) -> Column:
    """Where each of an agent's labels stands among the joint ones."""
    places = {spell(label): place for place, label in enumerate(getattr(joint, "labels", ()))}
    return np.array([places[spell(label)] for label in getattr(own, "labels", ())], np.int32)


def own_places(places: Column, size: int, otherwise: int) -> Column:
    """The inverse of `label_places`, with `otherwise` for the labels that the agent lacks."""
    inverse = np.full(size, otherwise, np.int32)
    inverse[places] = np.arange(len(places))
    return inverse


def label_array(labels: Sequence[Any]) -> Column:
    """Labels in their own type if they share one, and else as text. Parts take a second axis."""
    table = np.array(labels, object)
    kinds = {type(value) for value in table.flat}
    for dtype, fitting in ((np.bool_, {bool}), (np.int64, {int}), (np.float64, {int, float})):
        if kinds <= fitting and all(abs(value) < 2**63 for value in table.flat):
            return table.astype(dtype)
    return np.array([spell(value) for value in table.flat], object).reshape(table.shape)


@dataclass(frozen=True)
class _ActionColumn:
    """One output column: which entries of the action it holds, and their labels or shape."""

    name: str
    entries: slice | None
    labels: Column | None = None
    shape: tuple[int, ...] = ()

    def positions(self, action: Column) -> Column:
        return action if self.entries is None else action[:, self.entries.start].astype(np.intp)

    def values(self, action: Column) -> Column:
        if self.labels is not None:
            return self.labels[self.positions(action)]
        return action[:, self.entries].reshape(len(action), *self.shape)


class OutputColumns:
    """The columns that `act` adds, under the log's names."""

    def __init__(
        self, actions: Actions, remembered: ReadOptions, given: ReadOptions, ids: Any = None
    ) -> None:
        """`ids` are written in place of the labels, which tell an action's descriptions apart."""
        self.actions, self.ids = actions, ids or getattr(actions, "labels", ())
        written = actions.model_copy(update={"labels": ids}) if ids else actions
        self._logged = given.action if given.action not in ((), (NONE,)) else remembered.action
        self._parts = _parts(written, self._logged[0] if len(self._logged) == 1 else "action")
        if len(self._parts) == len(self._logged) > 1 and self._logged != remembered.action:
            self._parts = [
                replace(p, name=n) for p, n in zip(self._parts, self._logged, strict=True)
            ]
        names = filter(is_set, (given.propensity, remembered.propensity))
        self.propensity = next(names, None) or "propensity"
        self._labels = [spell(label) for label in getattr(actions, "labels", ())]

    @property
    def action_names(self) -> list[str]:
        return [part.name for part in self._parts]

    def wrote(self, names: Sequence[str]) -> bool:
        """Whether a table ends as `act` leaves it: action, propensity and any by label."""
        own = [name for name in names if not name.startswith((f"{PROBABILITY}_", f"{SCORE}_"))]
        return own[-1:] == [self.propensity] and any(
            name.startswith(self._parts[-1].name) for name in own[-2:-1]
        )

    def renames(self, given: Container[str], added: Iterable[str]) -> dict[str, str]:
        """`logged_<name>` for each input column that an output would hide, and so on for that name."""
        moved = {}
        for name in (*added, *self._logged):
            while name in given:
                moved[name] = f"logged_{name}"
                name = moved[name]
        return moved

    def arrays(self, decisions: Decisions) -> dict[str, Column]:
        columns = {part.name: part.values(decisions.action) for part in self._parts}
        columns[self.propensity] = decisions.propensity
        return columns | self._by_label(decisions) if decisions.by_label else columns

    def _by_label(self, decisions: Decisions) -> dict[str, Column]:
        return {
            f"{name}_{label}": column
            for name, values in decisions.by_label.items()
            for label, column in zip(self._labels, values.T, strict=True)
        }

    def arrow(self, decisions: Decisions) -> dict[str, pa.Array]:
        # Labels are picked in Arrow, so that text never becomes a Python object per row.
        columns = {
            part.name: _to_arrow(part.values(decisions.action))
            if part.labels is None
            else _to_arrow(part.labels).take(part.positions(decisions.action))
            for part in self._parts
        }
        columns[self.propensity] = _to_arrow(decisions.propensity)
        return columns | {k: _to_arrow(v) for k, v in self._by_label(decisions).items()}


def is_set(role: str | None) -> bool:
    return role is not None and role != NONE


def _parts(actions: Actions, name: str, start: int | None = None) -> list[_ActionColumn]:
    """`start` is the place in the action of a part of a composite one."""
    first = start or 0
    if isinstance(actions, DiscreteActions):
        entries = None if start is None else slice(start, start + 1)
        if len(actions.parts) < 2:
            flat = [
                label[0] if actions.parts and isinstance(label, tuple) else label
                for label in actions.labels
            ]
            return [
                _ActionColumn(
                    actions.parts[0] if actions.parts else name, entries, label_array(flat)
                )
            ]
        each = zip(actions.parts, zip(*actions.labels, strict=True), strict=True)
        return [_ActionColumn(part, entries, label_array(labels)) for part, labels in each]
    if isinstance(actions, ContinuousActions):
        if len(actions.parts) == actions.size:
            return [
                _ActionColumn(part, slice(first + i, first + i + 1))
                for i, part in enumerate(actions.parts)
            ]
        shape = actions.shape or ((actions.size,) if actions.size > 1 else ())
        return [_ActionColumn(name, slice(first, first + actions.size), shape=shape)]
    names = actions.parts or [f"{name}.{place}" for place in range(len(actions.spaces))]
    spaces = zip(actions.spaces, names, actions.slices, strict=True)
    return [part for space, own, where in spaces for part in _parts(space, own, where.start)]


def _to_arrow(values: Column) -> pa.Array:
    flat = np.ascontiguousarray(values).ravel()
    array = pa.array(flat, mask=np.isnan(flat) if flat.dtype.kind == "f" else None)
    for size in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array
