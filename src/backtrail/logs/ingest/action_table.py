"""The user's table of actions, read afresh or with the features of an earlier one."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import ActionTable
from backtrail.logs.ingest.cells import Cells
from backtrail.logs.ingest.feature_plan import (
    FeaturePlan,
    feature_column,
    plan_features,
)
from backtrail.logs.ingest.inputs import Request, is_location, list_inputs
from backtrail.logs.ingest.labels import label_type, typed_label
from backtrail.logs.ingest.names import match
from backtrail.logs.ingest.profile import Profile
from backtrail.logs.ingest.spaces import Declared
from backtrail.spec import Feature, Label, LogError, ReadOptions, spell, suggest, warn
from backtrail.spec.limits import MAX_LABELS
from backtrail.tables.arrays import feature_array, feature_values, label_array, whole
from backtrail.tables.options import TableOptions

_SHARED_WITH_LOG = {"decimal", "encoding", "keep_totals", "missing"}
"""The `--read-option`s that say how a team writes its files, rather than how one is laid out."""
_ROW_NUMBERS = re.compile(r"Unnamed: 0|__index_level_0__")
_FEW_CATEGORIES, _MANY_CATEGORIES = 10, 1_000
_KINDS = {"number": "numbers", "boolean": "flags", "category": "text", "vector": "lists"}


def read_action_table(
    source: Any,
    key: str | None = None,
    like: ActionTable | None = None,
    options: ReadOptions | None = None,
    filesystem: Any = None,
) -> ActionTable:
    """Read a file, a frame or a list of dicts that has one row for each action.

    Give the `key` column's name, or else the earlier table whose key and features this one must
    have. Categories keep the positions that they have there, and new ones follow.
    """
    warnings: list[str] = []
    request = Request(options=options or ReadOptions.parse({}), filesystem=filesystem)
    table = ActionRows(source, request).table(
        key or (like.key if like else "action"), like, warnings
    )
    for warning in warnings:
        warn(warning)
    return table


class ActionRows:
    """A table of actions whose columns are known, but have no kinds yet."""

    def __init__(self, source: Any, request: Request, name: str = "the action table") -> None:
        self.options = request.options
        habits = {
            name: value
            for name, value in self.options.read_option.items()
            if TableOptions.synonyms.get(name, name).replace("-", "_") in _SHARED_WITH_LOG
        }
        kept = {"read_option": habits, "storage_option": self.options.storage_option}
        own = Request(options=ReadOptions.parse(kept), filesystem=request.filesystem)
        source = columns_of(source.current()) if isinstance(source, ActionTable) else source
        listing = list_inputs(source, own)
        if not is_location(source):
            listing.inputs = [replace(listing.inputs[0], name=name)]
        self.profile = profile = Profile()
        batches = list(profile.scan(listing.inputs, own))
        if not batches:
            raise LogError(f"There are no actions in {', '.join(profile.empty[:5])}.")
        if profile.rows > MAX_LABELS:
            raise LogError(
                f"{profile.where} has {profile.rows:,} actions, and the limit is {MAX_LABELS:,}."
            )
        settings = TableOptions.of(own.options, strict=False)
        self.cells = [Cells(batch, profile, settings) for batch in batches]
        self.warnings = listing.warnings + profile.warnings

    def table(self, key: str, like: ActionTable | None, warnings: list[str]) -> ActionTable:
        profile = self.profile
        column = match(key, profile.columns) or (like and match(like.key, profile.columns))
        if not column:
            raise LogError(
                f"{profile.where}: no column {key!r}. An action table needs a column of that name, "
                f"as in the logs, to say which action each row is. "
                + suggest(key, profile.columns, "columns")
            )
        labels = self._labels(column)
        names = [x for x in profile.columns if x != column and not _ROW_NUMBERS.fullmatch(x)]
        notes: list[str] = []
        plans = self._known(names, like, notes) if like else self._fresh(names, notes)
        features, columns = [], {}
        for plan in plans:
            parts = [feature_column(cells, plan.column, plan, ragged=False) for cells in self.cells]
            values, feature = whole(pa.chunked_array(parts)), plan.feature
            if feature.kind == "category":
                met = set(pc.unique(values).drop_null().to_pylist())
                if not like and self._is_name(plan.column, len(met), notes):
                    continue
                new = sorted(met.difference(feature.categories))
                feature = feature.model_copy(update={"categories": (*feature.categories, *new)})
            features.append(feature)
            columns[feature.name] = feature_values(values, feature)
        if not features:
            notes.append("No column describes the actions, so it only says which ones there are.")
        warnings += self.warnings + [
            note
            if note.startswith(profile.where)
            else f"{profile.where}: {note[0].lower()}{note[1:]}"
            for note in notes
        ]
        unused = like.unused if like else [name for name in names if name not in columns]
        return ActionTable.of(key, labels, features, columns, unused)

    def _labels(self, column: str) -> list[Label]:
        kind = label_type(self.profile.columns[column], Declared(discrete=True), ())
        if pa.types.is_floating(kind) and self.profile.columns[column].types == {"text"}:
            # Codes such as 1.1 and 1.10 are one number, and two actions.
            texts = pa.chunked_array([cells.text(column) for cells in self.cells])
            numbers = pa.chunked_array([cells.labels(column, kind) for cells in self.cells])
            spellings = pc.unique(pc.replace_substring_regex(texts, r"\.0+$", ""))
            kind = pa.string() if len(spellings) > len(pc.unique(numbers)) else kind
        rows: dict[str, tuple[Cells, int]] = {}
        labels = []
        for cells in self.cells:
            keys = cells.labels(column, kind)
            if kind == pa.string():
                keys = pc.if_else(pc.equal(pc.utf8_trim_whitespace(keys), ""), None, keys)
            cells.require(column, keys, "action")
            for row, value in enumerate(keys.to_pylist()):
                labels.append(typed_label(value, kind))
                first, first_row = rows.setdefault(spell(labels[-1]), (cells, row))
                if len(rows) < len(labels):
                    file = self.profile.sources[first.batch.source]
                    other = "" if first.batch.source == cells.batch.source else f" of {file}"
                    problem = f"is also the key of row {first.batch.start + first_row + 1}{other}"
                    marked = np.arange(cells.rows) == row
                    cells.refuse(column, marked, problem, "Keep one row for each action.")
        return labels

    def _fresh(self, names: list[str], notes: list[str]) -> Sequence[FeaturePlan]:
        ignored, usable = self._named("ignore"), []
        for name in names:
            found = self.profile.columns[name]
            if name in ignored:
                continue
            if found.kind == "time":
                notes.append(
                    f"The column {name!r} holds times, and is not taken as a feature. If an "
                    "action's age matters, give it as a number."
                )
            elif (
                found.kind == "list"
                and found.types == {"byte"}
                and len(self.profile.shapes.get(name, ())) > 1
            ):
                notes.append(f"The column {name!r} holds pixels, and is not taken as a feature.")
            else:
                usable.append(name)
        kinds = {role: self._named(role) for role in ("categories", "numbers")}
        options = ReadOptions.parse({"features": usable, **kinds})
        return plan_features(Request(options=ReadOptions.parse({})), options, self.profile, notes)

    def _named(self, option: str) -> list[str]:
        names = self.profile.names
        return names.leaves(*filter(None, map(names.find, getattr(self.options, option))))

    def _is_name(self, column: str, distinct: int, notes: list[str]) -> bool:
        """Text that hardly repeats, such as a title, says nothing about any other action."""
        present = self.profile.columns[column].present
        share = 0.5 if distinct > _MANY_CATEGORIES else 0.8
        if distinct <= max(_FEW_CATEGORIES, share * present) or column in self._named("categories"):
            return False
        quoted = shlex.quote(column)
        notes[:] = [note for note in notes if repr(column) not in note]
        notes.append(
            f"The column {column!r} has {distinct:,} different values in {present:,} rows, like a "
            f"title or an id, and is not taken as a feature. Confirm with --ignore {quoted}, or "
            f"keep it with --categories {quoted}."
        )
        return True

    def _known(self, names: list[str], like: ActionTable, notes: list[str]) -> list[FeaturePlan]:
        plans = []
        for feature in like.features:
            if not (name := match(feature.name, names)):
                raise LogError(
                    f"{self.profile.where}: no column {feature.name!r}, which describes the "
                    "policy's actions. Add it, or train again with this table. "
                    + suggest(feature.name, self.profile.columns, "columns")
                )
            self._check_kind(name, feature, notes)
            plans.append(FeaturePlan(feature, name, None, like.columns[feature.name].dtype.type))
        taken = {plan.column for plan in plans}.union(self._named("ignore"))
        if added := [x for x in names if x not in taken and not match(x, like.unused)]:
            notes.append(
                f"The policy has not learned from {', '.join(map(repr, added))}, so it takes no "
                "account of that until it is trained with this table."
            )
        return plans

    def _check_kind(self, name: str, feature: Feature, notes: list[str]) -> None:
        """Single cells of the wrong kind are refused as they are read."""
        found = self.profile.columns[name]
        if found.kind == "empty":
            notes.append(f"The column {name!r} is empty, so every action counts as lacking it.")
            return
        if feature.kind == "category":
            were_numbers = any(any(map(str.isdigit, text)) for text in feature.categories)
            has_changed = found.kind == "list" or (found.kind == "number" and not were_numbers)
        else:
            has_changed = found.kind == "time" or (found.kind == "list") != bool(feature.shape)
        if has_changed:
            now = {"list": "lists", "time": "times", "text": "text"}.get(found.kind, "numbers")
            raise LogError(
                f"{self.profile.where}: the column {name!r} holds {now}, but held "
                f"{_KINDS[feature.kind]} when the policy was trained. Write it as before, or train "
                "again with this table."
            )


def conformed(table: ActionTable, like: ActionTable, name: str, warnings: list[str]) -> ActionTable:
    """A table that came with some logs, with the features of a policy's."""
    rows = ActionRows(
        columns_of(table), Request(options=ReadOptions.parse({})), f"the actions in {name}"
    )
    read = rows.table(table.key, like, warnings)
    return replace(table, features=read.features, columns=read.columns)


def columns_of(table: ActionTable) -> pa.Table:
    """The table as a user would write it."""
    described = {x.name: feature_array(x, table.columns[x.name]) for x in table.features}
    return pa.table({table.key: label_array(table.labels), **described})
