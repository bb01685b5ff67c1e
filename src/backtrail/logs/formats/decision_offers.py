"""The action tables in a decision log, as one table and each decision's place in it."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import ActionTable, Column
from backtrail.episodes.history import merge_tables
from backtrail.logs.formats.decision_content import logged_feature
from backtrail.logs.formats.decision_tables import is_upgraded
from backtrail.spec import Feature, spell
from backtrail.tables.arrays import feature_values, list_lengths, to_numpy, with_lengths

_USED = """
SELECT number, served, features, actions FROM offers JOIN (
    SELECT json_extract(content, '$.offer') AS number, max(time) AS latest FROM decisions
    WHERE time >= ? AND time < ? GROUP BY 1
) USING (number) ORDER BY latest
"""
_ACTIONS = "SELECT content FROM json_each(?) JOIN actions ON digest = value ORDER BY key"


class Offers:
    """Of the decisions in one period. `shared` gains the sets that many of them allow."""

    def __init__(self, database: sqlite3.Connection, since: int, until: int) -> None:
        self.table: ActionTable | None = None
        self.shared: list[pa.Array] = []
        self._places: dict[tuple[int, int | None], int] = {}
        self._database = database
        if is_upgraded(database):
            self._read_table(since, until)

    def _read_table(self, since: int, until: int) -> None:
        """Actions are still listed if they are in the last table served, or came with a request."""
        by_kinds: dict[str, dict[int, int]] = {}
        served, requested = list[int](), set[int]()
        used = self._database.execute(_USED, (since, until))
        for age, (_, is_served, kinds, actions) in enumerate(used):
            digests = np.frombuffer(actions, "<i8").tolist()
            by_kinds[kinds] = ages = by_kinds.pop(kinds, {})
            ages.update(dict.fromkeys(digests, age))
            served = digests if is_served else served
            requested.update(() if is_served else digests)
        if not by_kinds:
            return
        in_order = {kinds: sorted(ages, key=ages.__getitem__) for kinds, ages in by_kinds.items()}
        tables = [self._described(kinds, digests) for kinds, digests in in_order.items()]
        table, places = merge_tables(tables, lists_all=False)
        digests = np.array([digest for some in in_order.values() for digest in some], np.int64)
        order = np.argsort(digests)
        self._digests, self._rows = digests[order], np.concatenate(places)[order]
        self._labels = pa.array(map(spell, table.labels), pa.string())
        self._ids = pa.array(map(spell, table.ids), pa.string())
        current = self._ids.take(self._rows_of(np.array([*served, *requested], np.int64)))
        self.table = replace(table, listed=table.listed & to_numpy(pc.is_in(self._ids, current)))

    def _described(self, kinds: str, digests: list[int]) -> ActionTable:
        rows = [
            json.loads(row) for (row,) in self._database.execute(_ACTIONS, [json.dumps(digests)])
        ]
        if len(rows) < len(digests):
            raise ValueError("an action's description is lost")
        features, columns = [], {}
        for feature in map(Feature.model_validate, json.loads(kinds)):
            values = logged_feature(feature, rows)
            if feature.kind == "category":
                met = sorted(pc.unique(values).drop_null().to_pylist())
                feature = feature.model_copy(update={"categories": tuple(met)})
            elif feature.shape:
                values = values.cast(pa.list_(pa.float64(), feature.size))
            else:
                values = values.cast(pa.float64())
            features.append(feature)
            columns[feature.name] = feature_values(values, feature)
        return ActionTable.of("action", [row["id"] for row in rows], features, columns)

    def _rows_of(self, digests: Column) -> Column:
        return np.asarray(self._rows[np.searchsorted(self._digests, digests)])

    def resolve(
        self,
        numbers: pa.Array,
        actions: pa.Array,
        allowed: pa.Array,
        policy: int,
        labels: Sequence[Any],
    ) -> tuple[pa.Array, pa.Array, pa.Array]:
        """The labels in `table` of the actions taken and of those allowed, and the shared sets.

        A decision without an offer chose among its policy's `labels`.
        """
        codes = to_numpy(numbers, -1)
        order = np.argsort(codes, kind="stable")
        found, starts = np.unique(codes[order], return_index=True)
        parts = []
        place: int | None
        for number, rows in zip(found.tolist(), np.split(order, starts[1:]), strict=True):
            taken, lists = actions.take(rows), allowed.take(rows).cast(pa.large_list(pa.string()))
            if number < 0:
                place = self._share((policy, None), pa.array(map(spell, labels), pa.string()))
            else:
                taken, lists, place = self._within(number, taken, lists)
            parts.append((taken, lists, pa.repeat(pa.scalar(place, pa.int64()), len(rows))))
        back = np.argsort(order)
        taken, lists, places = (pa.concat_arrays(x).take(back) for x in zip(*parts, strict=True))
        return taken, lists, places

    def _within(
        self, number: int, taken: pa.Array, lists: pa.Array
    ) -> tuple[pa.Array, pa.Array, int | None]:
        query = "SELECT served, actions FROM offers WHERE number = ?"
        is_served, actions = self._database.execute(query, [number]).fetchone()
        rows = self._rows_of(np.frombuffer(actions, "<i8"))
        ids, labels = self._ids.take(rows), self._labels.take(rows)
        taken = labels.take(pc.index_in(taken, ids))
        if lists.null_count < len(lists):
            own = labels.take(pc.index_in(lists.flatten(), ids))
            lists = with_lengths(own, list_lengths(lists), lists.is_null())
        if is_served or len(lists) > 1:
            return taken, lists, self._share((0, number), labels)
        return (
            taken,
            lists if lists[0].is_valid else with_lengths(labels, np.array([len(labels)])),
            None,
        )

    def _share(self, name: tuple[int, int | None], labels: pa.Array) -> int:
        if name not in self._places:
            self._places[name] = len(self.shared)
            self.shared.append(labels)
        return self._places[name]
