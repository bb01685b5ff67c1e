"""Allowed actions in a store's columns.

Few labels are listed on every row. With many, each row has the number of its set within the row
group, and only the first row with that set lists its members, as positions among the labels.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Allowed, AllowedSets, Column
from backtrail.episodes.allowed import FEW_LABELS, allowed_of
from backtrail.spec import spell
from backtrail.tables.arrays import list_lengths, to_numpy, with_lengths


def set_slots(role: str) -> tuple[str, str]:
    return f"__{role}_set", f"__{role}_members"


def allowed_slots(
    role: str, allowed: Allowed, labels: Sequence[Any]
) -> Iterator[tuple[str, pa.Array]]:
    if len(labels) <= FEW_LABELS:
        names = pa.array(map(spell, labels), pa.string()).take(np.nonzero(allowed)[1])
        yield role, with_lengths(names, allowed.sum(axis=1)).cast(pa.list_(pa.string()))
        return
    sets = AllowedSets.of_mask(allowed)
    _, firsts, of_row = np.unique(sets.of_row, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    places, sizes = replace(sets, of_row=sets.of_row[firsts[order]]).entries()
    lengths = np.zeros(len(sets), np.int64)
    lengths[firsts[order]] = sizes
    numbers, members = set_slots(role)
    yield numbers, pa.array(np.argsort(order)[of_row], pa.int32())
    yield members, with_lengths(pa.array(places, pa.int32()), lengths).cast(pa.list_(pa.int32()))


def stored_allowed(
    role: str, columns: Mapping[str, pa.Array], labels: Sequence[Any], rows: Column | None = None
) -> Allowed | None:
    """Of all the rows in a row group, or of the `rows` that have this role's columns filled."""
    numbers, members = set_slots(role)
    if (lists := columns.get(role, columns.get(members))) is None:
        return None
    lists = lists if rows is None else lists.take(rows)
    if role in columns:
        places = pc.index_in(lists.flatten(), pa.array(map(spell, labels), pa.string()))
        return allowed_of(_checked(places, len(labels)), list_lengths(lists), len(labels))
    of_row = to_numpy(columns[numbers].drop_null())
    sizes = list_lengths(lists)[np.unique(of_row, return_index=True)[1]]
    sets = AllowedSets.of(_checked(lists.flatten(), len(labels)), sizes, len(labels))
    return replace(sets, of_row=sets.of_row[of_row])


def _checked(places: pa.Array, size: int) -> Column:
    values = to_numpy(places, -1)
    if len(values) and not 0 <= values.min() <= values.max() < size:
        raise ValueError("an allowed action is not among the labels")
    return values
