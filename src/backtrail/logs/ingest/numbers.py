"""Numbers and flags as people and spreadsheets spell them."""

import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from backtrail.tables.arrays import by_distinct

_TRUE = ("true", "yes", "t", "y", "1", "1.0", "1,0", "wahr", "vrai", "ja", "oui")
_FALSE = ("false", "no", "f", "n", "0", "0.0", "0,0", "falsch", "faux", "nein", "non")
_MARKERS = r"^(|na|n/a|n\.a\.|-?nan|nat|null|none|nil|<na>|\\n|-+|—|–|\.|\?|#[a-z/0]+[!?]?)$"

# With a decimal point. Swapping points and commas gives the other habit.
_NUMBER = (
    r"(?i)^[+-]?(((\d+|[1-9]\d{0,2}(,\d\d\d)+|[1-9]\d?(,\d\d)+,\d\d\d)(\.\d*)?|\.\d+)(e[+-]?\d+)?"
    r"|inf|infinity)%?$"
)
_REWRITES = (
    (r"^[\s$€£¥₹]+|[\s$€£¥₹]+$", ""),
    (r"^\((.*)\)$|^(.*\d)-$|^[−–](.*)$", r"-\1\2\3"),
    (r"^-[\s$€£¥₹]+", "-"),
    (r"(\d)[ '’](\d\d\d)\b", r"\1\2"),
    (r"(\d)[ '’](\d\d\d)\b", r"\1\2"),
    (r" %$", "%"),
)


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


def both_readings(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell as a number with a decimal point, and with a decimal comma. Null where it is none."""
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pa.array([unicodedata.normalize("NFKC", x) for x in text.to_pylist()], pa.string())
    for pattern, replacement in _REWRITES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    swapped = text
    for old, new in ((".", "\x01"), (",", "."), ("\x01", ",")):
        swapped = pc.replace_substring(swapped, old, new)
    return _read(text), _read(swapped)


def _read(text: pa.Array) -> pa.Array:
    valid = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None)
    numbers = pc.replace_substring_regex(valid, r"^\+|[,%]", "").cast(pa.float64())
    return pc.if_else(pc.ends_with(text, "%"), pc.divide(numbers, 100), numbers)


def parse_numbers(text: pa.Array, decimal: str) -> pa.Array:
    """Null where a cell is no number. `decimal` settles cells such as 1,250, which could be either."""
    if decimal == "." and (numbers := quick_cast(text, pa.float64())) is not None:
        return numbers

    def parse(distinct: pa.Array) -> pa.Array:
        point, comma = both_readings(distinct)
        return pc.coalesce(point, comma) if decimal == "." else pc.coalesce(comma, point)

    return by_distinct(text, parse)


def parse_flags(text: pa.Array) -> pa.Array:
    """Null where a cell is neither a yes nor a no."""

    def parse(distinct: pa.Array) -> pa.Array:
        words = pc.utf8_lower(pc.utf8_trim_whitespace(distinct))
        return pc.less(pc.index_in(words, pa.array(_TRUE + _FALSE)), len(_TRUE))

    return by_distinct(text, parse)
