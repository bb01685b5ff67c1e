"""The values that can be read without the table parser, which takes milliseconds to start.

Each function gives what that parser would, or `ODD` to leave the value to it. A property test holds
the two equal.
"""

import math
import re
from array import array
from collections.abc import Callable, Collection, Mapping
from datetime import date, datetime
from functools import partial
from itertools import chain
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from backtrail.logs.ingest.cells import LARGEST
from backtrail.logs.ingest.names import match
from backtrail.spec import Feature, spell
from backtrail.tables.options import TableOptions

ABSENT, ODD = object(), object()
SEQUENCES = (list, tuple, np.ndarray)
Reader = Callable[[Any, Feature], Any]

# Three decimals could be a group of thousands.
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,5})(\.[0-9]{1,2}|\.[0-9]{4,12})?")
_ISO_TIME = re.compile(
    r"(19[7-9]|20[0-2])[0-9]-[0-9]{2}-[0-9]{2}"
    r"([T ]([01][0-9]|2[0-3])(:[0-9]{2}){1,2}(Z|[+-][01][0-9]:[0-5][0-9])?)?"
    r"|(19[7-9]|20[0-2])[0-9]-[0-9]{2}-[0-9]{2}[T ]([01][0-9]|2[0-3])(:[0-9]{2}){2}\.[0-9]{1,6}Z?"
)


def lookup(row: Any, name: str) -> Any:
    """The value under a dotted name, be it written out or nested; `ABSENT` if there is none."""
    if type(row) is dict and name in row:
        return row[name]
    if row is None:
        return None
    if isinstance(row, SEQUENCES):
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
    keys = [key for key in row if isinstance(key, str)]
    if parts := {key[len(name) + 1 :]: row[key] for key in keys if key.startswith(f"{name}.")}:
        return parts
    alike = match(name, [key for key in keys if len(key) < 2 * len(name)])
    return ABSENT if alike is None else row[alike]


class PlainValues:
    """A missing value is None, or NaN within a vector."""

    def __init__(self, settings: TableOptions) -> None:
        self._settings, self._zone = settings, None
        if settings.date_format is None:
            self._zone = ZoneInfo(settings.timezone)

    def reader(self, feature: Feature) -> Reader:
        read: Reader = getattr(self, feature.kind)
        if not (marks := self._settings.missing):
            return read
        return partial(_unless_marked, marks, read)

    def column(self, cells: list[Any], feature: Feature, vocabulary: Collection[str]) -> Any:
        """Many values of one feature at once: categories as they are, and others as an array."""
        if self._settings.missing:
            return ODD
        try:
            if feature.kind == "category":
                new = set(cells).difference(vocabulary, [None])
                is_tidy = all(str.isascii(text) and text.strip(" \0") == text != "" for text in new)
                return cells if is_tidy else ODD
            if feature.shape:
                if set(map(type, cells)) != {list} or set(map(len, cells)) != {feature.size}:
                    return ODD
                cells = list(chain.from_iterable(cells))
            try:
                values = np.frombuffer(array("d", cells))
            except TypeError:
                values = np.frombuffer(array("d", [math.nan if x is None else x for x in cells]))
        except (TypeError, OverflowError):
            return ODD
        size = abs(values)
        wrong = (size > 0) & (values != 1) if feature.kind == "boolean" else size >= LARGEST
        return ODD if wrong.any() else values

    def number(self, value: Any, feature: Feature) -> Any:
        if type(value) in (float, int) and -LARGEST < value < LARGEST:
            return value
        if isinstance(value, float | np.floating | np.integer | np.bool_ | bool):
            value = float(value)
            return None if math.isnan(value) else value if abs(value) < LARGEST else ODD
        if isinstance(value, str) and self._settings.decimal != "," and _DECIMAL.fullmatch(value):
            return float(value)
        return None if value is None else self._seconds(value)

    def _seconds(self, value: Any) -> Any:
        if self._zone is None or type(value) not in (str, date, datetime):
            return ODD
        if not _ISO_TIME.fullmatch(text := str(value)):
            return ODD
        try:
            time = datetime.fromisoformat(text)
        except ValueError:
            return ODD
        time = time.replace(tzinfo=time.tzinfo or self._zone)
        clocks_change = time.utcoffset() != time.replace(fold=1).utcoffset()
        return ODD if clocks_change else time.timestamp()

    def boolean(self, value: Any, feature: Feature) -> Any:
        if isinstance(value, int | float | np.bool_ | np.integer | np.floating):
            return None if value != value else bool(value) if value in (0, 1) else ODD
        return None if value is None else ODD

    def category(self, value: Any, feature: Feature) -> Any:
        if type(value) is str or value is None:
            return value
        value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
        if isinstance(value, str | bool) or (type(value) in (int, float) and abs(value) < 2**53):
            return spell(value)
        return None if type(value) is float and value != value else ODD

    def vector(self, value: Any, feature: Feature) -> Any:
        size = feature.size
        if value is None:
            return [math.nan] * size
        if type(value) is list and len(value) == size:
            try:
                if math.hypot(*value) < LARGEST:  # One pass shows that all are usable numbers.
                    return value
            except (TypeError, OverflowError):
                pass
        if isinstance(value, list | tuple) and any(e is None or type(e) is str for e in value):
            value = [math.nan if entry is None else self.number(entry, feature) for entry in value]
        if (entries := _numeric(value)) is None or len(entries) < size:
            return ODD
        # An agent's short vector may be padded with missing values to the length of another's.
        entries = entries.astype(float)
        if (abs(entries) >= LARGEST).any() or not np.isnan(entries[size:]).all():
            return ODD
        return entries[:size].tolist()

    def image(self, value: Any, feature: Feature) -> Any:
        if (entries := _numeric(value)) is None or len(entries) != feature.size:
            return ODD
        if entries.dtype != np.uint8 and (np.clip(entries, 0, 255).round() != entries).any():
            return ODD
        return entries.astype(np.uint8, copy=False).reshape(feature.shape)


def _numeric(value: Any) -> Any:
    """The entries of a sequence of numbers, flat or nested, or None if it is anything else."""
    try:
        entries = np.asarray(value if isinstance(value, SEQUENCES) else "")
    except (ValueError, OverflowError):
        return None
    return entries.ravel() if entries.dtype.kind in "fiub" else None


def _unless_marked(marks: tuple[str, ...], read: Reader, value: Any, feature: Feature) -> Any:
    """`marks` are the spellings that stand for a missing value."""
    entries = value if isinstance(value, SEQUENCES) and feature.kind == "vector" else [value]
    for entry in entries:
        if isinstance(entry, str | int | float | np.number) and not isinstance(entry, bool):
            text = spell(float(entry) if isinstance(entry, np.floating) else entry).strip()
            if any(text in (mark, mark.removesuffix(".0")) for mark in marks):
                return ODD
    return read(value, feature)
