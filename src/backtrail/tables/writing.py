"""A table to a CSV, Parquet, JSON Lines, Arrow or xlsx file, chosen by the file's suffix."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.spec import OptionError, suggest
from backtrail.storage import AnyPath, Location, StorageOptions, compression
from backtrail.tables import escaping
from backtrail.tables.arrays import is_untyped
from backtrail.tables.frames import frame_batches
from backtrail.tables.text_cells import join, json_objects, json_text, simplified

TABLE_FORMATS = ("csv", "tsv", "parquet", "jsonl", "arrow", "xlsx")

_BY_SUFFIX = {f".{name}": name for name in TABLE_FORMATS} | {
    ".pq": "parquet",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".feather": "arrow",
}
_BATCH_ROWS = 2**16


def table_format(path: AnyPath) -> str:
    """The format that a file's name asks for. Call it before long work, to refuse a bad name."""
    name = PurePosixPath(str(Location(path)).lower())
    suffix = name.with_suffix("").suffix if name.suffix in compression.SUFFIXES else name.suffix
    if suffix not in _BY_SUFFIX:
        hint = suggest(suffix, _BY_SUFFIX, "suffixes")
        raise OptionError(f"{Location(path)}: the name does not say which format to write. {hint}")
    return _BY_SUFFIX[suffix]


