"""Parquet tables, Spark's among them."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from backtrail.spec import LogError, ReadOptions, suggest
from backtrail.spec.limits import MAX_CELL_BYTES
from backtrail.storage import LogFile
from backtrail.tables.details import content_of
from backtrail.tables.format import Content, Format
from backtrail.tables.options import TableOptions

if TYPE_CHECKING:
    import pyarrow.parquet as pq

_VALUES_PER_BATCH = 2**22


def is_parquet(file: LogFile) -> bool:
    return file.head(4) == b"PAR1"


def open_parquet(file: LogFile, read_dictionary: Sequence[str] = ()) -> "pq.ParquetFile":
    import pyarrow.parquet as pq

    try:
        # Nanoseconds cannot hold Spark's INT96 times of the year 1 or 9999. Buffered reads keep a
        # huge row group out of memory.
        return pq.ParquetFile(
            file.local(),
            coerce_int96_timestamp_unit="us",
            buffer_size=2**18,
            pre_buffer=False,
            read_dictionary=list(read_dictionary),
            page_checksum_verification=True,
        )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise LogError(f"{file.name} is cut off or damaged: {error}") from None


def _read(file: LogFile, options: ReadOptions) -> Content:
    settings = TableOptions.of(options)
    parquet = open_parquet(file)
    schema = parquet.schema_arrow
    for name in settings.columns:
        if name not in schema.names:
            hint = suggest(name, schema.names, "columns")
            raise LogError(f"{file.name} has no column {name!r}. {hint}")
    return content_of(_batches(file.name, parquet, settings), schema)


def _batches(
    name: str, parquet: "pq.ParquetFile", settings: TableOptions
) -> Iterator[pa.RecordBatch]:
    with parquet:
        if not parquet.metadata.num_rows:
            yield pa.RecordBatch.from_pylist([], parquet.schema_arrow)
            return
        group = parquet.metadata.row_group(0)
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        per_row = max(values, group.total_byte_size // 8, 1) / max(group.num_rows, 1)
        if per_row > MAX_CELL_BYTES:
            raise LogError(f"{name}: a row holds more than the limit of {MAX_CELL_BYTES:,} values.")
        # Arrow rounds a batch's buffers up to a power of two, so any other size wastes memory.
        size = settings.batch_size or 2 ** max(0, int(math.log2(_VALUES_PER_BATCH / per_row)))
        rows = 0
        for batch in parquet.iter_batches(size, columns=list(settings.columns) or None):
            rows += batch.num_rows
            yield batch
        if rows != parquet.metadata.num_rows:
            raise LogError(
                f"{name} is damaged: {rows:,} of its {parquet.metadata.num_rows:,} rows are there."
            )


FORMAT = Format(name="parquet", detect=is_parquet, read=_read)
