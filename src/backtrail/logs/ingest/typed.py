"""The second pass: raw batches become tables of one schema, with columns named by their role."""

from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.episodes.hashing import Hashes, mix
from backtrail.logs.ingest.action_plan import Part
from backtrail.logs.ingest.allowed import allowed_column
from backtrail.logs.ingest.cells import Cells
from backtrail.logs.ingest.episode_rows import STEP
from backtrail.logs.ingest.feature_plan import feature_column
from backtrail.logs.ingest.fingerprints import hash_rows
from backtrail.logs.ingest.inputs import InputBatch, named_errors
from backtrail.logs.ingest.placing import key_column, place_columns
from backtrail.logs.ingest.plan import Plan
from backtrail.logs.ingest.times import TIME
from backtrail.logs.store.layout import SOURCE
from backtrail.spec import LogError
from backtrail.tables.arrays import (
    by_distinct,
    hash_values,
    is_list,
    list_lengths,
    spelled,
    to_lists,
    to_numpy,
)
from backtrail.tables.format import IDENTITY, KEY_HASH, OBSERVATION_ONLY

FEATURE, NEXT, ACTION, EXTRA = "feature/", "next/", "action/", "extra/"
OUTCOME, UNUSED = "outcome/", "unused/"
"""Starts of column names. The feature's name or the number of the action's entry follows."""
FIRST, LAST = 0, 2
"""Step types."""

_ROWS_THAT_NAME_A_FILE = 4096
_STEP_TYPES = ("first", "mid", "last")


def typed_tables(batches: Iterable[InputBatch], plan: Plan) -> Iterator[pa.Table]:
    """Each input's batches must come together and in order."""
    files: dict[int, int] = {}
    taken: set[int] = set()
    for batch in batches:
        with named_errors(plan.profile.sources[batch.source]):
            table = pa.table(typed_columns(Cells(batch, plan.profile, plan.settings), plan))
        if not plan.keyed:
            if batch.source not in files:
                # Its first rows stand for a file, so that it is still the same after it has grown.
                head = table.slice(0, _ROWS_THAT_NAME_A_FILE)
                name = int(mix(content_hashes(head, plan), np.arange(head.num_rows)).sum())
                while name in taken:
                    name = int(mix(np.uint64(name)))
                files[batch.source] = name
                taken.add(name)
            places = mix(np.uint64(files[batch.source]), batch.start + np.arange(table.num_rows))
            table = table.append_column("place", pa.array(places))
        yield table


def content_hashes(table: pa.Table, plan: Plan) -> Hashes:
    """Rows with a clock time are told apart without their reward, which may still be arriving."""
    names = [name for name in table.column_names if name.startswith((FEATURE, ACTION))]
    others = {"agent", "time"} | (set() if plan.has_clock else {"reward"})
    if plan.profile.action_tables and (first := f"{ACTION}0") in names:
        table = table.set_column(
            table.column_names.index(first), first, plan.catalogue.ids_of(table[first])
        )
    return hash_rows(table, names + sorted(others.intersection(table.column_names)))


def typed_columns(cells: Cells, plan: Plan) -> dict[str, pa.Array]:
    columns = place_columns(cells, plan)
    is_decision = np.ones(cells.rows, bool)
    closing = plan.step_flags[1] if plan.step_flags else OBSERVATION_ONLY
    if closing in plan.profile.columns:
        columns["only"] = cells.flags(closing).fill_null(False)
        is_decision = ~to_numpy(columns["only"])
    is_paid = is_decision
    if name := plan.column("step_type"):
        # Which rows close an episode shows only once they are in order.
        columns["step_type"] = _step_types(cells, name)
        is_decision, is_paid = np.zeros(cells.rows, bool), to_numpy(columns["step_type"]) != FIRST
    columns |= action_columns(cells, plan, is_decision)
    columns |= _result_columns(cells, plan, is_paid)
    columns |= _sampling_columns(cells, plan, is_decision)
    columns |= feature_columns(cells, plan)
    if following := [(x, x.next_column) for x in plan.features if x.next_column]:
        present = [_is_present(cells.raw(name)) for _, name in following]
        columns["has_next"] = reduce(pc.or_, present)
        for wanted, name in following:
            columns[NEXT + wanted.feature.name] = feature_column(
                cells, name, wanted, plan.is_ragged
            )
    for role in ("allowed", "next_allowed"):
        if plan.columns(role):
            columns[role] = allowed_column(cells, plan, role)
    if len(plan.catalogue.offers):
        columns["offer"] = plan.catalogue.offer_column(cells.batch.table, cells.batch.source)
    columns |= {EXTRA + name: _extra(cells, name, plan) for name in plan.columns("extras")}
    columns |= {UNUSED + name: _unused(cells, name) for name in plan.audited}
    if SOURCE in plan.profile.columns:
        own_name = plan.profile.sources[cells.batch.source]
        columns["source"] = cells.text(SOURCE).fill_null(own_name)
    return columns | _hash_columns(cells, plan)


