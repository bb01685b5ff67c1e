"""Nested observations and actions as trees of arrays, and those as Arrow columns."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.interop.decoding.damage import Unreadable
from backtrail.spec.limits import MAX_NESTING

Tree = Any
"""An array whose first axis is the row, or a dict or tuple of trees. A leaf may be an Arrow array."""
Shapes = dict[str, tuple[int, ...]]


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply a function to the matching leaves of one or more trees."""
    if not isinstance(tree, dict | tuple):
        return function(tree, *others)
    if any(type(other) is not type(tree) or len(other) != len(tree) for other in others):
        raise Unreadable("its rows do not all have the same parts.")
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}


def concatenate(trees: Sequence[Tree]) -> Tree:
    def join(*leaves: Any) -> Any:
        shapes = {leaf.shape[1:] for leaf in leaves}
        if len(shapes) > 1:
            raise Unreadable(f"its rows differ in shape: {' and '.join(map(str, sorted(shapes)))}.")
        return np.concatenate(leaves)

    return trees[0] if len(trees) == 1 else map_leaves(join, *trees)


def stack(items: Sequence[Any], depth: int = 0) -> Tree:
    """One tree from one value per row. A key that a row lacks is missing there."""
    if depth > MAX_NESTING:
        raise Unreadable(f"a cell is nested deeper than the limit of {MAX_NESTING} levels.")
    first = next((item for item in items if item is not None), None)
    if isinstance(first, dict):
        rows = [item or {} for item in items]
        keys = dict.fromkeys(key for row in rows for key in row)
        return {key: stack([row.get(key) for row in rows], depth + 1) for key in keys}
    if isinstance(first, tuple) or (isinstance(first, list) and _has_unlike_parts(first)):
        return tuple(stack(part, depth + 1) for part in zip(*items, strict=True))
    if isinstance(first, str):
        return np.array(items, object)
    try:
        array = np.array(items)
    except ValueError:
        raise Unreadable("its rows differ in shape.") from None
    if array.dtype.kind == "U" and not isinstance(first, np.ndarray | list):
        raise Unreadable("it mixes numbers and text.")
    return array


def as_tree(column: Any, depth: int = 0) -> Tree:
    """A tree from a whole column, in which a list has one value per row."""
    if isinstance(column, list):
        return stack(column, depth)
    if depth > MAX_NESTING or not isinstance(column, dict | tuple | np.ndarray):
        raise Unreadable("it is not a list with one value per row.")
    if isinstance(column, dict):
        return {key: as_tree(part, depth + 1) for key, part in column.items()}
    return (
        tuple(as_tree(part, depth + 1) for part in column) if isinstance(column, tuple) else column
    )


def leaves(tree: Tree) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def count_rows(tree: Tree) -> int:
    counts = {len(leaf) for leaf in leaves(tree)}
    if len(counts) != 1:
        raise Unreadable("its parts differ in their number of rows.")
    return counts.pop()


def to_column(tree: Tree, name: str, shapes: Shapes) -> pa.Array:
    """Dicts and tuples as structs, and arrays as flat lists whose shapes are noted in `shapes`."""
    if isinstance(tree, pa.Array):
        return tree
    if isinstance(tree, dict | tuple):
        parts = tree if isinstance(tree, dict) else dict(enumerate(tree))
        columns = [to_column(part, f"{name}.{key}", shapes) for key, part in parts.items()]
        return pa.StructArray.from_arrays(columns, [str(key) for key in parts])
    if tree.dtype.kind not in "biufUO":
        raise Unreadable(f"{name!r} holds values of type {tree.dtype}, which are not supported.")
    # Arrow takes neither foreign byte orders nor, in most of its functions, half precision.
    dtype = np.float32 if tree.dtype.str.endswith("f2") else tree.dtype.newbyteorder("=")
    values = pa.array(np.ascontiguousarray(tree, dtype).reshape(-1))
    if tree.ndim == 1:
        return values
    shape = tree.shape[1:]
    if shapes.get(name, shape) != shape or not math.prod(shape):
        raise Unreadable(
            f"{name!r} has the shape {shape}, where {shapes.get(name, 'more')} is due."
        )
    shapes[name] = shape
    return pa.FixedSizeListArray.from_arrays(values, math.prod(shape))


def from_column(column: pa.Array) -> Tree:
    """The inverse of `to_column`, but for shapes and tuples, which Arrow does not record."""
    if pa.types.is_struct(column.type):
        return dict(zip(column.type.names, map(from_column, column.flatten()), strict=True))
    if pa.types.is_nested(column.type):
        lengths = set(np.asarray(column.value_lengths()))
        if len(lengths) != 1 or column.null_count:
            raise Unreadable("its rows differ in shape.")
        values = from_column(column.flatten())
        return values.reshape(len(column), lengths.pop(), *values.shape[1:])
    return column.to_numpy(zero_copy_only=False)


def to_table(columns: Mapping[str, Tree], shapes: Shapes) -> pa.Table:
    arrays = {name: to_column(tree, name, shapes) for name, tree in columns.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"{name} {len(array):,}" for name, array in arrays.items())
        raise Unreadable(f"its columns differ in their number of rows: {counts}.")
    return pa.table(arrays)


def _has_unlike_parts(cell: list[Any]) -> bool:
    """JSON and msgpack write a tuple as a list, which shows where it cannot be one array."""
    if not cell or any(isinstance(part, dict | np.ndarray) for part in cell):
        return bool(cell)
    lengths = {len(part) if isinstance(part, list) else None for part in cell}
    mixes_text = len({isinstance(part, str) for part in cell}) > 1
    return len(lengths) > 1 or mixes_text
