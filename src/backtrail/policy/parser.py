"""Rows given as dicts, by Python or over HTTP, read by the rules of a table."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.coding import Coding, Counts
from backtrail.episodes import Column
from backtrail.logs import ingest
from backtrail.logs.ingest.cells import CellError
from backtrail.logs.rows import Rows, read_rows
from backtrail.policy.plain import ABSENT, ODD, SEQUENCES, PlainValues, lookup
from backtrail.spec import Actions, Feature, LogError, LogSpec, ReadOptions, spell, suggest
from backtrail.tables.arrays import untyped_field
from backtrail.tables.options import TableOptions

Row = Mapping[str, Any]
Values = dict[str, Any]
"""A row's features as the policy understood them: numbers, booleans, text, lists, images or None."""


class RowError(LogError):
    """A value that cannot be used. `row` counts from 0, though the message counts from 1."""

    def __init__(self, row: int, field: str, problem: str) -> None:
        super().__init__(f"Row {row + 1}, {field!r}: {problem}")
        self.row, self.field, self.problem = row, field, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return RowError, (self.row, self.field, self.problem)


@dataclass(slots=True)
class AllowedLabels:
    """For each row, the positions of the labels that it allows, in order; or None for them all."""

    positions: list[list[int] | None]
    labels: int

    def masks(self, rows: Column | slice = slice(None)) -> Column:
        every = self.positions
        chosen = every[rows] if isinstance(rows, slice) else [every[row] for row in rows]
        masks = np.zeros((len(chosen), self.labels), bool)
        for mask, own in zip(masks, chosen, strict=True):
            mask[slice(None) if own is None else own] = True
        return masks


