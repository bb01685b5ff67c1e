"""The types of labels, and how those of different files are matched."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.logs.ingest.column_profile import ColumnProfile
from backtrail.logs.ingest.names import fold
from backtrail.logs.ingest.spaces import Declared
from backtrail.spec import spell
from backtrail.tables.arrays import spelled, to_numpy


def label_type(found: ColumnProfile, entry: Declared, labels: tuple[Any, ...]) -> pa.DataType:
    floats = pa.float32() if found.types == {"float32"} else pa.float64()
    if entry.discrete is False:
        return floats
    seen = found.seen
    texts = {label for label in labels if isinstance(label, str)}
    if None in (parsed := set(map(_parsed, texts))) or len(parsed) < len(texts):
        return pa.string()
    if found.kind == "list":
        kinds = {"text": pa.string(), "boolean": pa.bool_()}
        return next((kinds[name] for name in kinds if name in found.types), floats)
    if found.is_integer:
        return pa.int64()
    if found.kind == "boolean" and not seen["marker"] and not seen["yes_no"]:
        return pa.bool_()
    is_number = found.kind in ("number", "empty") and not (seen["marker"] or seen["decorated"])
    return floats if is_number else pa.string()


def _parsed(label: str) -> Any:
    """The number or boolean that a label spells, unless that would lose its spelling."""
    if fold(label) in ("true", "false"):
        return fold(label) == "true"
    try:
        number = int(label) if label.lstrip("-").isdigit() else float(label)
    except ValueError:
        return None
    is_plain = label in (spell(number), repr(number)) or ("." in label and label[-1] == "0")
    return number if is_plain and math.isfinite(number) else None


def typed_label(label: Any, kind: pa.DataType) -> Any:
    """A label from a flag or a list of allowed actions, in the type of the logged ones."""
    if kind == pa.string():
        return spell(label)
    if isinstance(label, str) and (parsed := _parsed(label)) is not None:
        label = parsed
    if kind == pa.bool_():
        return bool(label) if label in (0, 1) else label
    return int(label) if isinstance(label, float) and label.is_integer() else label


def label_places(entries: Sequence[pa.Array], labels: Sequence[Any]) -> Column:
    """Each action's position among the labels, or -1."""
    encoded = (entries[0] if len(entries) == 1 else joined_parts(entries)).dictionary_encode()
    place_of = {spell(label): place for place, label in enumerate(labels)}
    values = encoded.dictionary.to_pylist()
    if not any(isinstance(label, str | tuple) for label in labels):
        values = [typed_label(value, pa.float64()) for value in values]  # As in "True|False".
    places = [place_of.get(spell(value), -1) for value in values]
    return np.asarray(np.array([*places, -1], np.int32)[to_numpy(encoded.indices, -1)])


def joined_parts(entries: Sequence[pa.Array]) -> pa.Array:
    return pc.binary_join_element_wise(*map(spelled, entries), "|")
