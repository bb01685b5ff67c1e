"""Arrow columns as Ray Data stores them, turned into plain lists and structs."""

import json
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from backtrail.interop.decoding.damage import Unreadable
from backtrail.interop.decoding.packed import inflate, is_packed, unpickle_all
from backtrail.interop.decoding.pickles import unpickle
from backtrail.interop.decoding.trees import Shapes, to_column

_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAGGED_TENSOR = "ray.data.arrow_variable_shaped_tensor"
_PICKLED = "ray.data.arrow_pickled_object"


def extension_name(field: pa.Field) -> str:
    """PyArrow leaves it in the field's metadata, unless Ray has registered the type."""
    if isinstance(field.type, pa.BaseExtensionType):
        return str(field.type.extension_name)
    return str((field.metadata or {}).get(b"ARROW:extension:name", b"").decode())


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def plain_column(column: pa.Array, field: pa.Field, name: str, shapes: Shapes) -> pa.Array:
    """The column with packed cells unpacked. `shapes` gains the shape of each array in it."""
    extension = extension_name(field)
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if extension in _TENSORS or extension == "arrow.fixed_shape_tensor":
        return _tensor(column, _stored_shape(field), name, shapes)
    if extension == _RAGGED_TENSOR:
        found = {tuple(shape) for shape in column.field("shape").drop_null().to_pylist()}
        if len(found) != 1:
            raise Unreadable("its rows differ in shape.")
        return _tensor(column.field("data"), found.pop(), name, shapes)
    if types.is_struct(column.type):
        parts = [
            plain_column(part, inner, f"{name}.{inner.name}", shapes)
            for part, inner in zip(column.flatten(), column.type, strict=True)
        ]
        names = [inner.name for inner in column.type]
        return pa.StructArray.from_arrays(parts, names, mask=column.is_null())
    if is_text(column.type) and column.null_count < len(column):
        cells = column.drop_null()
        if extension == _PICKLED or is_packed(cells[0].as_py()):
            return _unpacked(column, extension == _PICKLED, name, shapes)
    return column


def _stored_shape(field: pa.Field) -> tuple[int, ...]:
    stored: Any = getattr(field.type, "shape", None)
    if stored is None:
        text = field.metadata[b"ARROW:extension:metadata"]
        stored = unpickle(text) if text.startswith(b"\x80") else json.loads(text)
    return tuple(map(int, stored))


def _tensor(column: pa.Array, shape: tuple[int, ...], name: str, shapes: Shapes) -> pa.Array:
    sizes = pc.unique(pc.list_value_length(column)).drop_null().to_pylist()
    if sizes not in ([], [math.prod(shape)]):
        raise Unreadable(f"its cells do not all have the stored shape {shape}.")
    if not shape:
        return pc.list_element(column, 0)
    shapes[name] = shape
    return column


def _unpacked(column: pa.Array, is_bare: bool, name: str, shapes: Shapes) -> pa.Array:
    pickles = column.drop_null().cast(pa.large_binary()).to_pylist()
    if not is_bare:
        pickles = list(map(inflate, pickles))
    values = to_column(unpickle_all(pickles), name, shapes)
    if not column.null_count:
        return values
    valid = column.is_valid().to_numpy(zero_copy_only=False)
    return values.take(pa.array(np.cumsum(valid) - 1, mask=~valid))
