"""Rows as they stand in a table, not as episodes: to act on them, or to file them away by time."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import ActionTable, Allowed, Column
from backtrail.logs import ingest
from backtrail.logs.ingest import InputBatch, Plan, Profile, Request, typed
from backtrail.logs.ingest.actions import action_values
from backtrail.logs.ingest.allowed import allowed_at, allowed_column
from backtrail.logs.ingest.cells import Cells
from backtrail.logs.ingest.cutting import mark_rows
from backtrail.logs.ingest.inputs import joined_batches, with_partitions
from backtrail.logs.ingest.names import ColumnNames, fold, match
from backtrail.logs.ingest.ordering import order_rows
from backtrail.logs.ingest.placing import place_columns, time_column
from backtrail.logs.ingest.profile import BY_POLICY
from backtrail.logs.ingest.survey import time_numbers
from backtrail.logs.ingest.time_units import in_ticks, seconds_per_tick
from backtrail.spec import DiscreteActions, Feature, LogError, LogSpec, ReadOptions, warn
from backtrail.tables.arrays import (
    feature_values,
    is_untyped,
    side_by_side,
    spelled,
    table_of,
    text_array,
    to_numpy,
    untyped_field,
    whole,
)
from backtrail.tables.details import with_details
from backtrail.tables.format import Content
from backtrail.tables.numbers import quick_cast


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Every array is in the input's order."""

    spelled: pa.Table
    """The input as it came. A CSV file's cells are all text."""
    profile: Profile = field(repr=False)
    options: ReadOptions
    """The roles that it has, under its own spellings."""
    columns: dict[str, Column] = field(default_factory=dict)
    features: tuple[Feature, ...] = ()
    allowed: Allowed | None = None
    """A mask over the policy's labels."""
    action_table: ActionTable | None = None
    """One that came with the rows. `allowed` and `action` are then among its labels."""
    agent: Column | None = None
    action: Column | None = None
    """As `Episodes` would hold it under the policy's spec: -1 or NaN where missing or unknown."""
    reward: Column | None = None
    order: Column | None = None
    """The rows in episode order, if the table says which belong together."""
    offsets: Column | None = None
    """Where in `order` each episode starts, and then the number of rows."""

    @property
    def rows(self) -> int:
        return int(self.spelled.num_rows)

    @cached_property
    def table(self) -> pa.Table:
        """The input, with a CSV file's plain numbers as numbers. All else keeps its spelling."""
        columns = list(zip(self.spelled.schema, self.spelled.columns, strict=True))
        for place, (column, cells) in enumerate(columns):
            found = self.profile.columns.get(self.profile.names.find(column.name) or "")
            if not (is_untyped(column) and found and (found.is_integer or found.kind == "number")):
                continue
            kind = pa.int64() if found.is_integer else pa.float64()
            has_commas = any("," in marks for marks in found.decimals.values())
            if not has_commas and (numbers := quick_cast(cells, kind)) is not None:
                columns[place] = pa.field(column.name, kind), numbers
        return table_of(columns)


