"""A log's actions as a whole: one table from all that describe them, and the sets that rows share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import ActionTable, Column
from backtrail.episodes.history import merge_tables
from backtrail.logs.ingest.action_table import ActionRows, conformed
from backtrail.logs.ingest.inputs import Request
from backtrail.logs.ingest.names import ColumnNames
from backtrail.logs.ingest.profile import Profile
from backtrail.logs.ingest.roles import KINDS
from backtrail.spec import LogError, ReadOptions, spell
from backtrail.spec.limits import MAX_LABELS
from backtrail.tables.arrays import is_list, label_array, list_lengths, spelled, whole, with_lengths
from backtrail.tables.details import with_details
from backtrail.tables.format import OFFER


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    table: ActionTable | None = None
    renames: Mapping[int, tuple[pa.Array, pa.Array]] = field(default_factory=dict)
    """For each input that calls some actions otherwise: its labels, and those of `table`."""
    offers: pa.Array = field(default_factory=lambda: pa.array([], pa.large_list(pa.string())))
    """Lists of labels that many rows allow."""
    first_offers: Mapping[int, int] = field(default_factory=dict)
    """Where each input's own offers start."""
    whole_offers: Mapping[int, int] = field(default_factory=dict)
    """For each input that knows only some of the actions, the offer of all those."""

    def renamed(self, labels: pa.Array, source: int) -> pa.Array:
        if source not in self.renames:
            return labels
        own, common = self.renames[source]
        return pc.coalesce(common.take(pc.index_in(labels, own)), labels)

    def ids_of(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        """Labels depend on which periods are read together, so rows are known by ids instead."""
        if not self.table or labels.type != pa.string():
            return labels
        return label_array(self.table.ids).take(pc.index_in(labels, _texts(self.table)))

    def offer_column(self, rows: pa.Table, source: int) -> pa.Array:
        own = whole(rows[OFFER]) if OFFER in rows.column_names else pa.nulls(rows.num_rows)
        offers = pc.add(own.cast(pa.int64()), self.first_offers.get(source, 0))
        return offers.fill_null(pa.scalar(self.whole_offers.get(source), pa.int64()))

    def applied(self, rows: pa.Table, source: int, options: ReadOptions) -> pa.Table:
        """One input's raw rows, with the labels and offers of the whole log."""
        names = rows.column_names
        for name in {*options.action, options.allowed}.intersection(names) if self.renames else ():
            column = whole(rows[name])
            if is_list(column.type):
                labels = self.renamed(spelled(column.flatten()), source)
                column = with_lengths(labels, list_lengths(column), column.is_null())
            else:
                column = self.renamed(spelled(column), source)
            rows = rows.set_column(names.index(name), name, column)
        if not len(self.offers):
            return rows
        offers = self.offer_column(rows, source)
        return rows.drop_columns([OFFER] if OFFER in names else []).append_column(OFFER, offers)

    def marked(self, rows: pa.Table) -> pa.Table:
        """Raw rows that carry this catalogue, also once they are written to Parquet."""
        return with_details(rows, action_table=self.table, offers=[x.values for x in self.offers])


def scan_action_table(
    request: Request, profile: Profile
) -> tuple[Request, Request, ActionRows | None]:
    """The request for the log and that for the action table, since options may name columns of both."""
    options, rows = request.options, None
    ignored = [name for name in options.ignore if not profile.names.find(name)]
    for_table = replace(request, options=options.replace(ignore=ignored))
    columns = [name for table in profile.action_tables.values() for name in table.columns]
    if options.action_table and not request.only_features:
        rows = ActionRows(
            options.action_table if request.action_table is None else request.action_table,
            for_table,
        )
        columns += rows.profile.columns
    of_actions = ColumnNames(columns)
    for_log = {
        option: [x for x in names if profile.names.find(x) or not of_actions.find(x)]
        for option in ("ignore", *KINDS)
        if (names := getattr(options, option))
    }
    return replace(request, options=options.replace(**for_log)), for_table, rows


def plan_catalogue(
    request: Request, key: str, profile: Profile, given: ActionRows | None, warnings: list[str]
) -> Catalogue:
    """Rows keep the descriptions that their input brings. A table that is given is the newest."""
    known, brought = request.known_actions, profile.action_tables
    newest = given.table(key, known, warnings) if given else None
    if not brought:
        return _catalogue(
            _replaced(known, newest) if known and newest else newest or known, {}, profile
        )
    tables = list(dict.fromkeys(brought.values()))
    described = [_without(table, request.options.ignore) for table in tables]
    if profile.is_sparse:
        described = _with_zeros(described, known)
    table, rows = merge_tables(described, lists_all=not profile.is_sparse)
    is_one = all(len(found) == len(table) for found in rows) and table.ids == table.labels
    if newest and is_one and set(profile.formats) == {"store"}:
        # A store of one period is only a quicker copy of its logs, so its table can be replaced.
        return _catalogue(_replaced(table, newest), {}, profile)
    if newest:
        table, (moved, _) = merge_tables([table, newest])
        rows = [moved[found] for found in rows]
    elif known:
        table = conformed(table, known, profile.where, warnings)
    _check_size(table, profile)
    return _catalogue(replace(table, key=key), dict(zip(tables, rows, strict=True)), profile)


def _catalogue(
    table: ActionTable | None, places: Mapping[ActionTable, Column], profile: Profile
) -> Catalogue:
    """`places` says where in `table` the rows are of those that the inputs brought."""
    common = _texts(table) if table and places else pa.array([], pa.string())
    offers: list[pa.Array] = []
    renames, whole_offers, first_offers = {}, {}, {}
    for own, found in places.items():
        if not (labels := _texts(own)).equals(common.take(found)):
            renames[own] = labels, common.take(found)
        if len(np.unique(found)) < len(common):
            whole_offers[own] = len(offers)
            offers.append(common.take(found))

    def by_input(values: Mapping[ActionTable, Any]) -> dict[int, Any]:
        return {at: values[own] for at, own in profile.action_tables.items() if own in values}

    catalogue = Catalogue(
        table=table, renames=by_input(renames), whole_offers=by_input(whole_offers)
    )
    for source, own_offers in profile.offers.items():
        first_offers[source] = len(offers)
        offers += [catalogue.renamed(offer, source) for offer in own_offers]
    if not offers:
        return catalogue
    lists = with_lengths(pa.concat_arrays(offers), np.array([len(offer) for offer in offers]))
    return replace(catalogue, offers=lists, first_offers=first_offers)


def _replaced(older: ActionTable, newest: ActionTable) -> ActionTable:
    """The newest table, and the older one's rows for the actions that it has dropped."""
    gone = [older.labels[at] for at in np.flatnonzero(newest.places(older.labels) < 0)]
    return merge_tables([older.describing(gone), newest])[0] if gone else newest


def _without(table: ActionTable, ignored: Sequence[str]) -> ActionTable:
    names = ColumnNames(table.columns)
    dropped = names.leaves(*filter(None, map(names.find, ignored)))
    return replace(table, features=tuple(x for x in table.features if x.name not in dropped))


def _with_zeros(tables: list[ActionTable], known: ActionTable | None) -> list[ActionTable]:
    """Sparse tables, each with the features of all."""
    every = {x.name: x for table in [*([known] if known else []), *tables] for x in table.features}
    filled = []
    for table in tables:
        lacking = [x for x in every.values() if x.name not in table.columns]
        zeros = {
            x.name: np.full(len(table), -1, np.int32)
            if x.kind == "category"
            else np.zeros(len(table), np.float32)
            for x in lacking
        }
        filled.append(
            replace(table, features=(*table.features, *lacking), columns={**table.columns, **zeros})
        )
    return filled


def _texts(table: ActionTable) -> pa.Array:
    return pa.array(map(spell, table.labels), pa.string())


def _check_size(table: ActionTable, profile: Profile) -> None:
    if len(table) > MAX_LABELS:
        raise LogError(
            f"{profile.where}: the actions have {len(table):,} different descriptions, and the limit "
            f"is {MAX_LABELS:,}. Read a shorter period, or round the features that change most often."
        )