def write_table(
    table: Any,
    path: AnyPath,
    escape: bool = True,
    *,
    format: str | None = None,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> int:
    """Write a table to a file, which appears whole or not at all.

    In CSV and xlsx, structs become dotted columns and lists become JSON text.

    Args:
        table: An Arrow table, a pandas or Polars frame, a dict of columns, or several of these
            that have the same columns.
        path: A path or URL. An ending such as `.gz` compresses the file.
        escape: In CSV and xlsx, keep text from running as a formula in a spreadsheet.
        format: `csv`, `tsv`, `parquet`, `arrow`, `jsonl` or `xlsx`. Default: by the path's ending.
        storage_options: Keys and other settings for a URL's file system.
        filesystem: A PyArrow or fsspec file system on which `path` lies.

    Returns:
        The number of cells that were escaped.

    Example:
        ```python
        import backtrail as bt

        bt.write_table({"offer": ["tips", "discount"], "cost": [0, 0.5]}, "offers.csv")
        ```
    """
    format = format or table_format(path)
    out = Location(path, storage_options, filesystem)
    if out.local is not None and out.local.is_dir():
        raise OptionError(f"{out} is a folder. Name a file to write.")
    is_stream = isinstance(table, Iterator | list | tuple | pa.RecordBatchReader)
    tables: Iterable[pa.Table] = map(pa.table, frame_batches(table))
    tables = tables if is_stream else [_whole_seconds(pa.concat_tables(tables), format)]
    first = list(islice(tables := iter(tables), 1))
    tables = chain(first, tables)
    with out.errors("write"), out.uploading() as draft, _compressing(draft, out.name) as sink:
        if format in ("parquet", "arrow"):
            _write_typed(iter(tables), sink, format)
        elif format == "jsonl":
            _write_lines(_batches(tables), sink)
        else:
            counts: list[int] = []
            cells = _spreadsheet_cells(_batches(tables), escape, counts)
            if format == "xlsx":
                from backtrail.tables.workbook import write_workbook

                write_workbook(cells, sink, str(out))
            else:
                # Numbers that a CSV file gave as text must not gain quotes on their way back.
                bare = any(is_untyped(column) for one in first for column in one.schema)
                _write_delimited(cells, sink, "\t" if format == "tsv" else ",", bare)
            return sum(counts)
    return 0


def escape_note(count: int, path: AnyPath) -> str:
    """What to tell the user when `write_table` has escaped cells."""
    return (
        f"{Location(path)}: escaped {count:,} cell{'s' * (count != 1)} that a spreadsheet would run as "
        "a formula, with a leading apostrophe. backtrail removes it on reading; --no-escape turns "
        "this off."
    )


@contextmanager
def _compressing(draft: Path, name: str) -> Iterator[Any]:
    suffix = PurePosixPath(name).suffix.lower()
    with draft.open("wb") as raw:
        if suffix in (".gz", ".gzip"):
            with gzip.GzipFile("", "wb", compresslevel=3, fileobj=raw, mtime=0) as sink:
                yield sink
        elif suffix in (".zst", ".zstd"):
            with pa.CompressedOutputStream(raw, "zstd") as sink:
                yield sink
        elif suffix in (".bz2", ".xz"):
            with (bz2.BZ2File if suffix == ".bz2" else lzma.LZMAFile)(raw, "wb") as packed:
                yield packed
        elif suffix == ".zip":
            with (
                zipfile.ZipFile(raw, "w", zipfile.ZIP_DEFLATED) as archive,
                archive.open(PurePosixPath(name).stem, "w", force_zip64=True) as member,
            ):
                yield member
        else:
            yield raw


def _batches(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    for table in tables:
        # An empty table still has a header to write.
        yield from table.to_batches(_BATCH_ROWS) or [pa.RecordBatch.from_pylist([], table.schema)]


def _whole_seconds(table: pa.Table, format: str) -> pa.Table:
    """Times without their fraction of a second, where it is always zero and would be printed."""
    for position, field in enumerate(table.schema):
        if format in ("csv", "tsv", "jsonl") and pa.types.is_timestamp(field.type):
            rounded = table[position].cast(pa.timestamp("s", field.type.tz), safe=False)
            if rounded.cast(field.type).equals(table[position]):
                table = table.set_column(position, field.name, rounded)
    return table


def _write_typed(tables: Iterator[pa.Table], sink: Any, format: str) -> None:
    import pyarrow.parquet as pq

    first = next(tables)
    open_writer = pq.ParquetWriter if format == "parquet" else pa.ipc.new_file
    with open_writer(sink, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.unify_dictionaries().cast(first.schema))


def _write_lines(batches: Iterable[pa.RecordBatch], sink: Any) -> None:
    for batch in batches:
        if batch.num_rows:
            lines = join(json_objects(batch.schema.names, batch.columns, batch.num_rows), "\n")
            offsets = np.frombuffer(lines.buffers()[1], np.int64)
            sink.write(lines.buffers()[2][offsets[0] : offsets[len(lines)]])


def _write_delimited(
    batches: Iterable[pa.RecordBatch], sink: Any, delimiter: str, bare: bool
) -> None:
    """With `bare`, text is quoted only in a batch that needs it."""
    from pyarrow import csv

    def spelled(batch: pa.RecordBatch, header: bool, quoting: str) -> pa.Buffer:
        text = pa.BufferOutputStream()
        options = csv.WriteOptions(
            include_header=header,
            delimiter=delimiter,
            quoting_style=quoting,
            quoting_header=quoting,
        )
        csv.write_csv(batch, text, options)
        return text.getvalue()

    for position, batch in enumerate(batches):
        try:
            sink.write(spelled(batch, not position, "none" if bare else "needed"))
        except pa.ArrowInvalid:
            sink.write(spelled(batch, not position, "needed"))


def _spreadsheet_cells(
    batches: Iterable[pa.RecordBatch], escape: bool, counts: list[int]
) -> Iterator[pa.RecordBatch]:
    """The batches with one number, time or text per cell. `counts` gains the cells escaped."""

    def safe(text: pa.Array) -> pa.Array:
        text, count = escaping.escape(text) if escape else (text, 0)
        counts.append(count)
        return text

    header = None
    for batch in batches:
        names, columns = [], []
        for name, column in _leaves(batch.schema.names, batch.columns):
            if pa.types.is_nested(column.type):
                column = pc.if_else(column.is_valid(), json_text(column), None)
            elif pa.types.is_floating(column.type):
                column = pc.if_else(pc.is_nan(column), None, column)
            elif pa.types.is_large_string(column.type):
                column = safe(column)
            names.append(name)
            columns.append(column)
        header = header or safe(pa.array(names, pa.string())).to_pylist()
        yield pa.RecordBatch.from_arrays(columns, header)


def _leaves(names: list[str], columns: list[pa.Array]) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(names, map(simplified, columns), strict=True):
        if pa.types.is_struct(column.type):
            yield from _leaves([f"{name}.{field.name}" for field in column.type], column.flatten())
        else:
            yield name, column