def read_rows(
    source: Any,
    options: ReadOptions,
    spec: LogSpec,
    given: ReadOptions | None = None,
    filesystem: Any = None,
    known_actions: ActionTable | None = None,
) -> Rows:
    """Read rows for a policy that remembers `options`. They need only its features."""
    own = ReadOptions.parse(
        {"storage_option": options.storage_option} | (given.given() if given else {})
    )
    remembered = {k: v for k, v in options.given().items() if k not in ("rewards", "step_type")}
    request = Request(
        options=own,
        remembered=ReadOptions.parse(remembered),
        spec=spec,
        filesystem=filesystem,
        known_actions=known_actions,
        only_features=True,
    )
    originals: list[pa.Table] = []
    profile, batches = _scan(source, request, originals)
    if not profile.rows and (empty := _header_only(originals, profile, request, spec)):
        return empty
    if profile.rows != sum(table.num_rows for table in originals):
        raise LogError(
            f"{profile.where} has a row for each episode. Make it a row for each step first, with "
            "`backtrail convert --to parquet`."
        )
    plan = ingest.make_plan(request, profile)
    brought = plan.catalogue.table if known_actions and profile.action_tables else None
    if brought:
        spec = spec.model_copy(update={"actions": DiscreteActions(labels=brought.labels)})
    with side_by_side(profile.rows) as pool:
        table = pa.concat_tables(
            pool.map(lambda x: _typed(Cells(x, profile, plan.settings), plan), batches)
        )
        columns = dict(pool.map(lambda x: _feature(x.feature, table), plan.features))
    names = table.column_names
    action = allowed = None
    if any(name.startswith(typed.ACTION) for name in names):
        action = action_values(table, spec.actions)
    if {"allowed", "offer"}.intersection(names) and isinstance(spec.actions, DiscreteActions):
        allowed = _allowed(table, plan, spec.actions)
    order, offsets = _episode_order(table, plan) if not plan.is_bandit else (None, None)
    return Rows(
        spelled=_joined(originals),
        profile=profile,
        options=plan.options,
        columns={feature.name: values for feature, values in columns.items()},
        features=tuple(columns),
        allowed=allowed,
        action_table=brought,
        agent=text_array(table["agent"]) if "agent" in names else None,
        action=action,
        reward=to_numpy(table["reward"]) if "reward" in names else None,
        order=order,
        offsets=offsets,
    )


def raw_rows(
    source: Any, options: ReadOptions, filesystem: Any = None
) -> tuple[pa.Table, Column | None]:
    """A log's rows in file order, and their times in UTC if it has clock times.

    Written to Parquet, whole or in part, the table reads as the source would. Only its time column
    is settled here, since a part of it may no longer show whether the day or the month comes first.
    """
    request = Request(options=options, filesystem=filesystem, only_features=True)
    profile, batches = _scan(source, request, [])
    plan = ingest.make_plan(request, profile)
    tables, times = [plan.catalogue.applied(x.table, x.source, plan.options) for x in batches], None
    if name := plan.column("time"):
        every = [Cells(batch, profile, plan.settings) for batch in batches]
        columns = [time_column(cells, name, plan.has_clock) for cells in every]
        times = to_numpy(pa.chunked_array(columns))
        if plan.has_clock:
            for place, (table, column) in enumerate(zip(tables, columns, strict=True)):
                own = match(name, table.column_names)
                zoned = column.view(pa.timestamp("us", "UTC"))
                tables[place] = table.set_column(table.column_names.index(own), own, zoned)
        elif tick := seconds_per_tick(float(times.max()), False, plan.settings):
            times = np.round(times * (tick * 1e6)).astype(np.int64).view("datetime64[us]")
        else:
            times = None
    roles = {k: v for k, v in profile.roles.items() if k != BY_POLICY}
    if profile.by_policy >= profile.sources.keys():
        roles[BY_POLICY] = True
    rows = plan.catalogue.marked(_joined(tables).replace_schema_metadata())
    kept = {name: getattr(profile, name) for name in ("shapes", "once_per", "is_sparse")}
    return with_details(rows, roles=roles, **kept), times


def _scan(
    source: Any, request: Request, originals: list[pa.Table]
) -> tuple[Profile, list[InputBatch]]:
    """`originals` gains the tables as they came or, if none has a row, their headers."""
    listing = ingest.list_inputs(source, request)
    headers: list[pa.Table] = []

    def keeping(input: ingest.Input) -> ingest.Input:
        def read(options: ReadOptions) -> Content:
            content = input.read(options)
            content.wanted = request.wanted
            batches = list(content.batches)
            content.batches = tables = list(joined_batches(batches))
            originals.extend(with_partitions(table, input) for table in tables)
            headers.extend(pa.table(batch) for batch in batches[:1] if not tables)
            return content

        return replace(input, read=read)

    profile = Profile()
    batches = list(profile.scan(map(keeping, listing.inputs), request))
    if not originals:
        originals += headers
    for warning in listing.warnings + profile.warnings:
        warn(warning)
    return profile, batches


