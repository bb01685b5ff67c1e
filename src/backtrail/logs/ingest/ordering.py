"""Putting rows in episode order, and leaving out those that were logged twice."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.logs.ingest.episode_rows import STEP
from backtrail.logs.ingest.fingerprints import hash_rows
from backtrail.logs.ingest.plan import ROW_BITS, Plan
from backtrail.logs.ingest.survey import Survey, time_numbers
from backtrail.logs.ingest.typed import UNUSED
from backtrail.tables.arrays import gather, to_numpy, whole


@dataclass(frozen=True)
class Order:
    rows: Column
    """Positions in the table."""
    first: Column
    """For each of those, whether it is the first of its key and agent."""


def goes_by_time(plan: Plan, survey: Survey) -> bool:
    """Without a key, numbers that start again and again count steps, and must not be sorted by."""
    if not plan.column("time") or plan.is_bandit:
        return False
    is_one_sequence = STEP not in plan.profile.columns
    return plan.keyed or (is_one_sequence and (plan.has_clock or survey.at_earliest == 1))


def in_file_order(table: pa.Table, tally: Counter[str]) -> pa.Table:
    origins = to_numpy(table["origin"])
    if (origins[1:] < origins[:-1]).any():
        table = table.take(np.argsort(origins, kind="stable"))
    if "once" in table.column_names:
        _, kept = np.unique(to_numpy(table["once"]), return_index=True)
        tally["repeated_steps"] += table.num_rows - len(kept)
        table = table.take(np.sort(kept)) if len(kept) < table.num_rows else table
    return table


def order_rows(
    table: pa.Table, plan: Plan, by_time: bool, tally: Counter[str], keep_repeats: bool = False
) -> Order:
    """The table must be in file order, which settles ties."""
    groups = []
    if plan.keyed:
        # Where the order of rows says nothing, that of episodes must not depend on it either.
        by_value = by_time and "episode" not in plan.profile.roles
        groups.append(_codes(table["key"], by_value))
    elif plan.per_file:
        groups.append(to_numpy(table["origin"]) >> ROW_BITS)
    if plan.column("agent") and not plan.is_bandit:
        groups.append(_codes(table["agent"], by_value=True))
    times = [time_numbers(table)] if by_time else []
    rows = _sorted_positions(groups + times, table.num_rows)
    first = np.zeros(len(rows), bool)
    first[:1] = True
    for codes in groups:
        first |= _changes(gather(codes, rows))
    order = Order(rows, first)
    if keep_repeats or not (plan.keyed and by_time):
        return order
    return _without_repeats(table, order, times[0], tally)


def _codes(column: pa.ChunkedArray, by_value: bool) -> Column:
    """Whole numbers that sort as the values do, or else as they first appear."""
    if by_value and pa.types.is_integer(column.type):
        return to_numpy(column)
    encoded = whole(column.dictionary_encode())
    codes = to_numpy(encoded.indices)
    return to_numpy(pc.rank(encoded.dictionary)).astype(np.int32)[codes] if by_value else codes


def _changes(values: Column) -> Column:
    return np.concatenate([[True], values[1:] != values[:-1]])


def _sorted_positions(keys: list[Column], rows: int) -> Column:
    """Only the keys are sorted: moving each other column once afterwards is far cheaper."""
    tied = np.ones(max(rows - 1, 0), bool)
    for key in keys:
        if (tied & (key[1:] < key[:-1])).any():
            break
        tied &= key[1:] == key[:-1]
    else:
        return np.arange(rows)
    # NumPy sorts values several times faster than it finds their positions. So each position rides
    # in the low bits of a word of the keys, where it also keeps ties in their order.
    position_bits, order = rows.bit_length(), None
    for word in _words(keys, 64 - position_bits):
        packed = word if order is None else gather(word, order)
        packed <<= position_bits
        packed |= np.arange(rows, dtype=np.uint64)
        packed.sort()
        packed &= 2**position_bits - 1
        order = packed.view(np.int64) if order is None else gather(order, packed)
    assert order is not None
    return order


def _words(keys: list[Column], width: int) -> Iterator[Column]:
    """The keys' bits end to end, cut into words of this width. The least significant comes first."""
    word, used = np.zeros(len(keys[0]), np.uint64), 0
    for values in map(_above_least, reversed(keys)):
        bits = int(values.max()).bit_length()
        while used + bits > width:
            room = width - used
            yield word | (values & (2**room - 1)) << used
            values >>= room
            word, used, bits = np.zeros_like(word), 0, bits - room
        word |= values << used
        used += bits
    yield word


def _above_least(values: Column) -> Column:
    """Whole numbers from 0 that sort as the values do."""
    if values.dtype.kind == "f":
        bits = (values.astype(np.float64) + 0.0).view(np.int64)
        values = np.where(bits < 0, bits ^ np.int64(2**63 - 1), bits)
    return np.asarray(np.subtract(values, values.min(), dtype=np.int64).view(np.uint64))


def _without_repeats(table: pa.Table, order: Order, times: Column, tally: Counter[str]) -> Order:
    """Among rows of one key and time, keep the first of those that are equal."""
    new = order.first | _changes(gather(times, order.rows))
    if new.all():
        return order
    tied = np.flatnonzero(~new | np.append(~new[1:], False))
    of_delivery = ("origin", "source", "key_hash", "identity")
    names = [x for x in table.column_names if x not in of_delivery and not x.startswith(UNUSED)]
    hashes = hash_rows(table.select(names).take(order.rows[tied]), names, exact=True)
    kept = np.ones(len(new), bool)
    kept[tied] = False
    kept[tied[np.unique(hashes, return_index=True)[1]]] = True
    tally["repeated_rows"] += int((~kept).sum())
    # A closing observation may well bear the time of the decision before it.
    closing = to_numpy(table["only"])[order.rows] if "only" in names else False
    if "first" not in names:
        tally["tied_rows"] += int((kept & ~new & ~np.asarray(closing)).sum())
    return Order(order.rows[kept], order.first[kept])
