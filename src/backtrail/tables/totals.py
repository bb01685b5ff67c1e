"""Rows of totals and subtotals, known by their arithmetic in any language."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.tables.arrays import to_numpy, whole
from backtrail.tables.numbers import quick_cast, read_numbers

_NAMES = {"total", "totals", "grand total", "sum"}
"""A last row of such a name is left out even if it does not add up, as after filtering."""
_GROUPS_TRIED, _COLUMNS_ADDED = 8, 4


def total_rows(table: pa.Table, is_whole: bool) -> list[int]:
    """Totals are the first row, the last, or all those which leave some column blank."""
    rows = table.num_rows
    sparse = [x for x in table.columns if 1 < x.null_count <= rows / 3 + 1]
    blanks = {tuple(np.flatnonzero(to_numpy(x.is_null())).tolist()) for x in sparse}
    groups = [*sorted(blanks, key=len)[:_GROUPS_TRIED], (rows - 1,), (0,)]

    @cache
    def readings(place: int) -> list[Column]:
        if (plain := quick_cast(text := whole(table.column(place)), pa.float64())) is not None:
            return [to_numpy(plain)]
        return [*map(read_numbers(text).read, ".,")]

    for group in (list(x) for x in groups if is_whole and rows >= len(x) + 3):
        cells = [column[group[0]].as_py() for column in table.columns]
        is_number = ~np.isnan(read_numbers(pa.array(cells, pa.string())).read("."))
        # Chance makes small numbers add up, so a total must stand out in two ways besides.
        signs = (None in cells) + any(
            pc.sum(pc.equal(column, cell)).as_py() <= len(group)
            for column, cell in zip(table.columns, cells, strict=True)
            if cell and not any(map(str.isdigit, cell))
        )
        places = np.flatnonzero(is_number)[-_COLUMNS_ADDED:].tolist() if signs else []
        added = [any(_adds_up(x, group, signs > 1) for x in readings(place)) for place in places]
        if added and np.mean(added) >= 0.5:
            return group
    last = [column[-1].as_py() for column in table.columns] if rows else []
    return (
        [rows - 1]
        if None in last and next(filter(None, last)).lower().rstrip(":") in _NAMES
        else []
    )


def _adds_up(values: Column, group: list[int], stands_out: bool) -> bool:
    """Each level of totals comes to the sum of the other rows, so all come to a multiple of it."""
    totals, others = np.nan_to_num(values[group]), np.nan_to_num(np.delete(values, group))
    stands_out |= bool(np.abs(totals).max() > np.abs(others).max() or (totals % 1).any())
    levels = np.arange(1, min(len(group), 3) + 1)
    is_sum = np.isclose(totals.sum(), levels * others.sum(), rtol=1e-3 / len(group), atol=0)
    return bool(stands_out and totals.any() and is_sum.any())
