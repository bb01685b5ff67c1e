"""Rows that are already in Python: frames, Arrow tables and streams, dicts of arrays."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.spec import LogError
from backtrail.tables.arrays import from_ndarray, from_records, from_values, table_of, whole


def frame_batches(source: Any) -> Iterator[pa.Table | pa.RecordBatch]:
    """No frame library is imported: each is known by what it can do."""
    library = type(source).__module__.partition(".")[0]
    if isinstance(source, pa.Table | pa.RecordBatch):
        yield source
    elif library == "pandas" and hasattr(source, "columns"):
        yield _from_pandas(source)
    elif isinstance(source, Mapping):
        yield _from_columns(source)
    elif isinstance(source, np.ndarray) and source.dtype.names:
        yield _from_columns({name: source[name] for name in source.dtype.names})
    elif hasattr(source, "__arrow_c_stream__"):
        yield from pa.RecordBatchReader.from_stream(source)
    elif library == "polars" and hasattr(source, "collect"):
        yield from frame_batches(source.collect())
    elif library == "ray":
        yield from source.iter_batches(batch_format="pyarrow", batch_size=None)
    elif hasattr(source, "toArrow"):
        yield source.toArrow()
    elif hasattr(source, "to_batches"):
        yield from source.to_batches()
    elif isinstance(source, list | tuple) and all(isinstance(x, Mapping) for x in source):
        yield from_records(source)
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | np.ndarray):
        for part in source:
            yield from frame_batches(part)
    else:
        raise LogError(
            f"Cannot read rows from a {type(source).__name__}. Give paths, a pandas or Polars "
            "frame, an Arrow table or stream, or a dict of arrays."
        )


def _from_pandas(frame: Any) -> pa.Table:
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    if not frame.columns.is_unique:
        raise LogError(
            f"The frame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}."
        )
    return _from_columns(dict(frame.items()))


def _from_columns(columns: Mapping[Any, Any]) -> pa.Table:
    found = [column for name, values in columns.items() for column in _columns(str(name), values)]
    for field, array in found:
        if len(array) != len(found[0][1]):
            raise LogError(
                f"Column {field.name!r} has {len(array):,} rows, but "
                f"{found[0][0].name!r} has {len(found[0][1]):,}."
            )
    return table_of(found)


def _columns(name: str, values: Any) -> Iterator[tuple[pa.Field, Any]]:
    if (
        isinstance(values, tuple)
        and values
        and all(hasattr(x, "__array__") and np.ndim(x) for x in values)
    ):
        values = dict(enumerate(values))  # A tuple observation: one array for each part.
    if isinstance(values, Mapping):
        for key, part in values.items():
            yield from _columns(f"{name}.{key}", part)
        return
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise LogError(
            f"Column {name!r} must hold one value per row. For one row, write [{values!r}]."
        )
    if isinstance(values, list | tuple | range) or str(getattr(values, "dtype", "")) == "object":
        yield from from_values(name, list(values))
        return
    if isinstance(values, pa.Array | pa.ChunkedArray):
        array = values
    elif type(values).__module__.startswith("pandas"):
        array = pa.array(values.sparse.to_dense() if hasattr(values, "sparse") else values)
    elif hasattr(values, "__arrow_c_stream__"):
        array = pa.chunked_array(values)
    else:
        array = from_ndarray(np.asarray(values))
    yield pa.field(name, array.type), whole(array)
