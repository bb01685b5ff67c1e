"""Batches of any shape as flat tables of a few plain types: one column per leaf."""

import ast
import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.spec import LogError
from backtrail.spec.limits import MAX_NESTING
from backtrail.tables.arrays import (
    FROM_OBJECTS,
    Leaf,
    by_distinct,
    is_list,
    is_number,
    is_untyped,
    list_lengths,
    table_of,
    text_bytes,
    whole,
    with_lengths,
)
from backtrail.tables.jsonl import parse_objects
from backtrail.tables.numbers import is_marker, parse_numbers
from backtrail.tables.spark import SPARSE_TEXT, dense_text, with_dense_vectors

Leaves = list[Leaf]
Shapes = dict[str, tuple[int, ...]]

_DATABASE_ARRAY = re.compile(r"\{[-+{},.\deNUL]*\}")
_BETWEEN_NUMBERS = re.compile(r"(?<=[\d.\]])\s+(?=[-+\d.\[])")


def leaves_of(batch: pa.Table, shapes: Shapes, missing: Sequence[str] = ()) -> Leaves:
    """Nested names get dots. Cells that spell one of `missing` become empty."""
    leaves = []
    for field, column in zip(batch.schema, batch.columns, strict=True):
        array = _emptied(whole(column), missing)
        if is_untyped(field) and (array := _parsed(array)).type == pa.string():
            leaves.append((field, array))
        else:
            leaves += [
                (x, _emptied(leaf, missing)) for x, leaf in _leaves(field.name, array, shapes, 0)
            ]
    return with_dense_vectors(leaves)


def flat_table(leaves: Leaves, shapes: Shapes) -> pa.Table:
    """Nested lists become flat ones, with their shape put in `shapes`."""
    flat = [(field, _flat_lists(field.name, array, shapes)) for field, array in leaves]
    return table_of([(field.with_type(array.type), array) for field, array in flat])


def _emptied(array: pa.Array, missing: Sequence[str]) -> pa.Array:
    if not missing or not (array.type == pa.string() or is_number(array.type)):
        return array
    marks = pa.array(missing)
    if is_number(array.type):
        marks = parse_numbers(marks, ".").cast(
            array.type if array.type == pa.float32() else pa.float64()
        )
    return pc.if_else(pc.is_in(array.cast(marks.type, safe=False), marks), None, array)


def _leaves(name: str, array: pa.Array, shapes: Shapes, depth: int) -> Iterator[Leaf]:
    if depth > MAX_NESTING:
        raise LogError(f"Column {name[:60]!r} is nested more than {MAX_NESTING} levels deep.")
    if isinstance(array.type, pa.FixedShapeTensorType):
        shapes.setdefault(name, tuple(array.type.shape))
    array = _plain(array)
    if pa.types.is_struct(array.type):
        for field, part in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", part, shapes, depth + 1)
    elif pa.types.is_map(array.type):
        for key in sorted(array.keys.unique().to_pylist()):
            part = pc.map_lookup(array, pa.scalar(key, array.type.key_type), "first")
            yield from _leaves(f"{name}.{key}", part, shapes, depth + 1)
    elif is_list(array.type):
        # A list of objects becomes one list for each of their fields.
        for field, entries in _leaves(name, array.flatten(), shapes, depth + 1):
            is_same = entries.type == array.type.value_type
            lists = (
                array if is_same else with_lengths(entries, list_lengths(array), array.is_null())
            )
            yield (
                pa.field(
                    field.name, lists.type, metadata=None if field.name == name else FROM_OBJECTS
                ),
                lists,
            )
    else:
        yield pa.field(name, array.type), array


def _plain(array: pa.Array) -> pa.Array:
    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return by_distinct(
                array.storage, lambda ids: pa.array([x.hex() for x in ids.to_pylist()])
            )
        return _plain(array.storage)
    if types.is_dictionary(kind):
        return _plain(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(kind):
        return _plain(pc.run_end_decode(array))
    if types.is_large_string(kind) or types.is_string_view(kind):
        return array.cast(pa.string())
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        return with_lengths(array.flatten(), list_lengths(array), array.is_null())
    if types.is_decimal(kind):
        # By way of text, so that 0.1 is the nearest float and an id keeps every digit.
        text = array.cast(pa.string())
        try:
            return text.cast(pa.float64() if kind.scale else pa.int64())
        except pa.ArrowInvalid:
            return text
    if types.is_float16(kind):
        return array.cast(pa.float32())
    if types.is_date(kind):
        return array.cast(pa.timestamp("us"))
    if types.is_duration(kind) or types.is_time(kind):
        ticks = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        per_second = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[kind.unit]
        return pc.divide(ticks.cast(pa.float64(), safe=False), per_second)
    return array


def _flat_lists(name: str, lists: pa.Array, shapes: Shapes) -> pa.Array:
    if not (is_list(lists.type) and is_list(lists.type.value_type)):
        return lists
    entries = lists.flatten()
    lengths = list_lengths(lists)
    shape, regular = [int(lengths.max(initial=0))], True
    while is_list(entries.type):
        inner = list_lengths(entries)
        shape.append(int(inner.max(initial=0)))
        regular &= bool((inner == shape[-1]).all())
        totals = np.concatenate([[0], inner.cumsum()])
        lengths = np.diff(totals[lengths.cumsum()], prepend=0)
        entries = entries.flatten()
    if regular and len(shape) > 1 and all(shape):
        shapes.setdefault(name, tuple(shape))
    return with_lengths(entries, lengths, lists.is_null())


def _parsed(text: pa.Array) -> pa.Array:
    """Cells such as `[1, 2]`, `{1.5,2}` and `{"a": 1}` as lists and dicts, if all of them are."""
    head = text.drop_null().slice(0, 16).to_pylist()
    if (
        first := next(
            (cell for cell in head if cell[:1] in ("[", "{") or SPARSE_TEXT.match(cell)), None
        )
    ) is None:
        return text
    if _DATABASE_ARRAY.fullmatch(first) and "." not in "".join(head):
        return text  # Whole numbers in curly brackets may be a set.
    present = pc.if_else(is_marker(text), None, text)
    parsed = _from_json(present)
    if parsed is None and _from_json(pa.array([_as_json(first)])) is not None:
        parsed = _from_json(
            by_distinct(present, lambda cells: pa.array([*map(_as_json, cells.to_pylist())]))
        )
    return text if parsed is None else parsed


def _from_json(text: pa.Array) -> pa.Array | None:
    lines = pc.binary_join_element_wise('{"v":', text.fill_null("null"), "}\n", "")
    table = parse_objects(text_bytes(lines)[0].tobytes())
    return whole(table["v"]) if table is not None and table.shape == (len(text), 1) else None


def _as_json(cell: str) -> str:
    """A list or dict as Python prints it, or an array as NumPy does."""
    if SPARSE_TEXT.match(cell):
        return dense_text(cell)
    if _DATABASE_ARRAY.fullmatch(cell):
        return cell.translate(str.maketrans("{}", "[]")).lower()
    if cell.count("[") + cell.count("{") > 10**4 or "..." in cell:
        return cell
    spelling = cell if "," in cell else _BETWEEN_NUMBERS.sub(",", cell)
    spelling = re.sub(r"\bnan\b", "None", spelling).replace("' '", "','")
    try:
        return json.dumps(ast.literal_eval(spelling))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
