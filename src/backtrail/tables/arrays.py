"""Between Arrow columns, NumPy arrays and Python values, without a Python object per row."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.episodes.hashing import Hashes, hash_bytes
from backtrail.spec import Feature, LogError, spell
from backtrail.spec.limits import MAX_NESTING

Leaf = tuple[pa.Field, pa.Array]

UNTYPED = {b"backtrail.untyped": b"true"}
"""Field metadata of text whose writer had no types to choose from, so that it may hold numbers."""
SEMICOLONS = UNTYPED | {b"backtrail.delimiter": b";"}
"""Of text from a file with semicolons, which go with decimal commas."""
FROM_OBJECTS = {b"backtrail.objects": b"true"}
"""Of lists that hold one field of a list of objects."""


def untyped_field(name: str) -> pa.Field:
    return pa.field(name, pa.string(), metadata=UNTYPED)


def is_untyped(field: pa.Field) -> bool:
    return bool(field.metadata) and UNTYPED.items() <= field.metadata.items()


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column in one piece."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_numpy(column: pa.Array | pa.ChunkedArray, missing: Any = None) -> Column:
    """Lists of one size become rows. Missing floats become NaN, and other values `missing`."""
    if isinstance(column.type, pa.FixedSizeListType):
        column, width = whole(column), column.type.list_size
        values = column.values.slice(column.offset * width, len(column) * width)
        return to_numpy(values, missing).reshape(len(column), width)
    if missing is not None and column.null_count:
        column = column.fill_null(missing)
    return np.asarray(column.to_numpy(zero_copy_only=False))


def gather(values: Column, rows: Column) -> Column:
    """`values[rows]`, with no row negative. Arrow fetches scattered numbers twice as fast as NumPy."""
    if values.ndim > 1 or values.dtype.kind not in "iuf":
        return values.take(rows, axis=0)
    return np.array(pa.array(values).take(rows))


def to_lists(values: Column) -> pa.Array:
    """Each row of an array as one flat list."""
    width = math.prod(values.shape[1:])
    entries = pa.array(np.ascontiguousarray(values).reshape(-1))
    return pa.Array.from_buffers(
        pa.list_(entries.type, width), len(values), [None], children=[entries]
    )


def plain_lists(values: Column) -> pa.Array:
    """As `to_lists`, but of no fixed size, since Parquet cannot hold such a list that is missing."""
    lists = to_lists(values)
    return lists.cast(pa.list_(lists.type.value_type))


def list_lengths(lists: pa.Array) -> Column:
    """0 for a missing list."""
    return to_numpy(pc.list_value_length(lists), 0).astype(np.int64)


def with_lengths(entries: pa.Array, lengths: Column, missing: pa.Array | None = None) -> pa.Array:
    """Entries cut into lists of these lengths."""
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64))
    return pa.LargeListArray.from_arrays(offsets, entries, mask=missing)


def text_bytes(text: pa.Array) -> tuple[Column, Column]:
    """The bytes of a string column, and where each string starts and the last one ends."""
    if not len(text):
        return np.zeros(0, np.uint8), np.zeros(1, np.int32)
    _, offsets, data = text.buffers()
    edges = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def text_array(column: pa.Array | pa.ChunkedArray) -> Column:
    """Text with few distinct values as a NumPy array of strings."""
    encoded = whole(column).dictionary_encode()
    return np.asarray(np.array(encoded.dictionary.to_pylist(), str)[to_numpy(encoded.indices)])


def label_array(labels: Sequence[Any]) -> pa.Array:
    """As text, if they are not all of one type."""
    try:
        return pa.array(labels)
    except (pa.ArrowException, OverflowError):
        return pa.array(map(spell, labels), pa.string())


def hash_values(column: pa.Array | pa.ChunkedArray) -> Hashes:
    """The same hashes as `hashing.hash_text` gives, straight from Arrow's buffers."""
    return hash_bytes(*text_bytes(whole(column.cast(pa.string())).fill_null("")))


