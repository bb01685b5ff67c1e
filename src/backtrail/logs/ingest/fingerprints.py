"""Hashes of rows' values, which depend neither on the file's format nor on its column order."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column
from backtrail.episodes.hashing import Hashes, hash_text, mix
from backtrail.tables.arrays import (
    hash_values,
    is_list,
    is_number,
    list_lengths,
    to_numpy,
    whole,
)


def hash_rows(table: pa.Table, names: Iterable[str], exact: bool = False) -> Hashes:
    """Unless `exact`, numbers count as 32-bit floats, which is how some formats keep them."""
    names = list(names)
    total = np.zeros(table.num_rows, np.uint64)
    for name, salt in zip(names, hash_text(name.casefold() for name in names), strict=True):
        total += mix(hash_column(whole(table[name]), exact), salt)
    return total


def hash_column(column: pa.Array, exact: bool) -> Hashes:
    kind = column.type
    if isinstance(kind, pa.FixedSizeListType) and not column.null_count:
        return _hash_matrix(to_numpy(column), exact)
    if is_list(kind):
        lengths = list_lengths(column)
        ends = lengths.cumsum()
        places = np.arange(lengths.sum()) - np.repeat(ends - lengths, lengths)
        sums = np.zeros(len(places) + 1, np.uint64)
        np.cumsum(mix(hash_column(column.flatten(), exact), places), out=sums[1:])
        return np.asarray(sums[ends] - sums[ends - lengths])
    if pa.types.is_timestamp(kind) or (exact and pa.types.is_integer(kind)):
        return to_numpy(column.cast(pa.int64(), safe=False), 2**62).view(np.uint64)
    if is_number(kind) or kind == pa.bool_():
        floats = column if pa.types.is_floating(kind) else column.cast(pa.float64(), safe=False)
        return _bits(to_numpy(floats), exact)
    if kind == pa.string():
        encoded = column.fill_null("").dictionary_encode()
        return np.asarray(hash_values(encoded.dictionary)[to_numpy(encoded.indices)])
    return (
        hash_text(column.to_pylist())
        if column.null_count < len(column)
        else mix(np.zeros(len(column)))
    )


def _bits(values: Column, exact: bool) -> Hashes:
    # Adding zero makes -0 and 0 the same.
    floats = values.astype(np.float64 if exact else np.float32) + 0
    floats[np.isnan(floats)] = np.inf
    return floats.view(np.uint64 if exact else np.uint32).astype(np.uint64, copy=False)


def _hash_matrix(matrix: Column, exact: bool) -> Hashes:
    weights = mix(np.arange(matrix.shape[1])) | np.uint64(1)
    step = max(1, 2**20 // max(matrix.shape[1], 1))
    hashes = np.empty(len(matrix), np.uint64)
    for start in range(0, len(matrix), step):
        bits = _bits(matrix[start : start + step], exact)
        hashes[start : start + step] = (bits ^ (bits >> np.uint64(32))) @ weights
    return hashes