def _step_types(cells: Cells, name: str) -> pa.Array:
    words = pc.replace_substring_regex(
        pc.utf8_lower(cells.text(name)), r"^steptype\.|dle$|\.0$", ""
    )
    types = pc.index_in(words, pa.array(["0", "1", "2", *_STEP_TYPES]))
    cells.check(
        name, types.is_null(), "is no step type", "Write 0 (first), 1 (middle) or 2 (last)."
    )
    return pa.array(to_numpy(types).astype(np.int8) % 3)


def action_columns(cells: Cells, plan: Plan, needed: Column) -> dict[str, pa.Array]:
    entries: list[pa.Array] = []
    for part in plan.actions.parts:
        found = _action_part(cells, part, plan.is_ragged)
        # Agents may differ in their actions, and so leave all but one entry empty.
        for entry in [] if plan.column("agent") else found:
            cells.require(part.column, entry, "action", needed)
        entries += [plan.catalogue.renamed(entry, cells.batch.source) for entry in found]
    if plan.column("agent") and entries:
        cells.require(plan.actions.parts[0].column, entries[0], "action", needed)
    return {f"{ACTION}{place}": entry for place, entry in enumerate(entries)}


def _action_part(cells: Cells, part: Part, ragged: bool) -> list[pa.Array]:
    name = part.column
    if part.shape and pa.types.is_floating(part.type):
        matrix = cells.vectors(name, part.size, part.type.to_pandas_dtype(), ragged)
        return [pa.array(entry, mask=np.isnan(entry)) for entry in np.ascontiguousarray(matrix.T)]
    if part.shape:
        lists = cells.lists(name)
        lengths, values = list_lengths(lists), lists.flatten()
        values = spelled(values) if part.type == pa.string() else values.cast(part.type)
        starts = lengths.cumsum() - lengths
        return [values.take(pa.array(starts + i, mask=lengths <= i)) for i in range(part.size)]
    return [cells.labels(name, part.type)]


def result_values(cells: Cells, name: str, missing: str | None, needed: Column | bool) -> Column:
    """A reward or another outcome, with NaN where it is unknown."""
    values = to_numpy(cells.numbers(name))
    fix = "Give --missing-reward zero if that means 0, or unknown if it was not observed."
    cells.finite(name, values, needed=False if missing else needed, if_empty=fix)
    return values if missing == "unknown" else np.nan_to_num(values)


def _result_columns(cells: Cells, plan: Plan, is_paid: Column) -> dict[str, pa.Array]:
    columns, missing = {}, plan.options.missing_reward
    if name := plan.column("reward"):
        values = result_values(cells, name, missing, is_paid)
        if missing == "unknown":
            columns["observed"], values = ~np.isnan(values), np.nan_to_num(values)
        columns["reward"] = values
    for name in plan.columns("outcomes"):
        columns[OUTCOME + name] = result_values(cells, name, missing, is_paid)
    if name := plan.column("cost"):
        columns["cost"] = result_values(cells, name, "zero", is_paid)
    if name := plan.column("discount"):
        values = to_numpy(cells.numbers(name))
        cells.finite(name, values, needed=is_paid)
        cells.check(name, (values < 0) | (values > 1), "is not a discount in 0..1")
        columns["discount"] = np.nan_to_num(values, nan=1.0)
    return {name: pa.array(values) for name, values in columns.items()}


