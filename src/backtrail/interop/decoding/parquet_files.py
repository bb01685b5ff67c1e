"""Parquet files whose cells are large or need decoding, in batches of a bounded size."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa

from backtrail.interop.decoding.damage import parsing
from backtrail.spec.limits import check_expansion
from backtrail.storage import LogFile
from backtrail.tables.parquet import is_parquet, open_parquet

_BATCH_BYTES = 2**23
_BATCH_ROWS = 2**16
_names: WeakKeyDictionary[LogFile, set[str]] = WeakKeyDictionary()


@contextmanager
def opened(file: LogFile) -> Iterator[Any]:
    with parsing(file.name, "Parquet"), open_parquet(file) as parquet:
        yield parquet


def column_names(file: LogFile) -> set[str]:
    """Empty if it is no Parquet file. Several formats ask, so it is read once."""
    if file not in _names and is_parquet(file):
        with opened(file) as parquet:
            _names[file] = set(parquet.schema_arrow.names)
    return _names.get(file, set())


def row_batches(parquet: Any, file: LogFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    metadata = parquet.metadata
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    check_expansion(file.name, size, file.local().stat().st_size)
    rows = min(max(1, _BATCH_BYTES * metadata.num_rows // max(size, 1)), _BATCH_ROWS)
    left = metadata.num_rows
    for batch in parquet.iter_batches(rows, columns=names, use_threads=size > _BATCH_BYTES):
        batch.validate(full=True)
        left -= batch.num_rows
        yield batch
    if left:
        raise ValueError(f"{left:,} of its rows are missing")
