"""HDF5 files that hold all their episodes end to end in flat arrays: D4RL and d3rlpy 1."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from backtrail.interop.decoding import hdf5
from backtrail.interop.decoding.damage import Unreadable
from backtrail.interop.decoding.episodic import BATCH_BYTES
from backtrail.interop.decoding.trees import Shapes, Tree, count_rows, leaves, map_leaves, to_table


def episode_numbers(ends: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Each row's episode, from a flag on last rows."""
    return np.cumsum(ends) - ends


def slice_rows(columns: Mapping[str, Tree], shapes: Shapes) -> Iterator[pa.Table]:
    """Tables of a bounded size from columns that are data sets or arrays."""
    counts = {name: count_rows(tree) for name, tree in columns.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        raise Unreadable(f"its arrays differ in their number of rows: {listed}.")
    rows = max(counts.values())
    step = max(1, BATCH_BYTES * rows // (1 + sum(leaf.nbytes for leaf in leaves(dict(columns)))))
    for start in range(0, rows, step):
        chosen = slice(start, start + step)
        loaded = map_leaves(lambda leaf, chosen=chosen: hdf5.load(leaf, chosen), dict(columns))
        yield to_table(loaded, shapes)
