"""Numbers and flags as people and spreadsheets spell them."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.tables.arrays import by_distinct, to_numpy

_TRUE = ("true", "yes", "t", "y", "1", "1.0", "1,0", "wahr", "vrai", "ja", "oui")
_FALSE = ("false", "no", "f", "n", "0", "0.0", "0,0", "falsch", "faux", "nein", "non")
_MARKERS = r"^(|na|n/a|n\.a\.|-?nan|nat|null|none|nil|<na>|\\n|-+|—|–|\.|\?|#[a-z/0]+[!?]?)$"

# With a decimal point. Swapping points and commas gives the other habit.
_DIGITS = r"^(\d+|[1-9]\d{0,2}(,\d\d\d)+|[1-9]\d?(,\d\d)+,\d\d\d)(\.\d+)?([eE][+-]?\d+)?$"
_BARE = r"^(-?\d([.,]?\d|[eE][-+]?\d)*)?$"
_REWRITES = (
    (r"^([^-\d]+)-([^-\d]*)$|^-([^-\d]+)$", r"\10\2\3"),  # An accountant's zero: $ -
    (r"(^|[-+(\p{Sc}])([.,]\d)", r"\10\2"),  # .5
    (r"(\d)[.,]-*(\D*)$", r"\1\2"),  # 12. and 12,-
)
_LONGEST = 400
_SIGNS = {"#": 1, "+#": 1, "-#": -1, "#-": -1, "(#)": -1}
_LOOKALIKES = str.maketrans("−–٫٬", "--.,", "\u200e\u200f\u061c")


class Numbers(NamedTuple):
    """Cells read with a decimal point and with a decimal comma, with NaN where that fails."""

    point: Column
    comma: Column
    marks: Column
    """What stands beside each number, such as `$` or `kr`."""

    def read(self, decimal: str) -> Column:
        """`decimal` settles cells such as 1,250, which could be either."""
        first, second = (self.point, self.comma) if decimal == "." else (self.comma, self.point)
        return np.where(np.isnan(first), second, first)

    def is_in(self, marks: set[str]) -> Column:
        return np.fromiter(map(marks.__contains__, self.marks), bool, len(self.marks))

    def units(self) -> set[str]:
        """The marks that may as well belong to a name, or change the size, as `kr` or `k€`."""
        return {mark for mark in set(self.marks) - {"", "%"} if not _is_currency(mark)}


def quick_cast(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Arrow's own parser, which takes the plain spellings only."""
    try:
        text.slice(0, 64).cast(kind)  # Failing is slow on a long column.
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def is_marker(text: pa.Array) -> pa.Array:
    """Whether each cell says that there is no value, as NA and #N/A do among numbers."""
    return pc.match_substring_regex(pc.utf8_lower(pc.utf8_trim_whitespace(text)), _MARKERS)


def read_numbers(text: pa.Array) -> Numbers:
    """A number may have a sign and one mark, before or after it."""
    text = text.fill_null("")
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pa.array(map(_in_plain_digits, text.to_pylist()), pa.string())
    if (is_short := pc.less(pc.binary_length(text), _LONGEST)).false_count:
        text = pc.if_else(is_short, text, "")
    if pc.match_substring_regex(text, _BARE).false_count:
        digits, divisors, marks = _split(text)
    else:
        divisors = np.where(to_numpy(pc.starts_with(text, "-")), -1, 1)
        digits, marks = pc.ascii_ltrim(text, "-"), np.full(len(text), "", object)
    swapped = digits
    for old, new in ((".", "\x01"), (",", "."), ("\x01", ",")):
        swapped = pc.replace_substring(swapped, old, new)

    def values(spelled: pa.Array) -> Column:
        valid = pc.if_else(pc.match_substring_regex(spelled, _DIGITS), spelled, None)
        return np.asarray(
            to_numpy(pc.replace_substring(valid, ",", "").cast(pa.float64())) / divisors
        )

    return Numbers(values(digits), values(swapped), marks)


def _split(text: pa.Array) -> tuple[pa.Array, Column, Column]:
    """Each cell's digits, what to divide them by, and its mark."""
    for pattern, replacement in _REWRITES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    frames = pc.replace_substring_regex(text, r"\d(.*\d)?", "#").dictionary_encode()
    meanings = np.array([*map(_meaning, frames.dictionary.to_pylist())], object).reshape(-1, 2)
    divisors, marks = meanings[to_numpy(frames.indices)].T
    digits = pc.replace_substring_regex(text, r"^\D+|\D+$", "")
    return (
        pc.replace_substring_regex(digits, r"[ '’](\d\d\d)\b", r"\1"),
        divisors.astype(float),
        marks,
    )


def _in_plain_digits(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES)
    return re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)


def _meaning(frame: str) -> tuple[float, str]:
    """What to divide the digits by, and the mark, where `#` stands for the digits: `($#)`."""
    signs = re.sub(r"[^-+()#]", "", frame)
    mark = re.sub(r"[-+()\s]", "", frame).strip("#")
    if (
        signs not in _SIGNS
        or len(mark) > 12
        or not all(map(_may_mark, mark))
        or mark.startswith((".", "/"))
    ):
        return np.nan, ""
    return _SIGNS[signs] * (100 if mark == "%" else 1), mark


def _is_currency(mark: str) -> bool:
    is_sign = len(mark) == 1 and unicodedata.category(mark) == "Sc"
    return is_sign or bool(re.fullmatch(r"(?![KM]\$)[A-Z]{1,3}\$", mark))


def _may_mark(character: str) -> bool:
    return character in "%°./" or unicodedata.category(character).startswith(("L", "M", "Sc"))


def parse_numbers(text: pa.Array, decimal: str, unit: str = "") -> pa.Array:
    """Null where a cell is no number, or is in a unit other than this one."""
    if decimal == "." and (numbers := quick_cast(text, pa.float64())) is not None:
        return numbers

    def parse(distinct: pa.Array) -> pa.Array:
        found = read_numbers(distinct)
        values = found.read(decimal)
        return pa.array(values, mask=np.isnan(values) | found.is_in(found.units() - {unit}))

    return by_distinct(text, parse)


def parse_flags(text: pa.Array) -> pa.Array:
    """Null where a cell is neither a yes nor a no."""

    def parse(distinct: pa.Array) -> pa.Array:
        words = pc.utf8_lower(pc.utf8_trim_whitespace(distinct))
        return pc.less(pc.index_in(words, pa.array(_TRUE + _FALSE)), len(_TRUE))

    return by_distinct(text, parse)
