"""Rewards from a second table, joined to decisions by id or by key and time."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column
from backtrail.logs.ingest.cells import Cells
from backtrail.logs.ingest.database import connect
from backtrail.logs.ingest.fingerprints import hash_rows
from backtrail.logs.ingest.inputs import Request, list_inputs
from backtrail.logs.ingest.names import match
from backtrail.logs.ingest.placing import key_column, time_column
from backtrail.logs.ingest.plan import Plan
from backtrail.logs.ingest.profile import Profile
from backtrail.logs.ingest.survey import time_numbers
from backtrail.logs.ingest.typed import OUTCOME, result_values
from backtrail.spec import LogError, OptionError, ReadOptions, suggest
from backtrail.tables.arrays import to_numpy, whole

_BY_ID = """
SELECT o.position, d.position FROM outcomes o JOIN decisions d USING (link)
WHERE {timely}
"""
_BY_KEY = """
SELECT o.position, d.position FROM outcomes o
ASOF JOIN (SELECT link, time, max(position) AS position FROM decisions GROUP BY link, time) d
ON o.link = d.link AND o.time >= d.time
WHERE {timely}
"""


@dataclass(frozen=True)
class RewardTable:
    table: pa.Table
    """`link` (the decision's id or the key, as text), the amounts, and `time` if there is a window."""
    by_id: bool
    warnings: tuple[str, ...] = ()

    @property
    def latest(self) -> float:
        has_times = "time" in self.table.column_names and self.table.num_rows
        return float(time_numbers(self.table).max()) if has_times else -np.inf


def read_reward_table(request: Request, plan: Plan) -> RewardTable | None:
    options = plan.options
    if not options.rewards:
        return None
    kept = {"read_option": options.read_option, "storage_option": request.options.storage_option}
    own = Request(options=ReadOptions.parse(kept), filesystem=request.filesystem)
    listing = list_inputs(
        list(request.options.rewards or options.rewards)
        if request.outcomes is None
        else request.outcomes,
        own,
    )
    profile = Profile()
    batches = list(profile.scan(listing.inputs, own))
    warnings = listing.warnings + profile.warnings
    if not batches:
        raise LogError(
            f"There are no rows in {', '.join(profile.empty[:5])}, the table of outcomes."
        )

    def find(name: str, option: str) -> str:
        if found := match(name, profile.columns):
            return found
        hint = suggest(name, profile.columns, "columns")
        raise LogError(f"{profile.where}: no column {name!r} for {option}. {hint}")

    identifier = plan.column("decision_id")
    by_id = bool(identifier and (request.options.decision_id or match(identifier, profile.columns)))
    if not by_id and not (plan.keyed and options.reward_window):
        raise OptionError(
            "To join --rewards, name the column that both tables have with --decision-id, or give "
            "--episode, --time and --reward-window to credit each outcome to the latest decision."
        )
    links = (
        [find(identifier, "--decision-id")]
        if identifier and by_id
        else [find(name, "--episode") for name in plan.columns("episode")]
    )
    amounts = {"reward": find(options.reward or "reward", "--reward")}
    amounts |= {OUTCOME + name: find(name, "--outcomes") for name in plan.joined_outcomes}
    time = None
    if options.reward_window:
        dates = [name for name, found in profile.columns.items() if found.kind == "time"]
        usual = match(options.time or "", profile.columns) or (
            dates[0] if len(dates) == 1 else None
        )
        time = find(options.reward_time or usual or options.time or "time", "--reward-time")

    tables = []
    for batch in batches:
        cells = Cells(batch, profile, plan.settings)
        columns = {"link": key_column(cells, links, as_number=False, needed=False)}
        for role, name in amounts.items():
            columns[role] = pa.array(result_values(cells, name, options.missing_reward, True))
        if time:
            columns["time"] = time_column(cells, time, plan.has_clock)
            raw = {name: cells.raw(name) for name in profile.columns}
            columns["content"] = pa.array(hash_rows(pa.table(raw), raw, exact=True))
        tables.append(pa.table(columns))
    table = pa.concat_tables(tables)
    if time:
        _, firsts = np.unique(to_numpy(table["content"]), return_index=True)
        if repeats := table.num_rows - len(firsts):
            warnings.append(f"{repeats:,} outcomes repeat another exactly, and count once.")
        table = table.take(np.sort(firsts)).drop_columns("content")
    return RewardTable(table, by_id, tuple(warnings))


def credit(
    rewards: RewardTable,
    table: pa.Table,
    rows: Column,
    window: float | None,
    plan: Plan,
    tally: Counter[str],
) -> dict[str, Column]:
    """For the decisions at `rows`, the sum of each amount, with NaN where it is unknown."""
    link = whole(table["decision_id" if rewards.by_id else "key"]).take(rows).cast(pa.string())
    decisions: dict[str, Any] = {"link": link, "position": np.arange(len(rows))}
    later = {"link": rewards.table["link"], "position": np.arange(rewards.table.num_rows)}
    timely, parameters = "true", []
    if window is not None:
        decisions["time"], later["time"] = time_numbers(table)[rows], time_numbers(rewards.table)
        timely, parameters = "o.time - d.time BETWEEN 0 AND ?", [window]
    if rewards.by_id:
        codes = to_numpy(link.dictionary_encode().indices)
        again = np.bincount(codes)[codes] > 1
        if again.any():
            origins = to_numpy(table["origin"])[rows[again]]
            problem = "several decisions have this id, so an outcome cannot be given to one"
            plan.refuse(origins, plan.options.decision_id or "", problem)
    with connect() as database:
        database.register("decisions", pa.table(decisions))
        database.register("outcomes", pa.table(later))
        query = (_BY_ID if rewards.by_id else _BY_KEY).format(timely=timely)
        events, owners = map(to_numpy, database.sql(query, params=parameters).to_arrow_table())
    tally["credited"] += len(events)
    sums = {}
    for name in ("reward", *(OUTCOME + name for name in plan.joined_outcomes)):
        amounts = to_numpy(rewards.table[name])[events]
        # Added up by size, so that the order of the rows cannot change the last digit.
        order = np.argsort(amounts)
        sums[name] = np.zeros(len(rows))
        np.add.at(sums[name], owners[order], np.nan_to_num(amounts[order]))
        if plan.options.missing_reward == "unknown":
            is_known = np.bincount(owners[~np.isnan(amounts)], minlength=len(rows)) > 0
            sums[name][~is_known] = np.nan
    return sums
