"""One action table from those of several periods, in which actions come, go and change."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from backtrail.episodes.action_table import ActionTable
from backtrail.episodes.hashing import Hashes, hash_text, mix
from backtrail.episodes.store import Column
from backtrail.spec import Feature, Label, LogError, spell


def digests(table: ActionTable) -> Hashes:
    """Equal for rows, of any table, that have the same id and the same values."""
    hashes = hash_text(map(spell, table.ids))
    features = sorted(table.features, key=lambda feature: feature.name)
    for feature, salt in zip(features, hash_text(x.name for x in features), strict=True):
        values = table.columns[feature.name]
        if feature.kind == "category":
            values = np.append(hash_text(feature.categories), np.uint64(0))[values]
        else:
            # In 32 bits, since one of two tables may have passed through them.
            values = (np.where(np.isnan(values), np.nan, values) + 0.0).astype(np.float32)
            values = values.view(np.uint32).reshape(len(table), -1)
            values = mix(values, np.arange(values.shape[1])).sum(axis=1, dtype=np.uint64)
        hashes = mix(hashes, mix(values, salt))
    return hashes


def merge_tables(
    tables: Sequence[ActionTable], lists_all: bool = True
) -> tuple[ActionTable, list[Column]]:
    """A row for each description that an action has had, and where each table's rows are in it.

    The newest table comes last. Its columns count, and it alone says which actions are listed,
    unless it need not `lists_all`. An action's newest description has its id as its label.
    """
    features = _merged_features(tables)
    newest = tables[-1]
    parts = [_with_features(table, features, newest) for table in tables]
    ids = [label for part in parts for label in part.ids]
    columns = {x.name: np.concatenate([part.columns[x.name] for part in parts]) for x in features}
    every = ActionTable.of(newest.key, ids, features, columns, newest.unused)
    period = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    listed = np.concatenate([part.listed for part in parts])
    has_own_label = np.array(
        [a == b for x in parts for a, b in zip(x.ids, x.labels, strict=True)], bool
    )
    _, firsts, of_row = np.unique(digests(every), return_index=True, return_inverse=True)
    kept = np.sort(firsts)
    of_row = np.searchsorted(kept, firsts[of_row])

    by_age = np.lexsort((has_own_label, listed, period)).tolist()
    latest = {spell(ids[row]): row for row in by_age}
    labels: list[Label] = []
    is_listed, earlier = np.zeros(len(kept), bool), Counter[str]()
    for place, row in enumerate(kept.tolist()):
        name = spell(ids[row])
        if of_row[last := latest[name]] == place:
            labels.append(ids[last])
            is_listed[place] = listed[last] and (period[last] == len(parts) - 1 or not lists_all)
            continue
        earlier[name] += 1
        while f"{name}@{earlier[name]}" in latest:
            earlier[name] += 1
        labels.append(f"{name}@{earlier[name]}")
    merged = replace(
        every,
        labels=tuple(labels),
        ids=tuple(ids[latest[spell(ids[row])]] for row in kept),
        columns={name: values[kept] for name, values in columns.items()},
        listed=is_listed,
    )
    return merged, np.split(of_row, np.cumsum([len(part) for part in parts])[:-1])


def _merged_features(tables: Sequence[ActionTable]) -> list[Feature]:
    features = []
    for feature in tables[-1].features:
        same = [x for table in tables for x in table.features if x.name == feature.name]
        if odd := next(
            (x for x in same if (x.kind, x.shape) != (feature.kind, feature.shape)), None
        ):
            raise LogError(
                f"The action tables disagree on the column {feature.name!r}: it is {_kind(odd)} in an "
                f"earlier one, and {_kind(feature)} in the newest. Give the new column another name."
            )
        categories = dict.fromkeys(name for x in (feature, *same) for name in x.categories)
        features.append(feature.model_copy(update={"categories": tuple(categories)}))
    return features


def _kind(feature: Feature) -> str:
    return f"a {feature.kind}" + (f" of {feature.size}" if feature.shape else "")


def _with_features(
    table: ActionTable, features: Sequence[Feature], newest: ActionTable
) -> ActionTable:
    """A column that came later is taken to have held what it holds now."""
    own = {feature.name: feature for feature in table.features}
    columns: dict[str, Any] = {}
    later = None
    for feature in features:
        if feature.name not in own:
            later = later or newest.describing(table.ids)
            columns[feature.name] = later.columns[feature.name]
        elif feature.kind == "category":
            place_of = {name: place for place, name in enumerate(feature.categories)}
            places = [*(place_of[name] for name in own[feature.name].categories), -1]
            columns[feature.name] = np.array(places, np.int32)[table.columns[feature.name]]
        else:
            columns[feature.name] = table.columns[feature.name]
    return replace(table, features=tuple(features), columns=columns)
