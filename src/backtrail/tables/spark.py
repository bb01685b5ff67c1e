"""Spark's ML vectors, of which sparse and dense ones share a column, as plain lists."""

import json
import re

import numpy as np
import pyarrow as pa

from backtrail.spec import LogError
from backtrail.spec.limits import MAX_CELL_BYTES
from backtrail.tables.arrays import Leaf, is_list, is_number, list_lengths, to_numpy, with_lengths

SPARSE_TEXT = re.compile(r"\((\d{1,6}), ?(\[[\d, ]*\]), ?(\[[-+\d.,eE ]*\])\)$")
"""As Spark prints a sparse vector: its size, indices and values."""

_FIELDS = ("type", "size", "indices", "values")


def dense_text(cell: str) -> str:
    try:
        size, indices, values = json.loads(f"[{cell[1:-1]}]")
        dense = np.zeros(size)
        dense[indices] = values
    except (ValueError, IndexError):
        return cell
    return json.dumps(dense.tolist())


def with_dense_vectors(leaves: list[Leaf]) -> list[Leaf]:
    """Each vector's fields become one column. In JSON, dense vectors have no size or indices."""
    fields: dict[str, dict[str, pa.Array]] = {}
    for field, array in leaves:
        name, _, last = field.name.rpartition(".")
        fields.setdefault(name, {})[last] = array
    vectors = {
        name: _dense(name, found) for name, found in fields.items() if name and _is_vector(found)
    }
    kept = []
    for field, array in leaves:
        name, _, last = field.name.rpartition(".")
        if name not in vectors:
            kept.append((field, array))
        elif last == "values":
            kept.append((pa.field(name, vectors[name].type), vectors[name]))
    return kept


def _is_vector(fields: dict[str, pa.Array]) -> bool:
    if not {"type", "values"} <= fields.keys() <= set(_FIELDS):
        return False
    kinds, values = fields["type"], fields["values"]
    has_types = is_number(kinds.type) and is_list(values.type)
    return has_types and bool(np.isin(to_numpy(kinds, 1), (0, 1)).all())


def _dense(name: str, fields: dict[str, pa.Array]) -> pa.Array:
    values, is_sparse = fields["values"], to_numpy(fields["type"], 1) == 0
    if not is_sparse.any():
        return values
    counts = list_lengths(values)
    try:
        sizes = np.where(is_sparse, to_numpy(fields["size"], 0), counts).astype(np.int64)
        if 8 * sizes.sum() > MAX_CELL_BYTES:
            raise LogError(
                f"The vectors in {name!r}, of size {sizes.max():,}, are too large to be made dense."
            )
        places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        places[np.repeat(is_sparse, counts)] = to_numpy(
            fields["indices"].filter(is_sparse).flatten()
        )
        if ((places < 0) | (places >= np.repeat(sizes, counts))).any():
            raise IndexError
        dense = np.zeros(sizes.sum())
    except LogError:
        raise
    except (LookupError, ValueError, AttributeError):
        raise LogError(
            f"A sparse vector in {name!r} has indices that do not fit its size or values."
        ) from None
    dense[places + np.repeat(sizes.cumsum() - sizes, counts)] = to_numpy(values.flatten())
    return with_lengths(pa.array(dense), sizes, values.is_null())
