"""What one column holds over all files. Types are decided from this, never from a sample."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.logs.ingest.times import TIME, date_orders, is_date
from backtrail.tables.arrays import (
    FROM_OBJECTS,
    SEMICOLONS,
    is_list,
    is_untyped,
    list_lengths,
    text_bytes,
    to_numpy,
)
from backtrail.tables.numbers import is_marker, quick_cast, read_numbers

Kind = Literal["empty", "number", "boolean", "time", "text", "list", "other"]
Locate = Callable[[int], str]
"""From a position in the batch to words such as `may.csv: column 'x', row 7`."""

_NUMBERS_LISTED = r"^(\[+ *-?[\d.]+([eE][-+]?\d+)?)([\[\], ]+-?[\d.]+([eE][-+]?\d+)?)* *\]+$"
_SURE_POINT = r"\.(\d\d?|\d{4,})([eE]|$)|^-?(0|\d{4,})\."
_AMOUNT = r"\p{Sc}|\p{Nd} \P{Nd}+$|\d[^\x00-\x7f]+$|[.,]\d(\d|\D+$)"
"""How amounts look beside a unit, and names such as `v2`, `4G` or `Arm 1` do not."""


@dataclass
class ColumnProfile:
    present: int = 0
    files: set[int] = field(default_factory=set)
    types: set[str] = field(default_factory=set)
    """Of the values, or of the entries of lists."""
    widths: set[int] = field(default_factory=set)
    """The least and the greatest length of each batch's lists."""
    seen: Counter[str] = field(default_factory=Counter)
    """How many text cells are numbers, dates and so on, and which habits of spelling occur."""
    examples: dict[str, str] = field(default_factory=dict)
    decimals: dict[int, set[str]] = field(default_factory=dict)
    """By file: the decimal marks that some cell proves."""
    unsure: dict[int, str] = field(default_factory=dict)
    """By file: a cell such as 1,250 or 1.250."""
    marks: set[str] = field(default_factory=set)
    """Signs of currencies, and of percent."""
    units: set[str] = field(default_factory=set)
    """Other marks beside numbers, and "" for numbers that have none."""

    def merge(self, other: "ColumnProfile") -> None:
        self.present += other.present
        self.files |= other.files
        self.types |= other.types
        self.widths |= other.widths
        self.seen += other.seen
        self.examples = other.examples | self.examples
        self.decimals |= other.decimals
        self.unsure |= other.unsure
        self.marks |= other.marks
        self.units |= other.units

    @property
    def unit(self) -> str:
        """The one that all numbers share, if any."""
        return min(self.units) if len(self.units) == 1 else ""

    @property
    def kind(self) -> Kind:
        seen, typed = self.seen, self.types - {"text"}
        if not self.present:
            return "empty"
        if "other" in typed:
            return "other"
        if self.widths:
            return "list"
        values = seen["text"] - seen["marker"]
        if "time" in typed or seen["date"]:
            return "time" if typed <= {"time"} and seen["date"] == values else "text"
        # A writer that has numbers and still wrote "94110" meant text.
        if not (typed or (values and (seen["untyped"] or seen["fraction"]))):
            return "text"
        if (
            typed <= {"boolean"}
            and (typed or seen["word"])
            and seen["word"] + seen["bit"] == values
        ):
            return "boolean"
        is_code = (seen["padded"] or seen["long"]) and not seen["fraction"]
        numbers = seen["number"] + (seen["amount"] if self.unit else 0)
        return "number" if numbers == values and not is_code else "text"

    @property
    def is_integer(self) -> bool:
        """Whether each value is a 64-bit integer, and its text nothing but that integer's."""
        seen = self.seen
        plain = seen["number"] == seen["text"] and not any(
            seen[habit] for habit in ("padded", "not_digits", "decorated")
        )
        loose = seen["untyped"] or "whole" in self.types or "byte" in self.types
        return bool(
            self.types <= {"whole", "byte", "text"} and plain and loose and not seen["huge"]
        )

    def add(self, array: pa.Array, source: int, column: pa.Field, locate: Locate) -> None:
        self.files.add(source)
        if array.null_count == len(array):
            return
        self.present += len(array) - array.null_count
        if is_list(array.type):
            self.seen["objects"] += column.metadata == FROM_OBJECTS
            self._add_lists(array)
            return
        self.types.add(_type_name(array.type))
        if array.type == pa.uint64():
            self.seen["huge"] += pc.max(array).as_py() >= 2**63
        elif array.type == pa.string():
            self.seen["untyped"] += is_untyped(column)
            self.seen["semicolons"] += column.metadata == SEMICOLONS
            self._add_text(array, source, locate)

    def _add_lists(self, lists: pa.Array) -> None:
        lengths, entries = list_lengths(lists.drop_null()), lists.flatten()
        self.widths |= {int(lengths.min()), int(lengths.max())}
        if entries.null_count == len(entries):
            return
        self.types.add(name := _type_name(entries.type))
        if name in ("text", "time", "other", "boolean") or self.seen["not_bits"]:
            return
        if not all(np.isin(to_numpy(part), (0, 1)).all() for part in (entries[:256], entries)):
            self.seen["not_bits"] += 1
        elif lengths.max() > 2:
            self.seen["repeats"] += 1
        else:
            pairs = (lengths.cumsum() - lengths)[lengths == 2]
            self.seen["repeats"] += int(
                (to_numpy(entries)[pairs] == to_numpy(entries)[pairs + 1]).any()
            )

    def _add_text(self, text: pa.Array, source: int, locate: Locate) -> None:
        seen, count = self.seen, len(text) - text.null_count
        is_prose = seen["prose"] > max(1000, 0.9 * seen["text"])
        seen["text"] += count
        if is_prose:
            seen["prose"] += count
        elif (numbers := quick_cast(text, pa.float64())) is not None:
            seen["number"] += count
            self.units.add("")
            self._add_numbers(text, to_numpy(numbers), np.ones(len(text), np.int64))
            if seen["not_digits"] and "." not in self.decimals.get(source, ()):
                parts = (text[:64], text)
                if any(pc.any(pc.match_substring_regex(x, _SURE_POINT)).as_py() for x in parts):
                    self.decimals.setdefault(source, set()).add(".")
                elif (row := pc.index(pc.match_substring_regex(text, r"\.\d"), True).as_py()) >= 0:
                    self.unsure.setdefault(source, f"{locate(row)}: {text[row].as_py()!r}")
                    self._add_points(text)
        elif any(quick_cast(text, kind) is not None for kind in (TIME, pa.timestamp("us", "UTC"))):
            seen["date"] += count
        else:
            self._add_distinct(text, source, locate)

    def _add_points(self, text: pa.Array) -> None:
        for habit, pattern in (("no_point", r"^[^.]*$"), ("last_zero", r"\.\d\d0\D*$")):
            self.seen[habit] += bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())

    @property
    def has_padded_thousands(self) -> bool:
        """No program that writes 980 for a whole number writes 1.250 for one and a quarter."""
        return bool(self.seen["no_point"] and self.seen["last_zero"])

    @property
    def may_group_by_points(self) -> bool:
        """Whether 1.250 may well be a thousand and more. Money has no third decimal."""
        is_amount = self.unit or self.marks - {"%"}
        return bool(is_amount or self.seen["semicolons"] or self.has_padded_thousands)

    def _add_numbers(self, text: pa.Array, values: Column, counts: Column) -> None:
        seen = self.seen
        data, edges = text_bytes(text)
        starts = edges[:-1][np.diff(edges) > 1]
        is_digit = data - np.uint8(ord("0")) < 10
        seen["padded"] += int(((data[starts] == ord("0")) & is_digit[starts + 1]).any())
        seen["not_digits"] += int((~is_digit & (data != ord("-"))).any())
        seen["fraction"] += int((np.floor(values) < values).any())
        seen["bit"] += int(counts[(values == 0) | (values == 1)].sum())
        if (large := np.abs(values) >= 1e15).any():
            digits_only = pc.match_substring_regex(text.filter(large), r"^-?\d+$")
            seen["long"] += bool(pc.any(digits_only).as_py())
            seen["huge"] += int((np.abs(values) > 9.2e18).any())

    def _add_distinct(self, text: pa.Array, source: int, locate: Locate) -> None:
        distinct, tally = pc.value_counts(text.drop_null()).flatten()
        counts, seen = to_numpy(tally), self.seen

        def example(marked: Column) -> str:
            value = distinct[int(marked.argmax())]
            return f"{locate(pc.index(text, value).as_py())}: {value.as_py()[:60]!r}"

        lowered = pc.utf8_lower(distinct)
        yes_no = to_numpy(pc.is_in(lowered, pa.array(["yes", "no"])))
        words = yes_no | to_numpy(pc.is_in(lowered, pa.array(["true", "false"])))
        classes = {"marker": to_numpy(is_marker(distinct)), "word": words, "yes_no": yes_no}
        if pc.any(pc.match_substring_regex(distinct, r"\pN")).as_py():
            classes |= self._add_spelled_numbers(distinct, counts, source, example)
            if not classes["number"].all():
                classes["date"] = to_numpy(is_date(distinct)) & ~classes["number"]
            if np.any(classes.get("date")):
                orders = zip(
                    ("day_first", "month_first", "either"), date_orders(distinct), strict=True
                )
                for order, found in orders:
                    if (marked := to_numpy(found, False)).any():
                        self.examples.setdefault(order, example(marked))
        listed = to_numpy(pc.match_substring_regex(distinct, _NUMBERS_LISTED))
        if seen["untyped"] and 2 * counts[listed].sum() >= counts.sum():
            self.examples.setdefault("no_list", example(~(listed | classes["marker"])))
        classes["prose"] = ~np.any(list(classes.values()), axis=0)
        for name, marked in classes.items():
            seen[name] += int(counts[marked].sum())
        seen["distinct"] = max(seen["distinct"], len(distinct))
        if (odd := ~(classes["marker"] | classes.get("number", False))).any():
            self.examples.setdefault("no_number", example(odd))

    def _add_spelled_numbers(
        self, cells: pa.Array, counts: Column, source: int, example: Callable[[Column], str]
    ) -> dict[str, Column]:
        """Returns which cells are numbers, and which are amounts in one unit."""
        found = read_numbers(cells)
        values = found.read(".")
        parsed, has_unit = ~np.isnan(values), found.is_in(found.units())
        is_number, is_amount = parsed & ~has_unit, parsed & has_unit
        self.marks |= set(found.marks[is_number]) - {""}
        self.units |= set(np.where(has_unit, found.marks, "")[parsed & (values != 0)])
        looks = to_numpy(pc.match_substring_regex(cells, _AMOUNT))
        if not self.unit or 2 * (looks & is_amount).sum() < is_amount.sum():
            self.seen["spaced"] += int(
                counts[is_amount & to_numpy(pc.match_substring(cells, " "))].sum()
            )
            is_amount[:] = False
        if (kept := is_number | is_amount).any():
            numbers = cells.filter(kept)
            self._add_numbers(numbers, values[kept], counts[kept])
            decorated = pc.match_substring_regex(numbers, r"[^-\d.,eE+]|-$")
            self.seen["decorated"] += bool(pc.any(decorated).as_py())
        shown = parsed if self.unit else is_number
        for mark, other in ((".", found.comma), (",", found.point)):
            if (shown & np.isnan(other)).any():
                self.decimals.setdefault(source, set()).add(mark)
        if (with_comma := np.abs(found.point) > np.abs(found.comma)).any():
            self.unsure[source] = example(with_comma)
            self.seen["unsure_comma"] += 1
        elif (with_point := np.abs(found.point) < np.abs(found.comma)).any():
            self.unsure.setdefault(source, example(with_point))
            self._add_points(cells.filter(parsed))
        return {"number": is_number, "amount": is_amount}


def _type_name(kind: pa.DataType) -> str:
    if kind == pa.uint8():
        return "byte"
    if pa.types.is_integer(kind):
        return "whole"
    if pa.types.is_timestamp(kind):
        return "time"
    names = {
        pa.float32(): "float32",
        pa.float64(): "float64",
        pa.bool_(): "boolean",
        pa.string(): "text",
    }
    return names.get(kind, "other")
