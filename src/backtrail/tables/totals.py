"""Rows of totals and subtotals, known by their arithmetic in any language."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.tables.arrays import to_numpy, whole
from backtrail.tables.numbers import quick_cast, read_numbers

_NAMES = {"total", "totals", "grand total", "sum"}
"""A last row of such a name is left out even if it does not add up, as after filtering."""
_COLUMNS_TRIED = 6
_FEW_ROWS = 8
"""Among fewer, any row may look odd."""


def total_rows(table: pa.Table, is_whole: bool) -> list[int]:
    """The positions of the rows that only add up others."""

    @cache
    def readings(place: int) -> list[Column]:
        if (plain := quick_cast(text := whole(table.column(place)), pa.float64())) is not None:
            return [to_numpy(plain)]
        return [*map(read_numbers(text).read, ".,")]

    for group in _candidates(table) if is_whole and table.num_rows > 2 else ():
        # Chance makes small numbers add up, so totals must stand out in two ways besides.
        signs = min(_oddities(table, row, len(group)) for row in {group[0], group[-1]})
        if signs < (1 if table.num_rows > len(group) + 2 else 2):
            continue
        cells = _row(table, group[0])
        is_number = ~np.isnan(read_numbers(pa.array(cells, pa.string())).read("."))
        places = np.flatnonzero(is_number)[-_COLUMNS_TRIED:].tolist()
        votes = [max(_vote(x, group, signs > 1) for x in readings(place)) for place in places]
        if 1 in votes and sum(votes) >= (0 if signs > 1 or len(group) > 3 else 1):
            return group
    last = _row(table, -1) if table.num_rows else []
    is_named = None in last and next(filter(None, last)).lower().rstrip(":") in _NAMES
    return [table.num_rows - 1] if is_named else []


def _oddities(table: pa.Table, row: int, most_alike: int) -> int:
    """1 for a blank cell, and 1 for a label that few other rows have."""
    cells = _row(table, row)
    labels = (
        (x, cell) for x, cell in zip(table.columns, cells, strict=True) if cell and _is_label(cell)
    )
    return (None in cells) + any(
        pc.sum(pc.equal(x, cell)).as_py() <= most_alike for x, cell in labels
    )


def _is_label(cell: str) -> bool:
    """Ids and times are all different too, but have no word without a digit."""
    return any(len(word) > 1 and not any(map(str.isdigit, word)) for word in cell[:60].split())


def _row(table: pa.Table, place: int) -> list[str | None]:
    return [column[place].as_py() for column in table.columns]


def _candidates(table: pa.Table) -> Iterator[list[int]]:
    """Rows that leave one column blank, or share a word with one of the last two. Then each end."""
    last = table.num_rows - 1
    sparse = [column for column in table.columns if 1 < column.null_count <= last / 2 + 1]
    marks = [column.is_null() for column in sparse[:_COLUMNS_TRIED]]
    for column in table.columns[:_COLUMNS_TRIED]:
        words = {
            x for cell in column[-2:].to_pylist() for x in (cell or "")[:60].split() if _is_label(x)
        }
        marks += [pc.match_substring(column, word) for word in sorted(words)]
    for marked in marks:
        if len(group := np.flatnonzero(to_numpy(marked, False)).tolist()) <= last / 2 + 1:
            yield from ([*group, last], group) if group[-1] == last - 1 else [group]
    yield from ([last], [0])


def _vote(values: Column, group: list[int], is_odd: bool) -> int:
    """1 if one column shows these rows to be totals, -1 if it speaks against it, and else 0."""
    totals, others = values[group], np.delete(values, group)
    if np.isnan(others).all():
        return -1
    is_fraction = bool((totals % 1 > 0).any())
    is_odd &= len(others) >= _FEW_ROWS
    stands_out = is_odd or is_fraction or np.fmax.reduce(abs(totals)) > np.nanmax(abs(others))
    is_sum = np.isclose(totals, np.nansum(others), 1e-3)
    is_mean = np.isclose(totals, np.nanmean(others), 1e-3, 0.006)
    if (is_sum | is_mean).all():
        shows = (is_sum.any() and stands_out) or (
            is_odd and is_fraction and np.nanstd(others) > 0.01
        )
        return int(shows and totals.any())
    if (
        len(group) > 1
        and totals.any()
        and _are_subtotals(totals, np.nan_to_num(others), group, is_sum)
    ):
        return int(stands_out)
    # Beside a sum, a mean is often shown with few digits.
    return 0 if np.allclose(totals, np.nanmean(others), 0.02) else -1


def _are_subtotals(totals: Column, others: Column, group: list[int], is_grand: Column) -> bool:
    """Whether each adds up the run of rows above it, or below it, or all stand at the foot."""
    if group[0] == len(others):
        return (~is_grand).sum() > 1 and bool(
            np.isclose(totals[~is_grand].sum(), others.sum(), 1e-4)
        )
    edges = np.array([0, *(np.array(group) - np.arange(len(group))), len(others)])
    sums, counts = np.diff(np.append(0, others.cumsum())[edges]), np.diff(edges)
    for side in (slice(None, -1), slice(1, None)):
        has_run = counts[side] > 0
        # A row with no run of its own is a grand total or, among many, a total of subtotals.
        is_whole = counts[side].sum() == len(others) and (
            is_grand[~has_run].all() or has_run.sum() > 2
        )
        if (
            is_whole
            and counts.max() > 1
            and np.allclose(totals[has_run], sums[side][has_run], 5e-3)
        ):
            return True
    return False