def _sampling_columns(cells: Cells, plan: Plan, is_decision: Column) -> dict[str, pa.Array]:
    """How a decision came to be made and to be in the log, and the id that its rewards carry."""
    columns = {}
    if name := plan.column("weight"):
        weights = to_numpy(cells.numbers(name))
        cells.finite(name, weights, needed=is_decision)
        fix = "A weight says how many rows this one stands for."
        cells.check(name, weights <= 0, "is not a weight above 0", fix)
        columns["weight"] = pa.array(np.nan_to_num(weights, nan=1.0))
    if name := plan.column("propensity"):
        columns["propensity"] = pa.array(to_numpy(cells.numbers(name)))
    elif name := plan.column("log_propensity"):
        logs = to_numpy(cells.numbers(name))
        cells.check(name, np.isinf(logs), "is not the log of a probability")
        columns["propensity"] = pa.array(np.exp(np.clip(logs, -700, 700)))
    if plan.options.rewards and (name := plan.column("decision_id")):
        columns["decision_id"] = key_column(cells, [name], as_number=False)
    return columns


def feature_columns(cells: Cells, plan: Plan) -> dict[str, pa.Array]:
    return {
        FEATURE + x.feature.name: feature_column(cells, x.column, x, plan.is_ragged)
        for x in plan.features
    }


def _is_present(raw: pa.Array) -> pa.Array:
    if is_list(raw.type):
        return pa.array(list_lengths(raw) > 0)
    return pc.invert(raw.is_null(nan_is_null=True))


def _extra(cells: Cells, name: str, plan: Plan) -> pa.Array:
    found = plan.profile.columns[name]
    is_full = found.present == plan.profile.rows and not found.seen["marker"]
    if found.kind == "list" and not found.types & {"text", "time"} and max(found.widths):
        dtype = np.float32 if found.types == {"float32"} else np.float64
        return to_lists(cells.vectors(name, max(found.widths), dtype, ragged=True))
    if found.kind == "time":
        return cells.times(name)
    if found.kind == "boolean":
        return cells.flags(name) if is_full else cells.flags(name).cast(pa.float64())
    if found.kind in ("list", "other"):
        cells.check(
            name,
            cells.raw(name).is_valid(),
            "cannot be carried along",
            "Extras hold numbers, text, times or vectors.",
        )
    if found.is_integer and is_full:
        return cells.numbers(name, pa.int64())
    if found.kind == "text":
        return cells.text(name)
    if found.types == {"whole"} and is_full:
        return cells.numbers(name, pa.uint64())
    return cells.numbers(name, pa.float32() if found.types == {"float32"} else pa.float64())


def _unused(cells: Cells, name: str) -> pa.Array:
    """Nobody asked for this column, so cells that cannot be read are no error."""
    kind = cells.profile.columns[name].kind
    try:
        if kind == "text":
            return by_distinct(cells.text(name), lambda x: pa.array(hash_values(x))).fill_null(0)
        return cells.times(name) if kind == "time" else cells.numbers(name)
    except LogError:
        return pa.nulls(cells.rows, TIME if kind == "time" else pa.float64())


def _hash_columns(cells: Cells, plan: Plan) -> dict[str, pa.Array]:
    def hashed(names: Iterable[str]) -> pa.Array:
        raw = {name: cells.raw(name) for name in names}
        # As text, so that a file may hold as numbers what another holds as text.
        plain = {
            k: v.cast(pa.string()) if pa.types.is_integer(v.type) or v.type == pa.null() else v
            for k, v in raw.items()
        }
        return pa.array(hash_rows(pa.table(plain), plain, exact=True))

    columns = {}
    rest = [*plan.unused, *plan.columns("decision_id"), *plan.profile.names.leaves(STEP)]
    if plan.keyed and plan.column("time") and rest:
        columns["rest"] = hashed(rest)
    if (once := plan.profile.once_per) and plan.profile.columns.keys() >= set(once):
        columns["once"] = hashed(once)
    for role, name in (("key_hash", KEY_HASH), ("identity", IDENTITY)):
        if name in plan.profile.columns:
            columns[role] = cells.raw(name).cast(pa.uint64())
    return columns
