"""One batch's columns in the types that the plan wants, with errors that name the cell."""

from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.logs.ingest.inputs import InputBatch
from backtrail.logs.ingest.names import fold
from backtrail.logs.ingest.profile import Profile
from backtrail.logs.ingest.times import TIME, in_utc, parse_times
from backtrail.spec import LogError
from backtrail.tables.arrays import (
    is_list,
    is_number,
    list_lengths,
    spelled,
    to_numpy,
    whole,
    with_lengths,
)
from backtrail.tables.numbers import is_marker, parse_flags, parse_numbers
from backtrail.tables.options import TableOptions

LARGEST = 1e38
"""Networks work in 32-bit floats, which end a little above this."""


class CellError(LogError):
    """A cell that cannot be read, with its place for callers that answer row by row."""

    row: int
    """From 0, within its file or table."""
    column: str
    problem: str


class Cells:
    def __init__(self, batch: InputBatch, profile: Profile, settings: TableOptions) -> None:
        self.batch, self.profile, self.settings = batch, profile, settings
        self.rows: int = batch.table.num_rows
        self._names = set(batch.table.column_names)
        self._spelled_otherwise = {fold(x): x for x in self._names - profile.columns.keys()}

    def _find(self, name: str) -> str | None:
        return name if name in self._names else self._spelled_otherwise.get(fold(name))

    def raw(self, name: str) -> pa.Array:
        """All missing, if this file lacks the column."""
        found = self._find(name)
        return whole(self.batch.table[found]) if found else pa.nulls(self.rows)

    def refuse(self, name: str, bad: Column, problem: str, fix: str = "") -> NoReturn:
        row = int(bad.argmax())
        if self._find(name) is None:
            raise LogError(f"{self.profile.sources[self.batch.source]} has no column {name!r}.")
        cell = self.raw(name).slice(row, 1)
        [value] = (spelled(cell) if pa.types.is_timestamp(cell.type) else cell).to_pylist()
        shown = "an empty cell" if value is None else repr(value)
        shown = shown if len(shown) < 70 else f"{shown[:60]}..."
        count = int(bad.sum())
        more = f" ({count - 1:,} more rows like it)" if count > 1 else ""
        where = self.profile.locate(self.batch.source, self.batch.start + row, name)
        text = f"{shown} {problem}{more}. {fix}".strip()
        error = CellError(f"{where}: {text}")
        error.row, error.column, error.problem = self.batch.start + row, name, text
        raise error

    def check(self, name: str, bad: Any, problem: str, fix: str = "") -> None:
        bad = bad if isinstance(bad, np.ndarray) else to_numpy(bad, False)
        if bad.any():
            self.refuse(name, bad, problem, fix)

    def require(self, name: str, values: pa.Array, what: str, where: Column | None = None) -> None:
        if values.null_count:
            missing = to_numpy(values.is_null())
            bad = missing if where is None else missing & where
            self.check(
                name,
                bad,
                f"is no {what}",
                "Fill it in, or remove the row, which may hold a note or totals.",
            )

    def single(self, name: str) -> pa.Array:
        """One value per row. Some writers wrap each in a list of its own."""
        array = self.raw(name)
        if not is_list(array.type):
            return array
        lengths = list_lengths(array)
        self.check(name, lengths > 1, "is a list, where one value is needed")
        return array.flatten().take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))

    def numbers(self, name: str, kind: pa.DataType = pa.float64(), fix: str = "") -> pa.Array:  # noqa: B008
        array = self.single(name)
        is_text = array.type == pa.string()
        if pa.types.is_timestamp(array.type) or (
            is_text and self.profile.columns[name].kind == "time"
        ):
            array = pc.divide(self.times(name).view(pa.int64()).cast(pa.float64(), safe=False), 1e6)
        elif is_text:
            if pa.types.is_integer(kind):
                return array.cast(kind)
            column = self.profile.columns[name]
            is_known = self.settings.units is None or column.unit in self.settings.units
            numbers = parse_numbers(array, self._decimal(name), column.unit if is_known else "")
            if column.seen["word"] and not fix:
                numbers = pc.coalesce(numbers, parse_flags(array).cast(pa.float64()))
            if len(column.units) > 1:
                fix = "A unit counts only if all the column's numbers have the same one."
            elif column.unit and not is_known:
                fix = f"If {column.unit!r} is its unit, give --read-option units={column.unit}."
            self._check_parsed(name, array, numbers, "is not a number", fix)
            array = numbers
        elif not (is_number(array.type) or array.type in (pa.bool_(), pa.null())):
            self.check(name, array.is_valid(), "is not a number", fix)
            return pa.nulls(self.rows, kind)
        return array.cast(kind, safe=False)

    def _check_parsed(
        self, name: str, text: pa.Array, parsed: pa.Array, problem: str, fix: str
    ) -> None:
        if parsed.null_count > text.null_count:
            self.check(name, pc.and_not(parsed.is_null(), is_marker(text)), problem, fix)

    def _decimal(self, name: str) -> str:
        """The decimal mark that the column proves in this file, or else that the file's others do."""
        if self.settings.decimal:
            return self.settings.decimal
        source, column = self.batch.source, self.profile.columns[name]
        marks = column.decimals.get(source) or self.profile.decimals.get(source, set())
        if marks == {"."} and source not in column.decimals and column.has_padded_thousands:
            marks = set()  # The column itself speaks against the habit of the others.
        if len(marks) == 1 or source not in column.unsure:
            return "," if marks == {","} else "."
        commas_elsewhere = self.settings.decimal_commas_seen or any(
            "," in marks for marks in self.profile.decimals.values()
        )
        if column.seen["unsure_comma"] or column.may_group_by_points or commas_elsewhere:
            mark = "comma" if column.seen["unsure_comma"] else "point"
            raise LogError(
                f"{column.unsure[source]} could have a decimal {mark} or a thousands {mark}. "
                "Give --read-option decimal=comma or --read-option decimal=point."
            )
        return "."

    def finite(
        self, name: str, values: Column, needed: Column | bool = False, if_empty: str = ""
    ) -> None:
        """Refuse infinite and enormous numbers, and missing ones where they are `needed`."""
        if not values.size or -LARGEST < values.min() <= values.max() < LARGEST:
            return
        entries = values.reshape(len(values), -1)
        fix = "Correct it, or remove the row."
        self.check(
            name,
            (np.abs(entries) >= LARGEST).any(axis=1),
            "is not a finite number of a usable size",
            fix,
        )
        self.check(name, np.isnan(entries).any(axis=1) & needed, "is not a number", if_empty or fix)

    def flags(self, name: str) -> pa.Array:
        array = self.single(name)
        if array.type == pa.string():
            flags = parse_flags(array)
            self._check_parsed(
                name, array, flags, "is not a flag", "Write true or false, or 1 or 0."
            )
            return flags
        if array.type == pa.bool_():
            return array
        values = to_numpy(self.numbers(name))
        missing = np.isnan(values)
        self.check(name, (values != 0) & (values != 1) & ~missing, "is not a flag", "Write 1 or 0.")
        return pa.array(values == 1, mask=missing)

    def text(self, name: str) -> pa.Array:
        array = self.single(name)
        if pa.types.is_binary(array.type) or pa.types.is_fixed_size_binary(array.type):
            return pa.array([x and x.hex() for x in array.to_pylist()], pa.string())
        return spelled(array)

    def labels(self, name: str, kind: pa.DataType) -> pa.Array:
        """Actions, as text, flags or numbers."""
        if kind == pa.string():
            return self.text(name)
        if kind == pa.bool_():
            return self.flags(name)
        numbers = self.numbers(name, kind, "Continuous actions must be numbers.")
        if kind == pa.int64():
            return numbers
        values = to_numpy(numbers)
        self.finite(name, values)
        return pa.array(values, mask=np.isnan(values))

    def times(self, name: str) -> pa.Array:
        array = self.single(name)
        if pa.types.is_timestamp(array.type):
            return in_utc(array, self.settings.timezone)
        if array.type == pa.null():
            return array.cast(TIME)
        text = spelled(array)
        times = parse_times(text, self.settings, self._day_first(name))
        fix = "Write it like 2026-03-02 14:30, or describe it, as in --read-option date_format=%d/%m/%Y."
        self._check_parsed(name, text, times, "is not a date or time", fix)
        return times

    def _day_first(self, name: str) -> bool:
        if self.settings.day_first is not None or self.settings.date_format:
            return bool(self.settings.day_first)
        examples = self.profile.columns[name].examples
        fix = "Give --read-option day_first=true or --read-option day_first=false."
        if "day_first" in examples and "month_first" in examples:
            raise LogError(
                f"{examples['day_first']} has the day first, but {examples['month_first']} has the "
                "month first. Write the dates in one way."
            )
        if "either" in examples and not examples.keys() & {"day_first", "month_first"}:
            raise LogError(
                f"{examples['either']} is an ambiguous date: the day or the month may come first. {fix}"
            )
        return "day_first" in examples

    def lists(self, name: str) -> pa.Array:
        """A lone value counts as a list of one."""
        array = self.raw(name)
        if is_list(array.type):
            return array
        if array.type == pa.string() and self.profile.columns[name].widths:
            is_value = pc.or_(
                is_marker(array), pc.match_substring_regex(array, r"^\s*[\[{].*[\]}]$")
            )
            odd = to_numpy(pc.invert(is_value), False)
            self.refuse(
                name,
                odd if odd.any() else to_numpy(array.is_valid()),
                "is not a list",
                "Write it like [1.5, 2].",
            )
        array = self.numbers(name) if array.type == pa.string() else array
        return with_lengths(array.drop_null(), to_numpy(array.is_valid()), array.is_null())

    def vectors(self, name: str, size: int, dtype: Any, ragged: bool) -> Column:
        """Shape (rows, size), with NaN for what is missing. Only `ragged` rows may be shorter."""
        lists = self.lists(name)
        lengths, entries = list_lengths(lists), lists.flatten()
        wrong = lengths > size if ragged else (lengths != size) & (lengths > 0)
        if (
            wrong.any()
            and (usual := int(np.bincount(lengths[lengths > 0]).argmax())) < size <= lengths.max()
        ):
            wrong, size = lengths > usual, usual
        self.check(name, wrong, f"does not have {size} values, as the others do")
        if not (is_number(entries.type) or entries.type in (pa.bool_(), pa.null())):
            self.check(name, lengths > 0, "is not a list of numbers")
            entries = pa.nulls(0)
        is_image = dtype is np.uint8
        wide = pa.float64() if entries.type != pa.float32() else pa.float32()
        values = to_numpy(
            entries if entries.type == pa.uint8() and is_image else entries.cast(wide, safe=False)
        )
        if len(values) == self.rows * size:
            matrix = values.reshape(self.rows, size)
        else:
            matrix = np.full(
                (self.rows, size), 0 if is_image else np.nan, values.dtype if is_image else dtype
            )
            matrix[np.arange(size) < lengths[:, None]] = values
        if is_image and matrix.dtype != np.uint8:
            pixels = (matrix >= 0) & (matrix <= 255) & (matrix == np.floor(matrix))
            self.check(name, ~pixels.all(axis=1), "is not an image of whole numbers in 0..255")
        elif not is_image:
            self.finite(name, matrix)
        return matrix.astype(dtype, copy=False)
