"""Writing a table's decisions to a file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa

from backtrail.logs.destination import check_not_read, column_names
from backtrail.logs.ingest.names import match_group
from backtrail.logs.ingest.roles import NONE
from backtrail.policy.agents import Agents
from backtrail.policy.decisions import Decisions, OutputColumns
from backtrail.policy.tables import ActingOnTable, with_columns
from backtrail.spec import DiscreteActions, OptionError, ReadOptions, spell
from backtrail.storage import Location
from backtrail.tables.writing import table_format, write_table

Item = TypeVar("Item")


@dataclass
class Written:
    columns: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """How often each label was chosen. Empty unless actions are discrete."""
    escaped: int = 0


def write_decisions(acting: ActingOnTable, out: Location, escape: bool) -> Written:
    """The rows as they came, with the decisions as their last columns."""
    format, output, written = table_format(out), acting.output, Written()
    given = acting.rows.spelled if format in ("csv", "tsv") else acting.rows.table
    counts = np.zeros(output.actions.size, np.int64)

    def table_of(block: slice, decisions: Decisions) -> pa.Table:
        if isinstance(output.actions, DiscreteActions):
            counts[:] += np.bincount(decisions.action, minlength=len(counts))
        table = with_columns(given[block], output, decisions)
        written.columns = table.column_names
        return table

    tables = _one_ahead(table_of(*own) for own in acting.blocks())
    # Text is best written from a whole table, which shows how its times should be spelled.
    is_streamed = format in ("parquet", "arrow") or (
        acting.asked.columns and len(acting.slices) > 1
    )
    written.escaped = write_table(tables if is_streamed else pa.concat_tables(tables), out, escape)
    for label, count in zip(output.ids, counts.tolist(), strict=False):
        written.counts[spell(label)] += count
    return written


def _one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The next block is decided while the last is written."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def check_output(policy: Agents, sources: Sequence[str], out: str, given: ReadOptions) -> None:
    """Decisions may replace earlier decisions, but neither their own input nor a log."""
    storage, remembered = given.storage_option, policy.read_options
    if not (location := Location(out, storage)).is_file():
        return
    check_not_read(sources, out, given)
    names = _parquet_names(location) or column_names(out, given)
    roles = (*remembered.action, remembered.reward or NONE)
    is_log = all(match_group(role, names) for role in roles)
    if is_log and not OutputColumns(policy.spec.actions, remembered, given).wrote(names):
        raise OptionError(
            f"{location} holds logged actions and rewards, so it is left as it is. "
            "Choose another --out."
        )


def _parquet_names(location: Location) -> list[str]:
    """Reading a large file's first batch would add a third to the time of replacing it."""
    import pyarrow.parquet as pq

    with suppress(OSError, ValueError), location.open() as file:
        return list(pq.read_schema(file).names)
    return []
