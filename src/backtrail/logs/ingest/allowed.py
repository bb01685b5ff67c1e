"""Allowed actions, from cells to the sets that `Episodes` holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.episodes.allowed import Allowed, allowed_of, either
from backtrail.logs.ingest.cells import Cells
from backtrail.logs.ingest.labels import label_places
from backtrail.logs.ingest.plan import Plan
from backtrail.tables.arrays import is_list, list_lengths, spelled, to_numpy, whole, with_lengths


def allowed_column(cells: Cells, plan: Plan, role: str) -> pa.Array:
    """Lists of flags, or of labels. A missing list allows every action."""
    names = plan.columns(role)
    if names != [getattr(plan.options, role)]:
        # A dict from label to flag.
        mask = np.stack([to_numpy(cells.flags(name), False) for name in names], axis=1)
        labels = pa.array([name.removeprefix(f"{getattr(plan.options, role)}.") for name in names])
        return with_lengths(labels.take(np.nonzero(mask)[1]), mask.sum(axis=1))
    lists, found = cells.raw(names[0]), plan.profile.columns[names[0]]
    if not is_list(lists.type):
        text = cells.text(names[0])
        # A set, as PostgreSQL and Python print one: {a,"b c"}.
        inner = pc.replace_substring_regex(text, r"""^\{["']?|["']?\}$|["']?(,)\s*["']?""", r"\1")
        text = pc.if_else(pc.starts_with(text, "{"), inner, text)
        lists = pc.split_pattern_regex(text, r"\s*[,;|]\s*")
    entries = lists.flatten()
    if plan.is_mask(role):
        entries = entries.cast(pa.bool_()).fill_null(False)
    elif found.types == {"whole"} and not plan.catalogue.renames:
        entries = entries.cast(pa.int64(), safe=False)
    else:
        entries = plan.catalogue.renamed(spelled(entries), cells.batch.source)
    return with_lengths(entries, list_lengths(lists), lists.is_null())


def allowed_sets(lists: pa.Array, labels: Sequence[Any]) -> Allowed:
    """A missing list allows everything, and unknown labels are passed over."""
    lengths, entries = list_lengths(lists), lists.flatten()
    if entries.type == pa.bool_():
        places = np.arange(len(entries)) - np.repeat(lengths.cumsum() - lengths, lengths)
        places = np.where(to_numpy(entries), places, -1)
    else:
        places = label_places([entries], labels)
    if not lists.null_count:
        return allowed_of(places, lengths, len(labels))
    everything = np.arange(len(labels), dtype=places.dtype)
    sets = allowed_of(np.append(places, everything), np.append(lengths, len(labels)), len(labels))
    return sets.take(np.where(to_numpy(lists.is_null()), len(lists), np.arange(len(lists))), axis=0)


def allowed_at(table: pa.Table, rows: Column, labels: Sequence[Any], plan: Plan) -> Allowed | None:
    """What these typed rows list, or else the set that they share with others."""
    names = table.column_names
    own = None
    if "allowed" in names:
        # Chunk by chunk, since the lists may be most of the table.
        chunks = [allowed_sets(chunk, labels) for chunk in table["allowed"].chunks]
        own = np.concatenate(chunks).take(rows, axis=0)
    if "offer" not in names:
        return own
    used, of_row = np.unique(to_numpy(table["offer"], -1)[rows], return_inverse=True)
    offers = plan.catalogue.offers.take(pa.array(used, mask=used < 0))
    shared = allowed_sets(offers, labels).take(of_row, axis=0)
    return (
        shared if own is None else either(to_numpy(table["allowed"].is_valid())[rows], own, shared)
    )


def allowed_after(
    table: pa.Table,
    rows: Column,
    following: Column,
    is_row: Column,
    labels: Sequence[Any],
    plan: Plan,
) -> Allowed | None:
    """As the rows `following` say, or else as before. Those that are no row have `next_allowed`."""
    if (allowed := allowed_at(table, rows, labels, plan)) is None:
        return None
    for name, chosen in (("allowed", is_row), ("next_allowed", ~is_row)):
        if name in table.column_names:
            lists = whole(table[name].take(following))
            stated = allowed_sets(lists, labels)
            known = chosen & to_numpy(lists.is_valid()) & stated.any(axis=1)
            allowed = either(known, stated, allowed)
    return allowed
