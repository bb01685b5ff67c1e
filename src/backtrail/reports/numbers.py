"""Numbers as a reader wants them. A missing one is a dash."""

import math
from collections.abc import Mapping
from typing import Any

MISSING = "–"


def known(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def number(value: Any, signed: bool = False) -> str:
    """Three significant digits, or all those before the point."""
    if not known(value):
        return MISSING
    sign, size = "+" if signed and value else "", abs(value)
    if size >= 1e12 or 0 < size < 1e-6:
        text = f"{value:{sign}.2e}"
    elif size >= 100 or size == round(size):
        text = f"{value:{sign},.0f}"
    else:
        text = f"{value:{sign}.{2 - math.floor(math.log10(size))}f}"
    return text.replace("-", "−", 1) if value < 0 else text


def round_number(value: float, signed: bool = False) -> str:
    """An axis label, with just the digits that it has."""
    return f"{value:{'+' if signed and value else ''},.12g}".replace("-", "−")


def percent(share: Any, signed: bool = False) -> str:
    if not known(share):
        return MISSING
    digits = 1 if 0 < abs(share) < 0.01 or 0.99 < share < 1 else 0
    return f"{share:{'+' if signed else ''},.{digits}%}".replace("-", "−")


def estimate(interval: Mapping[str, Any], signed: bool = False, key: str = "estimate") -> str:
    """With as many decimals as the interval's width makes worth reading."""
    value, low, high = interval[key], interval["low"], interval["high"]
    if not (known(low) and known(high) and 1e-6 + 1e-5 * abs(value) < high - low < 1e12):
        return number(value, signed)
    decimals = max(1 - math.floor(math.log10((high - low) / 2)), 0)
    return f"{value:{'+' * signed}z,.{decimals}f}".replace("-", "−")


def span(interval: Mapping[str, Any] | None, signed: bool = False) -> str:
    if not interval or not (known(interval["low"]) and known(interval["high"])):
        return "no reliable range"
    return " to ".join(estimate(interval, signed, key) for key in ("low", "high"))
