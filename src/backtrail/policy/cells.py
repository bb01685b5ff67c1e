"""Single values as a log or a request spells them. A `LogError` says what is wrong with one."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column
from backtrail.logs.ingest.names import match
from backtrail.logs.ingest.numbers import both_readings, is_marker, parse_flags
from backtrail.spec import Feature, LogError

ABSENT = object()
SEQUENCES = (list, tuple, np.ndarray)

_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "": math.nan}
_LONGEST_NUMBER = 64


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


def shown(value: Any) -> str:
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # Python refuses to print thousands of digits or levels.
        text = "this value"
    return text if len(text) <= 60 else text[:57] + "..."


def number(value: Any, boolean: bool = False) -> float:
    """A finite number, or NaN for a missing one. A time is its seconds since 1970."""
    if value is None:
        return math.nan
    if type(value) is bool:
        return float(value)
    try:
        if isinstance(value, str):
            result = _from_text(value.strip())
        elif isinstance(value, date):
            result = _seconds(value)
        else:
            result = math.inf if isinstance(value, SEQUENCES) else float(value)
    except LogError:
        raise
    except (TypeError, ValueError, OverflowError):
        result = math.inf
    if math.isinf(result) or (boolean and result == result and result not in (0, 1)):
        raise LogError(
            f"{shown(value)} is not {'true or false' if boolean else 'a finite number'}."
        )
    return result


def _from_text(text: str) -> float:
    if (word := text.lower()) in _WORDS:
        return _WORDS[word]
    try:
        return float(text)
    except ValueError:
        if len(text) > _LONGEST_NUMBER:
            raise
    # Rarer spellings go to the table readers' own parsers, so that both mean the same by them.
    cell = pa.array([text])
    if is_marker(cell)[0].as_py():
        return math.nan
    if (flag := parse_flags(cell)[0].as_py()) is not None:
        return float(flag)
    readings = [float(x[0].as_py()) for x in both_readings(cell) if x[0].is_valid]
    if "," in text and len(set(readings)) > 1:
        raise LogError(
            f"{shown(text)} could have a decimal comma or a thousands comma. Give it as a number."
        )
    return readings[0] if readings else _seconds(datetime.fromisoformat(text))


def _seconds(time: date) -> float:
    moment = time if isinstance(time, datetime) else datetime(time.year, time.month, time.day)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def numbers(value: Any, size: int) -> list[float]:
    """A vector, flat or nested."""
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    if type(value) is list and len(value) == size:
        try:
            if math.isfinite(sum(value, 0.0)):  # One pass shows that all are plain, finite numbers.
                return value
        except (TypeError, ValueError, OverflowError):
            pass
    if value is None:
        return [math.nan] * size
    entries = [value] if size == 1 and isinstance(value, int | float) else listed(value)
    while any(isinstance(entry, SEQUENCES) for entry in entries):
        entries = [
            e for entry in entries for e in (entry if isinstance(entry, SEQUENCES) else [entry])
        ]
    # An agent's short vector may be padded with missing values to the length of another's.
    if len(entries) < size or not all(math.isnan(number(spare)) for spare in entries[size:]):
        raise LogError(f"there are {len(entries)} values, and the policy takes {size}.")
    return [number(entry) for entry in entries[:size]]


def listed(value: Any) -> list[Any]:
    """A list, also where a table cell spells it as JSON or joins it with commas or bars."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if not isinstance(value, str):
        raise LogError(f"{shown(value)} is not a list.")
    text = value.strip()
    if text.startswith("["):
        try:
            return list(json.loads(text))
        except (ValueError, RecursionError):
            text = text.strip("[]")
    separator = next((mark for mark in ",;|" if mark in text), ",")
    return [part.strip().strip("'\"") for part in text.split(separator)] if text else []


def category(value: Any, feature: Feature) -> Any:
    if isinstance(value, (*SEQUENCES, Mapping)):
        raise LogError(f"{shown(value)} is not a category; give text, a number or null.")
    value = value.item() if isinstance(value, np.generic) else value
    return None if value == "" and "" not in feature.categories else value


def pixels(value: Any, feature: Feature) -> Column:
    try:
        image = np.asarray(value)
    except (ValueError, OverflowError):
        image = np.zeros(0)
    if image.shape not in (feature.shape, (feature.size,)) or image.dtype.kind not in "iuf":
        raise LogError(f"the policy takes an image of shape {feature.shape}, as nested lists.")
    if image.dtype != np.uint8 and (np.clip(image, 0, 255).round() != image).any():
        raise LogError("pixels must be whole numbers in 0..255.")
    return image.reshape(feature.shape)
