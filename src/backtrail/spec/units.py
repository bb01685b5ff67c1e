"""Durations, sizes and lists as people type them."""

import re
from collections.abc import Mapping
from datetime import timedelta
from fractions import Fraction
from typing import Any

from backtrail.spec.errors import OptionError

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_AMOUNT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")
_PAIR = re.compile(r"\s*(.+?)\s*=\s*([^,=]+?)\s*(?:,|$)")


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


def join_pairs(value: Any) -> Any:
    """A dict as `a=1,b=2`; anything else unchanged."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    return value


def parse_by_label(value: str | list[str] | Mapping[Any, Any]) -> dict[str, float]:
    """A number for each label, from a dict or from text such as `a=0.2,b=30%,c=1/2`."""
    if isinstance(value, Mapping):
        pairs = [(str(label), str(number)) for label, number in value.items()]
    else:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        # A label may hold commas and equals signs, so it is the number that ends a pair.
        pairs = re.findall(_PAIR, text)
        if re.sub(_PAIR, "", text).strip():
            raise OptionError(f"write {text!r} as LABEL=NUMBER,LABEL=NUMBER.")
    numbers = {}
    for label, number in pairs:
        if label in numbers:
            raise OptionError(f"{label!r} is given twice.")
        try:
            amount = Fraction(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
            numbers[label] = float(amount)
        except (ValueError, ArithmeticError):
            raise OptionError(f"{number!r}, given for {label!r}, is not a number.") from None
    return numbers
