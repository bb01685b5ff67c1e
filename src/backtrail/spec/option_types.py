"""Field types for options that arrive as flags, TOML values or Python arguments alike."""

from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator

from backtrail.spec.units import (
    parse_by_label,
    parse_duration,
    parse_size,
    split_commas,
    split_pairs,
)


def _duration(value: Any) -> str:
    seconds = parse_duration(value)
    return f"{seconds:f}s" if isinstance(value, timedelta) else str(value)


def _size(value: Any) -> str:
    parse_size(value)
    return str(value)


Names = Annotated[tuple[str, ...], BeforeValidator(split_commas)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(split_commas)]
Pairs = Annotated[dict[str, Any], BeforeValidator(split_pairs)]
ByLabel = Annotated[dict[str, float], BeforeValidator(parse_by_label)]
Duration = Annotated[str, BeforeValidator(_duration)]
Size = Annotated[str, BeforeValidator(_size)]