class RowParser:
    """Reads rows for one coding. A null is a missing value; an absent feature is an error.

    Plain values are taken as they are. All others go to the parser of tables, under the reading
    options that the policy remembers, so that a row means the same by every route.
    """

    def __init__(self, coding: Coding, options: ReadOptions, joint: Actions) -> None:
        """`joint` holds the actions of all of the policy's agents."""
        self.coding, self._joint = coding, joint
        self._options = ReadOptions(format=options.format, read_option=options.read_option)
        stated = ingest.Request(options=ReadOptions(), remembered=self._options).stated
        self._plain = plain = PlainValues(TableOptions.of(stated, strict=False))
        self._readers = [(f.name, f, plain.reader(f)) for f in coding.features]

    @cached_property
    def labels(self) -> dict[str, int]:
        """The position of each of the coding's labels, by its text."""
        return _positions(self.coding.actions)

    @cached_property
    def _places(self) -> dict[str, int]:
        return self.labels if self._joint is self.coding.actions else _positions(self._joint)

    def values(self, rows: Sequence[Row]) -> list[Values]:
        parsed = []
        odd: dict[Feature, dict[int, Any]] = {}
        for place, row in enumerate(rows):
            own = {}
            for name, feature, read in self._readers:
                value = row[name] if name in row else _nested(row, place, name)
                own[name] = found = read(value, feature)
                if found is ODD:
                    _check_form(value, feature, place)
                    odd.setdefault(feature, {})[place] = value
            parsed.append(own)
        for feature, cells in odd.items():
            spec = LogSpec(features=(feature,), actions=self._joint)
            table = self._as_table(feature.name, cells, spec, features=(feature.name,))
            for place, value in zip(cells, _feature_values(table, feature), strict=True):
                parsed[place][feature.name] = value
        for name, vocabulary in self.coding.vocabularies.items():
            for own in parsed:
                if own[name] not in vocabulary:
                    own[name] = self.coding.category(name, own[name])
        return parsed

    def columns(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The same values by feature. For many plain rows this is several times quicker."""
        features, known, plain = self.coding.features, self.coding.vocabularies, self._plain.column
        with suppress(KeyError):  # A feature may be nested.
            columns = {
                f.name: plain([*map(itemgetter(f.name), rows)], f, known.get(f.name, ()))
                for f in features
            }
            if not any(column is ODD for column in columns.values()):
                return columns
        parsed = self.values(rows)
        return {feature.name: [row[feature.name] for row in parsed] for feature in features}

    def over(self, coding: Coding) -> "RowParser":
        """For the same features, and the actions of another table."""
        parser = copy(self)
        parser.coding, parser._joint = coding, coding.actions
        for name in ("labels", "_places"):
            vars(parser).pop(name, None)
        return parser

    def encode(self, rows: Sequence[Row], unseen: Counts | None = None) -> dict[str, Column]:
        """Coded columns. `unseen` counts unknown categories by feature."""
        return self.coding.encode_values(self.values(rows), unseen)

    def allowed(
        self, cells: Sequence[Any], field: str = "allowed", unknown: Counts | None = None
    ) -> AllowedLabels | None:
        """From lists of labels or of flags. A null allows every action.

        Labels that the policy does not have cannot be chosen; `unknown` counts them.
        """
        if all(cell is None for cell in cells):
            return None
        if not self.labels:
            place = [cell is None for cell in cells].index(False)
            raise RowError(place, field, "only discrete actions can be allowed or forbidden.")
        named = [self._named(cell, field) for cell in cells]
        if odd := {place: cells[place] for place, own in enumerate(named) if own is ODD}:
            spec = LogSpec(features=(), actions=self._joint)
            masks = self._as_table(field, odd, spec, allowed=field).allowed
            texts = list(self._places)
            for row, place in enumerate(odd):
                own = None if masks is None else np.flatnonzero(masks[row : row + 1])
                named[place] = None if own is None else {texts[at] for at in own}
        positions: list[list[int] | None] = [None] * len(named)
        for place, own in enumerate(named):
            if own is None:
                continue
            positions[place] = sorted([self.labels[text] for text in own if text in self.labels])
            if not positions[place]:
                hint = suggest("", self.labels, "policy's actions")
                raise RowError(place, field, f"it allows none of the policy's actions. {hint}")
            if unknown is not None:
                for label in own.difference(self._places):
                    unknown[label] += 1
        return AllowedLabels(positions, len(self.labels))

    def _named(self, cell: Any, field: str) -> Any:
        """The labels that a plain cell allows, None for them all, or `ODD`."""
        if cell is None:
            return None
        if isinstance(cell, Mapping) and all(type(flag) is bool for flag in cell.values()):
            return {spell(label) for label, flag in cell.items() if flag}
        items = cell.tolist() if isinstance(cell, np.ndarray) else cell
        if not isinstance(items, list | tuple | set | frozenset):
            return ODD
        kinds = set(map(type, items))
        if not (kinds <= {str} or kinds == {bool} or kinds <= {int, float}):
            return ODD
        if any(type(item) is int and abs(item) > 2**63 for item in items):
            return ODD
        named = set(items) if str in kinds else set(map(spell, items))
        if str in kinds or not set(items) <= {0, 1}:
            return named
        # For the labels 0 and 1, [0, 1] names them both, unless the field is called a mask.
        if (
            len(named) == len(items)
            and named <= self._places.keys()
            and "mask" not in field.lower()
        ):
            return named
        for labels in (self.labels, self._places):
            if len(items) == len(labels):
                return {label for label, flag in zip(labels, items, strict=True) if flag}
        return ODD

    def _as_table(self, field: str, cells: Mapping[int, Any], spec: LogSpec, **roles: Any) -> Rows:
        """`cells` holds the values of one field, by row."""
        column = [list(cell) if type(cell) is tuple else cell for cell in cells.values()]
        try:
            table: Any = {field: column}
            if all(isinstance(cell, str) for cell in column):  # Text is read as a CSV file's is.
                table = pa.table([column], schema=pa.schema([untyped_field(field)]))
            return read_rows(table, self._options.replace(**roles), spec)
        except CellError as error:
            raise RowError(list(cells)[error.row], field, error.problem) from None
        except LogError as error:
            raise RowError(min(cells), field, str(error)) from None
        except (ValueError, RecursionError):  # Python will not print thousands of digits or levels.
            raise RowError(min(cells), field, "the value is too large.") from None


def _positions(actions: Actions) -> dict[str, int]:
    labels = getattr(actions, "labels", ())
    return {own if type(own) is str else spell(own): at for at, own in enumerate(labels)}


def _nested(row: Row, place: int, name: str) -> Any:
    if (value := lookup(row, name)) is ABSENT:
        hint = suggest(name, map(str, row), "row's fields") if row else ""
        problem = f"the policy needs this feature; give null if it is missing. {hint}"
        raise RowError(place, name, problem.strip())
    return value


def _check_form(value: Any, feature: Feature, place: int) -> None:
    """A table would take these for further columns or rows."""
    if isinstance(value, Mapping) or (isinstance(value, SEQUENCES) and not feature.shape):
        form = "an object" if isinstance(value, Mapping) else "a list"
        raise RowError(place, feature.name, f"{form} is not a {feature.kind}.")


def _feature_values(table: Rows, feature: Feature) -> list[Any]:
    column = table.columns[feature.name]
    if feature.kind == "category":
        texts = [*table.features[0].categories, None]
        return [texts[code] for code in column.tolist()]
    if feature.kind == "image":
        return list(column)
    if feature.kind == "vector":
        return list(column.reshape(len(column), -1).tolist())
    kind = bool if feature.kind == "boolean" else float
    return [None if math.isnan(value) else kind(value) for value in column.tolist()]