def _header_only(
    headers: list[pa.Table], profile: Profile, request: Request, spec: LogSpec
) -> Rows | None:
    """A day without rows is no error. A lone line is a header only if it names a feature."""
    wanted = request.options.features or [
        feature.name.partition(".")[0] for feature in spec.features
    ]
    names = [name for header in headers for name in header.column_names]
    if not names or (wanted and not any(map(ColumnNames(names).find, wanted))):
        return None
    return Rows(spelled=_joined(headers), profile=profile, options=request.options)


def _typed(cells: Cells, plan: Plan) -> pa.Table:
    columns = place_columns(cells, plan) | typed.feature_columns(cells, plan)
    columns |= typed.action_columns(cells, plan, needed=np.zeros(cells.rows, bool))
    if name := plan.column("reward"):
        columns["reward"] = cells.numbers(name)
    if plan.columns("allowed"):
        columns["allowed"] = allowed_column(cells, plan, "allowed")
    if len(plan.catalogue.offers):
        columns["offer"] = plan.catalogue.offer_column(cells.batch.table, cells.batch.source)
    return pa.table(columns)


def _feature(feature: Feature, table: pa.Table) -> tuple[Feature, Column]:
    """With the categories that these rows have."""
    column = table[typed.FEATURE + feature.name]
    if feature.kind != "category":
        return feature, feature_values(column, feature)
    encoded = whole(column.dictionary_encode())
    met = tuple(encoded.dictionary.to_pylist())
    return feature.model_copy(update={"categories": met}), to_numpy(encoded.indices, -1)


def _allowed(table: pa.Table, plan: Plan, actions: DiscreteActions) -> Allowed:
    column = plan.options.allowed or ""
    origins = to_numpy(table["origin"])
    if plan.is_mask("allowed"):
        lengths = to_numpy(pc.list_value_length(table["allowed"]), actions.size)
        wrong = lengths > actions.size if plan.column("agent") else lengths != actions.size
        if wrong.any():
            plan.refuse(
                origins[wrong],
                column,
                f"a mask needs one flag for each of the policy's {actions.size} actions",
            )
    mask = allowed_at(table, np.arange(table.num_rows), actions.labels, plan)
    assert mask is not None
    if (empty := ~mask.any(axis=1)).any():
        plan.refuse(
            origins[empty],
            column,
            "none of the policy's actions is allowed",
            f"They are: {list(actions.labels[:40])}.",
        )
    return mask


def _episode_order(table: pa.Table, plan: Plan) -> tuple[Column, Column]:
    by_time = bool(plan.column("time")) and (plan.keyed or plan.has_clock)
    order = order_rows(table, plan, by_time, Counter(), keep_repeats=True)
    closes = mark_rows(table, order, is_bandit=False, keyed=plan.keyed).closes
    if plan.options.idle and by_time:
        times = time_numbers(table)[order.rows]
        tick = seconds_per_tick(float(times.max()), plan.has_clock, plan.settings)
        closes[:-1] |= np.diff(times) >= in_ticks(plan.options.idle, "--idle", tick, plan.has_clock)
    return order.rows, np.concatenate([[0], np.flatnonzero(closes) + 1])


def _joined(tables: list[pa.Table]) -> pa.Table:
    """One table, in which a column is text if files disagree on its type."""
    names: dict[str, list[int]] = {}
    for place, table in enumerate(tables):
        others = {fold(name): name for name in names.keys() - table.column_names}
        own = [x if x in names else others.get(fold(x), x) for x in table.column_names]
        for name in own:
            names.setdefault(name, []).append(place)
        schema = pa.schema(old.with_name(name) for old, name in zip(table.schema, own, strict=True))
        tables[place] = pa.Table.from_arrays(table.columns, schema=schema)
    for name, having in names.items():
        try:
            schemas = [pa.schema([tables[place].schema.field(name)]) for place in having]
            pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException:
            for place in having:
                tables[place] = _as_text(tables[place], name)
    return pa.concat_tables(tables, promote_options="permissive")


def _as_text(table: pa.Table, name: str) -> pa.Table:
    try:
        text = spelled(whole(table[name]))
    except pa.ArrowException:
        raise LogError(
            f"The column {name!r} holds lists or dicts in some files, and not in others."
        ) from None
    return table.set_column(table.column_names.index(name), untyped_field(name), text)
