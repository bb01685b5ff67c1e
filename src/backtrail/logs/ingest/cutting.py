"""Where ordered rows break into episodes, and how each episode ends."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column, End
from backtrail.logs.ingest.facts import Facts
from backtrail.logs.ingest.ordering import Order
from backtrail.logs.ingest.survey import time_numbers
from backtrail.logs.ingest.typed import FIRST, LAST
from backtrail.tables.arrays import to_numpy


@dataclass(frozen=True)
class Cut:
    rows: Column
    """The decisions, as positions in the table."""
    offsets: Column
    ends: Column
    closing: Column
    """For each episode, the position of the row that holds only its final observation, or -1."""

    def following(self) -> Column:
        """For each decision, the position of the row after it, or -1."""
        following = np.roll(self.rows, -1)
        following[self.offsets[1:] - 1] = self.closing
        return following


@dataclass
class Marks:
    """Flags for rows in order. Rows that are `only` an observation are no decisions."""

    first: Column
    terminated: Column
    truncated: Column
    only: Column

    @property
    def closes(self) -> Column:
        """Whether an episode has surely ended with each row."""
        flagged = self.terminated | self.truncated
        return np.asarray(
            self.only | _later(self.first, True) | (flagged & ~_later(self.only, False))
        )


def mark_rows(table: pa.Table, order: Order, is_bandit: bool, keyed: bool) -> Marks:
    def flags(name: str) -> Column:
        found = name in table.column_names
        return to_numpy(table[name])[order.rows] if found else np.zeros(len(order.rows), bool)

    marks = Marks(
        order.first | is_bandit | flags("first"),
        flags("terminated"),
        flags("truncated"),
        flags("only"),
    )
    if "identity" in table.column_names and not keyed:
        marks.first |= to_numpy(table["identity"].is_valid())[order.rows]
    if "step_type" in table.column_names:
        types = to_numpy(table["step_type"])[order.rows]
        stops = flags("discount") == 0 if "discount" in table.column_names else types == LAST
        stops &= types != FIRST
        marks.first |= (types == FIRST) | _earlier(stops | (types == LAST), True)
        marks.only = _later(marks.first, True)
        marks.terminated |= stops
        marks.truncated |= types == LAST
    return marks


def cut_episodes(
    table: pa.Table, order: Order, marks: Marks, facts: Facts, tally: Counter[str]
) -> Cut:
    times = time_numbers(table)[order.rows] if facts.idle or facts.window else None
    if facts.idle and times is not None:
        # Silence counts until the same key is heard from again, or else until now.
        silence = np.where(_later(order.first, True), facts.now, np.roll(times, -1)) - times
        marks.terminated |= (silence >= facts.idle) & ~marks.truncated & ~_later(marks.only, False)
    pending = np.zeros(len(order.rows), bool)
    if facts.window and times is not None:
        pending = (facts.now - times < facts.window) & ~marks.only
        tally["pending"] += int(pending.sum())
        marks.first |= pending & _earlier(marks.closes, True)
        marks.terminated &= ~pending
        marks.truncated &= ~pending
        marks.only |= pending

    is_decision = ~marks.only
    closed_by_row = is_decision & _later(marks.only & ~marks.first, False)
    tally["lone"] += int((marks.only & ~pending & ~_earlier(closed_by_row, False)).sum())
    is_last = is_decision & (marks.closes | closed_by_row)
    if facts.plan.step_flags and "reward" in table.column_names:
        closing_rewards = to_numpy(table["reward"])[order.rows[marks.only & ~pending]]
        tally["paid_last"] += int(np.count_nonzero(closing_rewards))
    limit = facts.plan.options.time_limit
    clocked = np.zeros(len(is_last), bool)
    if limit and not facts.plan.keyed:
        # With no key, an episode that ran out of time shows only by its length.
        positions = np.arange(len(is_last))
        starts = np.maximum.accumulate(np.where(_earlier(is_last | marks.only, True), positions, 0))
        clocked = is_decision & ((positions - starts + 1) % limit == 0)
        is_last |= clocked

    last = np.flatnonzero(is_last)
    closer = np.where(closed_by_row[last], last + 1, last)
    ends = np.full(len(last), End[facts.ends.upper()], np.int8)
    ends[pending[closer]] = End.OPEN
    ends[marks.truncated[last] | marks.truncated[closer] | clocked[last]] = End.TRUNCATED
    ends[(marks.terminated[last] | marks.terminated[closer]) & ~clocked[last]] = End.TERMINATED
    every_row = bool(is_decision.all())
    offsets = np.concatenate([[0], last + 1 if every_row else np.cumsum(is_decision)[last]])
    if limit:
        ends[(np.diff(offsets) == limit) & (ends == End.TERMINATED)] = End.TRUNCATED
    closing = np.where(closer > last, order.rows[closer], -1)
    return Cut(
        order.rows if every_row else order.rows[is_decision],
        offsets.astype(np.int64),
        ends,
        closing,
    )


def _later(flags: Column, at_end: bool) -> Column:
    return np.append(flags[1:], at_end)


def _earlier(flags: Column, at_start: bool) -> Column:
    return np.concatenate([[at_start], flags[:-1]])
