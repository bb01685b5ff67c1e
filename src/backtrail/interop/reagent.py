"""ReAgent's tables, in JSON Lines or Parquet, keyed by `mdp_id` and `sequence_number`.

Its logs end an episode in one of three ways. A row without an action holds the state after the last
decision, which is terminal if it has no possible actions either. An exported replay buffer keeps the
terminal step's action, and empties its `possible_actions`. A finished timeline has no `next_action`.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from backtrail.interop.decoding import parquet_files
from backtrail.interop.decoding.damage import parsing
from backtrail.spec import ReadOptions
from backtrail.storage import LogFile, natural_order
from backtrail.tables.format import OBSERVATION_ONLY, Content, Format, format_named
from backtrail.tables.parquet import is_parquet

_KEYS = {"mdp_id", "sequence_number", "state_features"}
_MAPS = ("state_features", "next_state_features", "action", "next_action")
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
    if is_parquet(file):
        return parquet_files.column_names(file) >= _KEYS
    line = file.head().removeprefix(b"\xef\xbb\xbf").lstrip().partition(b"\n")[0]
    return line.startswith(b"{") and all(f'"{key}"'.encode() in line for key in _KEYS)


def _read(file: LogFile, options: ReadOptions) -> Content:
    def tables() -> Iterator[pa.Table]:
        lists_actions = False
        stored = format_named("parquet" if is_parquet(file) else "jsonl").read(file, options)
        for batch in map(pa.table, stored.batches):
            with parsing(file.name, "a ReAgent timeline"):
                columns = {name: batch[name].combine_chunks() for name in batch.column_names}
                columns |= {name: _by_id(columns[name]) for name in _MAPS if name in columns}
                # A log that never lists possible actions says nothing by an empty list.
                possible = columns.get("possible_actions", pa.nulls(len(batch)))
                lists_actions |= not _is_empty(possible).all()
                table = _decisions(columns, possible, lists_actions, content)
            yield table

    content = Content(batches=tables(), roles=_ROLES)
    return content


def _decisions(
    columns: dict[str, pa.Array], possible: pa.Array, lists_actions: bool, content: Content
) -> pa.Table:
    closing = _is_empty(columns.get("action", pa.nulls(len(possible))))
    none_possible = _is_empty(possible)
    terminal = closing & none_possible
    if lists_actions:
        terminal |= none_possible & np.asarray(possible.is_valid())
    if lists_actions and not pa.types.is_nested(getattr(possible.type, "value_type", pa.null())):
        content.roles = {**content.roles, "allowed": "possible_actions"}
        # What was possible at a terminal step is lost, so nothing is ruled out there.
        columns["possible_actions"] = pc.if_else(none_possible & ~closing, None, possible)
    if "next_action" in columns and "next_state_features" in columns:
        terminal |= _is_empty(columns["next_action"])
        content.roles = {**content.roles, "next_features": ("next_state_features",)}
    columns.setdefault("terminated", pa.array(terminal))
    columns[OBSERVATION_ONLY] = pa.array(closing)
    return pa.table({name: c for name, c in columns.items() if not pa.types.is_null(c.type)})


def _by_id(column: pa.Array) -> pa.Array:
    """A map from id to value, which is written in no particular order, as a struct in order."""
    if pa.types.is_map(column.type):
        ids = pc.unique(column.keys)
        parts = {str(key.as_py()): pc.map_lookup(column, key, "first") for key in ids}
    elif pa.types.is_struct(column.type):
        parts = dict(zip(column.type.names, column.flatten(), strict=True))
    else:
        return column
    names = sorted(parts, key=natural_order)
    if not names:
        return pa.nulls(len(column))
    return pa.StructArray.from_arrays([parts[name] for name in names], names)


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
