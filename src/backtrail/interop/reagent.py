"""ReAgent's timeline input: JSON lines keyed by `mdp_id` and `sequence_number`.

A row without an action holds the state after the last decision. With no possible actions either,
that state is terminal.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from backtrail.interop.decoding.damage import parsing
from backtrail.spec import ReadOptions
from backtrail.storage import LogFile, natural_order
from backtrail.tables.format import OBSERVATION_ONLY, Content, Format, format_named

_KEYS = (b'"mdp_id"', b'"sequence_number"', b'"state_features"')
_ROLES = {
    "episode": ("mdp_id",),
    "time": "sequence_number",
    "features": ("state_features",),
    "action": ("action",),
    "reward": "reward",
    "terminated": "terminated",
    "propensity": "action_probability",
}


def _detect(file: LogFile) -> bool:
    line = file.head().removeprefix(b"\xef\xbb\xbf").lstrip().partition(b"\n")[0]
    return line.startswith(b"{") and all(key in line for key in _KEYS)


def _read(file: LogFile, options: ReadOptions) -> Content:
    def tables() -> Iterator[pa.Table]:
        for batch in format_named("jsonl").read(file, options).batches:
            with parsing(file.name, "a ReAgent timeline"):
                table = _decisions(pa.table(batch), content)
            yield table

    content = Content(batches=tables(), roles=_ROLES)
    return content


def _decisions(table: pa.Table, content: Content) -> pa.Table:
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    closing = _is_empty(columns.get("action", pa.nulls(len(table))))
    for name in ("state_features", "action"):
        if name in columns and pa.types.is_struct(columns[name].type):
            # Features are a map from id to value, written in no particular order.
            keys = sorted((field.name for field in columns[name].type), key=natural_order)
            columns[name] = pa.StructArray.from_arrays([columns[name].field(k) for k in keys], keys)
    terminal = closing
    if (possible := columns.get("possible_actions")) is not None:
        terminal = closing & _is_empty(possible)
        listed = getattr(possible.type, "value_type", pa.null())
        if not pa.types.is_nested(listed) and not _is_empty(possible).all():
            content.roles = {**content.roles, "allowed": "possible_actions"}
    columns.setdefault("terminated", pa.array(terminal))
    columns[OBSERVATION_ONLY] = pa.array(closing)
    return pa.table({name: c for name, c in columns.items() if not pa.types.is_null(c.type)})


def _is_empty(column: pa.Array) -> NDArray[np.bool_]:
    """Which cells are null, or an empty text, list or map."""
    if pa.types.is_struct(column.type):
        parts = [np.ones(len(column), bool), *map(_is_empty, column.flatten())]
        return np.asarray(np.all(parts, axis=0))
    empty = column.is_null()
    if column.type in (pa.string(), pa.large_string()):
        empty = pc.equal(column, "").fill_null(True)
    elif pa.types.is_nested(column.type):
        empty = pc.equal(pc.list_value_length(column), 0).fill_null(True)
    return np.asarray(empty.to_numpy(zero_copy_only=False))


FORMAT = Format(name="reagent", detect=_detect, read=_read)
