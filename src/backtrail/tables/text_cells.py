"""Whole columns as JSON text, for formats whose cells cannot nest."""

import base64
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from backtrail.tables.arrays import printable

_TEXT = pa.large_string()


def simplified(column: pa.Array) -> pa.Array:
    """A column in a type that text can hold: no dictionary, extension, bytes or view."""
    if isinstance(column, pa.ExtensionArray):
        return simplified(column.storage)
    kind = column.type
    if types.is_dictionary(kind):
        return simplified(column.dictionary_decode())
    if types.is_string(kind) or types.is_string_view(kind) or types.is_null(kind):
        return column.cast(_TEXT)
    if types.is_float16(kind):
        return column.cast(pa.float32())
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        cells = column.to_pylist()
        return pa.array([None if c is None else base64.b64encode(c).decode() for c in cells], _TEXT)
    return printable(column)


def json_text(column: pa.Array) -> pa.Array:
    """Each cell as JSON. A missing value, NaN or infinity is `null`."""
    column = simplified(column)
    kind = column.type
    if types.is_struct(kind):
        text = json_objects([field.name for field in kind], column.flatten(), len(column))
    elif types.is_map(kind):
        keys = _quoted(simplified(column.keys).cast(_TEXT))
        pairs = join(keys, ":", json_text(column.items))
        text = join("{", _join_runs(pairs, column.offsets.to_numpy()), "}")
    elif types.is_nested(kind):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        text = join("[", _join_runs(json_text(column.flatten()), offsets), "]")
    elif types.is_floating(kind):
        text = pc.if_else(pc.is_finite(column), column, None).cast(_TEXT)
    elif types.is_integer(kind) or types.is_boolean(kind) or types.is_decimal(kind):
        text = column.cast(_TEXT)
    elif types.is_timestamp(kind):
        text = _quoted(pc.replace_substring(column.cast(_TEXT), " ", "T"))
    else:
        text = _quoted(column.cast(_TEXT))
    if column.null_count:
        text = pc.if_else(column.is_valid(), text, None)
    return text.fill_null("null")


def json_objects(names: list[str], columns: list[pa.Array], rows: int) -> pa.Array:
    """One JSON object per row."""
    if not names:
        return pa.repeat(pa.scalar("{}", _TEXT), rows)
    pieces: list[str | pa.Array] = []
    for name, column in zip(names, columns, strict=True):
        key = json.dumps(name, ensure_ascii=False)
        pieces += [f"{',' if pieces else '{'}{key}:", json_text(column)]
    return join(*pieces, "}")


def join(*pieces: str | pa.Array) -> pa.Array:
    """Join text row by row."""
    typed = [
        pa.scalar(piece, _TEXT) if isinstance(piece, str) else piece for piece in (*pieces, "")
    ]
    return pc.binary_join_element_wise(*typed)


def _join_runs(items: pa.Array, offsets: np.ndarray) -> pa.Array:
    runs = pa.LargeListArray.from_arrays(offsets.astype(np.int64), items)
    return pc.binary_join(runs, pa.scalar(",", _TEXT))


def _quoted(text: pa.Array) -> pa.Array:
    if pc.any(pc.match_substring_regex(text, r'["\\\x00-\x1f]')).as_py():
        for character in ["\\", '"', *map(chr, range(32))]:
            text = pc.replace_substring(text, character, json.dumps(character)[1:-1])
    return join('"', text, '"')
