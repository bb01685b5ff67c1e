"""The columns that say where a row belongs: its key, agent, time and end flags."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.logs.ingest.cells import Cells
from backtrail.logs.ingest.episode_rows import IS_LAST, STEP
from backtrail.logs.ingest.plan import ROW_BITS, Plan
from backtrail.tables.arrays import (
    to_numpy,
)


def place_columns(cells: Cells, plan: Plan) -> dict[str, pa.Array]:
    """What says where a row belongs: its origin, key, agent, time and end flags."""
    start = (cells.batch.source << ROW_BITS) + cells.batch.start
    columns = {"origin": pa.array(np.arange(start, start + cells.rows))}
    if plan.keyed:
        names = plan.columns("episode")
        as_number = len(names) == 1 and plan.profile.columns[names[0]].is_integer
        if plan.per_file and len(plan.profile.sources) > 1:
            columns["key"] = key_column(cells, names, False, f"{cells.batch.source}|")
        else:
            columns["key"] = key_column(cells, names, as_number)
    if name := plan.column("agent"):
        columns["agent"] = cells.text(name)
        cells.require(name, columns["agent"], "agent")
    if name := plan.column("time"):
        columns["time"] = time_column(cells, name, plan.has_clock)
    for role in ("terminated", "truncated"):
        if name := plan.column(role):
            # A flag of a whole episode has been repeated on each of its steps.
            is_last = cells.raw(IS_LAST).cast(pa.bool_()).fill_null(True)
            columns[role] = pc.and_(cells.flags(name).fill_null(False), is_last)
    if plan.ends_by_discount:
        columns["terminated"] = pc.equal(cells.numbers(plan.columns("discount")[0]), 0).fill_null(
            False
        )
    if plan.step_flags:
        columns["first"] = cells.flags(plan.step_flags[0]).fill_null(False)
    elif STEP in plan.profile.columns:
        columns["first"] = pc.equal(cells.numbers(STEP), 0).fill_null(False)
    return columns


def key_column(
    cells: Cells, names: list[str], as_number: bool, prefix: str = "", needed: bool = True
) -> pa.Array:
    """Whole numbers, or else text, in which several columns are joined by `|`."""
    parts = []
    for name in names:
        parts.append(cells.numbers(name, pa.int64()) if as_number else _key_text(cells, name))
        if needed:
            cells.require(name, parts[-1], "key")
    if len(parts) > 1:
        parts = [pc.replace_substring_regex(part, r"[|\\]", r"\\\0") for part in parts]
        parts = [pc.binary_join_element_wise(*parts, "|")]
    return pc.binary_join_element_wise(prefix, parts[0], "") if prefix else parts[0]


def _key_text(cells: Cells, name: str) -> pa.Array:
    problem = "is an id that has been rounded, so that different ones may have become the same"
    fix = "Export the column as text or as whole numbers."
    raw, seen = cells.single(name), cells.profile.columns[name].seen
    if pa.types.is_floating(raw.type):
        exact = 2.0 ** (24 if raw.type == pa.float32() else 53)
        cells.check(name, pc.greater(pc.abs(raw), exact), problem, fix)
    text = cells.text(name)
    if seen["not_digits"] and seen["number"] == seen["text"]:
        cells.check(
            name, pc.match_substring_regex(text, r"^\d(\.\d+)?[eE]\+[1-9]\d$"), problem, fix
        )
        return pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
    return text


def time_column(cells: Cells, name: str, is_clock: bool) -> pa.Array:
    if is_clock:
        times = cells.times(name)
    else:
        times = cells.numbers(
            name, pa.int64() if cells.profile.columns[name].is_integer else pa.float64()
        )
        cells.finite(name, to_numpy(times, 0), needed=True)
    cells.require(name, times, "time")
    return times
