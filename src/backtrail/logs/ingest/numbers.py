"""The former home of `tables.numbers`."""

import pyarrow as pa

from backtrail.tables.numbers import is_marker, parse_flags, parse_numbers

__all__ = ["both_readings", "is_marker", "parse_flags"]


def both_readings(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    return parse_numbers(text, "."), parse_numbers(text, ",")
