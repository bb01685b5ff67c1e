"""RLlib's column layout: Parquet or JSON Lines with one row per step, in which any cell may be packed."""

import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from backtrail.interop import rllib_actions
from backtrail.interop.decoding import parquet_files, rllib
from backtrail.interop.decoding.damage import parsing
from backtrail.interop.decoding.episodic import named_columns
from backtrail.interop.decoding.packed import is_packed
from backtrail.interop.decoding.tensors import extension_name, is_text, plain_column
from backtrail.interop.decoding.trees import Shapes
from backtrail.spec import LogError, ReadOptions
from backtrail.storage import LogFile
from backtrail.tables.arrays import whole
from backtrail.tables.format import Content, Format, format_named
from backtrail.tables.parquet import is_parquet

_WHAT = "RLlib's columns"
_PACKED_JSON = re.compile(rb'\{[^\n]*?": ?"BCJNG')
_RECORDER_FOLDER = re.compile(r"run-\d+-\d+")


def _choose(files: list[LogFile]) -> list[LogFile]:
    for file in files:
        # With a file per row, two equal files are two steps. Repeats are found episode by episode.
        if _RECORDER_FOLDER.fullmatch(file.full_path.parent.name):
            file.place = str(file.full_path)
    return files


def _detect(file: LogFile) -> bool:
    if not is_parquet(file):
        return bool(_PACKED_JSON.match(file.head()))
    with parquet_files.opened(file) as parquet:
        schema = parquet.schema_arrow
        if {"obs", "new_obs", "actions"} <= set(schema.names):
            return True
        if any(extension_name(field).startswith("ray.data.") for field in schema):
            return True
        return _has_packed_cells(parquet)


def _has_packed_cells(parquet: Any) -> bool:
    """For logs whose columns have other names. Statistics spare reading most text columns."""
    if not parquet.metadata.num_rows:
        return False
    group = parquet.metadata.row_group(0)
    chunks = map(group.column, range(group.num_columns))
    plain = {
        chunk.path_in_schema
        for chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.is_stats_set
        and chunk.statistics.has_min_max
        and not is_packed(chunk.statistics.min_raw)
    }
    names = [f.name for f in parquet.schema_arrow if is_text(f.type) and f.name not in plain]
    first = next(parquet.iter_batches(1, columns=names)).columns if names else []
    return any(is_packed(column[0].as_py()) for column in first)


def _read(file: LogFile, options: ReadOptions) -> Content:
    def tables() -> Iterator[pa.Table]:
        before = 0
        for stored in _stored_rows(file, options):
            table = pa.table(
                {
                    field.name: _decoded(whole(column), field, file, before, content.shapes)
                    for column, field in zip(stored.columns, stored.schema, strict=True)
                    if not pa.types.is_null(field.type)
                }
            )
            content.roles = {**content.roles, **rllib.roles_for(table.column_names, options)}
            if scale := _own_scale(stored, options):
                with parsing(file.name, _WHAT):
                    table = rllib_actions.restored(table, scale)
            rllib.learn_from(table, content, options, may_be_normalised=not scale)
            before += len(table)
            yield table

    content = Content(batches=tables(), repeats_episodes=True)
    return content


def _own_scale(stored: pa.RecordBatch | pa.Table, options: ReadOptions) -> bytes | None:
    """What backtrail noted of the actions if it wrote the file, unless the user states the scale."""
    metadata = {} if options.normalized_actions else stored.schema.metadata or {}
    return metadata.get(rllib_actions.METADATA_KEY)


def _stored_rows(file: LogFile, options: ReadOptions) -> Iterator[pa.RecordBatch | pa.Table]:
    unwanted = rllib.BOOKKEEPING - named_columns(options)
    if is_parquet(file):
        with parquet_files.opened(file) as parquet:
            names = [name for name in parquet.schema_arrow.names if name not in unwanted]
            yield from parquet_files.row_batches(parquet, file, names)
    else:
        for batch in format_named("jsonl").read(file, options).batches:
            yield batch.select([name for name in batch.schema.names if name not in unwanted])


def _decoded(
    column: pa.Array, field: pa.Field, file: LogFile, before: int, shapes: Shapes
) -> pa.Array:
    def decode(rows: pa.Array, where: str) -> pa.Array:
        with parsing(f"{file.name}: column {field.name!r}{where}", _WHAT):
            return plain_column(rows, field, field.name, shapes)

    try:
        return decode(column, "")
    except LogError:
        # Going through the rows one by one finds the one to name.
        for row in range(len(column)):
            decode(column.slice(row, 1), f", row {before + row + 1}")
        raise


FORMAT = Format(name="rllib-columns", detect=_detect, read=_read, choose=_choose)
