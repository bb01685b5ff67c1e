"""Durations, sizes and lists as people type them."""

import re
from datetime import timedelta
from typing import Any

from backtrail.spec.errors import OptionError

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_AMOUNT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")


def parse_duration(value: str | float | timedelta) -> float:
    """Seconds in `14d`, `6h` and the like. A bare number stands as it is."""
    text = f"{value.total_seconds():f}" if isinstance(value, timedelta) else str(value)
    found = _AMOUNT.fullmatch(text.lower())
    if not found or found[2] not in {"", *_SECONDS} or not float(found[1]):
        raise OptionError(f"{value!r} is not a duration. Write it like 30s, 15m, 6h, 14d or 2w.")
    return float(found[1]) * _SECONDS.get(found[2], 1)


def parse_size(value: str | int) -> int:
    """Bytes in `1GB`, `512MiB` and the like."""
    found = _AMOUNT.fullmatch(str(value).lower())
    if not found or found[2] not in _BYTES or not float(found[1]):
        raise OptionError(f"{value!r} is not a size. Write it like 500MB or 4GB.")
    return int(float(found[1]) * _BYTES[found[2]])


def split_commas(value: Any) -> Any:
    """`a,b` and a lone number as lists; anything else unchanged."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def split_pairs(value: Any) -> Any:
    """A list of `KEY=VALUE` as a dict; anything else unchanged."""
    if not isinstance(value, list | tuple):
        return value
    if not all(isinstance(pair, str) and "=" in pair for pair in value):
        # The value is not echoed, since it may be a credential.
        raise OptionError("write each as KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in value)
