"""Text that a spreadsheet would run as a formula gets a leading apostrophe, which reading removes.

Text that already has apostrophes before such a start gets one more, so the change can be undone
exactly. A signed number is no formula, and stays as it is.
"""

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = r"(?:[\t\r\n]|\s*[=+\-@＝＋－＠])"
_NUMBER = r"^'*\s*[+-](?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?$"


def escape(text: pa.Array) -> tuple[pa.Array, int]:
    """The text made safe, and the number of cells that changed."""
    if _all_numbers(text):
        return text, 0
    risky = _starts_like_formula(text, "^'*")
    count = pc.sum(risky).as_py() or 0
    if not count:
        return text, 0
    return pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text), count


def unescape(text: pa.Array) -> pa.Array:
    """The inverse of `escape`."""
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    return pc.if_else(_starts_like_formula(text, "^'+"), pc.utf8_slice_codeunits(text, 1), text)


def _all_numbers(text: pa.Array) -> bool:
    """Parsing a column of numbers is several times faster than searching it."""
    try:
        text.slice(0, 64).cast(pa.float64())  # Failing is slow on a long column.
        return bool(pc.all(pc.is_finite(text.cast(pa.float64())), min_count=0).as_py())
    except pa.ArrowInvalid:
        return False


def _starts_like_formula(text: pa.Array, apostrophes: str) -> pa.Array:
    risky = pc.match_substring_regex(text, apostrophes + _FORMULA)
    if not pc.any(risky).as_py():
        return risky
    return pc.and_not(risky, pc.match_substring_regex(text, _NUMBER))