def by_distinct(column: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply a slow change once per distinct value."""
    encoded = column.dictionary_encode()
    return change(encoded.dictionary).take(encoded.indices)


def spelled(column: pa.Array) -> pa.Array:
    """Values as text, as `spec.spell` writes them."""
    if pa.types.is_floating(column.type):
        return by_distinct(
            column,
            lambda numbers: pa.array(
                [spell(x) if x == x else None for x in numbers.to_pylist()], pa.string()
            ),
        )
    return printable(column).cast(pa.string())


def printable(column: pa.Array) -> pa.Array:
    """Arrow prints times by the system's time-zone database. Without one, they are put in UTC."""
    if pa.types.is_timestamp(column.type):
        try:
            pa.array([0], column.type).cast(pa.string())
        except pa.ArrowInvalid:
            return column.cast(pa.timestamp(column.type.unit, "+00:00"))
    return column


def from_values(name: str, values: Sequence[Any], depth: int = 0) -> Iterator[tuple[pa.Field, Any]]:
    """Python values as columns: one, or several where the cells are dicts or tuples."""
    if depth > MAX_NESTING:
        raise LogError(f"Column {name[:60]!r} is nested more than {MAX_NESTING} levels deep.")
    first = next((value for value in values if not _is_missing(value)), None)
    if isinstance(first, tuple):
        values = [{str(i): x for i, x in enumerate(v)} if type(v) is tuple else v for v in values]
        first = {}
    if isinstance(first, Mapping):
        if any(not isinstance(v, Mapping) and not _is_missing(v) for v in values):
            raise LogError(f"Column {name!r} mixes dicts with other values.")
        cells = [value if isinstance(value, Mapping) else {} for value in values]
        for key in dict.fromkeys(key for cell in cells for key in cell):
            yield from from_values(f"{name}.{key}", [cell.get(key) for cell in cells], depth + 1)
        return
    array = _typed_array(values, first)
    if array is None:
        yield untyped_field(name), pa.array([_as_text(value) for value in values], pa.string())
    else:
        yield pa.field(name, array.type), array


def table_of(columns: Sequence[tuple[pa.Field, Any]]) -> pa.Table:
    schema = pa.schema([field for field, _ in columns])
    return pa.Table.from_arrays([array for _, array in columns], schema=schema)


def from_records(records: Sequence[Mapping[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for record in records for name in record)
    cells = {str(name): [record.get(name) for record in records] for name in names}
    return table_of([column for name in cells for column in from_values(name, cells[name])])


def from_ndarray(values: Column) -> pa.Array:
    """Axes after the first become nested lists."""
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] not in ("ms", "us", "ns"):
        values = values.astype("datetime64[us]")
    array = pa.array(np.ascontiguousarray(values).reshape(-1), from_pandas=values.dtype.kind != "f")
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _typed_array(values: Sequence[Any], first: Any) -> pa.Array | None:
    try:
        if isinstance(first, np.ndarray) and first.ndim > 1:
            if all(np.shape(value) == first.shape for value in values):
                return from_ndarray(np.stack(values))
            values = [None if _is_missing(v) else np.asarray(v).tolist() for v in values]
        return whole(pa.array(values, from_pandas=True))
    except (pa.ArrowException, OverflowError, TypeError):
        return None


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _as_text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return None if _is_missing(value) else spell(value)


def feature_values(column: pa.Array | pa.ChunkedArray, feature: Feature) -> Column:
    if feature.kind == "category":
        return to_numpy(pc.index_in(column, pa.array(feature.categories, pa.string())), -1)
    return to_numpy(column).reshape(len(column), *feature.shape)


def feature_array(feature: Feature, values: Column) -> pa.Array:
    """A feature's values as any tool would hold them: categories as text, and missing ones empty."""
    if feature.kind == "category":
        return pa.array(feature.categories, pa.string()).take(pa.array(values, mask=values < 0))
    if feature.kind == "boolean":
        return pa.array(values != 0, mask=np.isnan(values))
    if feature.shape:
        return plain_lists(values)
    return pa.array(values, from_pandas=np.isnan(values.sum()))


def side_by_side(rows: int) -> ThreadPoolExecutor:
    """Threads for work on whole columns, during which NumPy and Arrow let go of the interpreter."""
    return ThreadPoolExecutor(pa.cpu_count() if rows > 2**16 else 1)
