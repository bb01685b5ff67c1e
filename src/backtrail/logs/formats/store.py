"""Episode stores as plain rows: for joining several, or reading one again under other options.

One store by itself opens far more quickly, as a `store.Store`.
"""

from collections.abc import Iterable, Iterator
from os.path import dirname
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import ActionTable, AllowedSets, Column
from backtrail.logs.store.allowed import set_slots, stored_allowed
from backtrail.logs.store.layout import ACTION, EXTRA, FEATURE, NEXT, OUTCOME, SOURCE, Header
from backtrail.logs.store.reader import stored_action_table, stored_header
from backtrail.spec import LogError, ReadOptions, spell
from backtrail.storage import LogFile
from backtrail.tables.arrays import to_numpy, whole, with_lengths
from backtrail.tables.format import IDENTITY, KEY_HASH, OFFER, Content, Format
from backtrail.tables.parquet import open_parquet

_MANY_ROWS = 16
_ROLES = (
    "time",
    "agent",
    "reward",
    "terminated",
    "truncated",
    "propensity",
    "discount",
    "weight",
    "allowed",
    "next_allowed",
)


def as_content(
    tables: Iterable[pa.Table], header: Header, action_table: ActionTable | None, name: str
) -> Content:
    """Tables in the store's layout as the rows of a log."""
    spec, columns = header.spec, header.columns
    # Roles step aside, so that a feature keeps its name even if that is `time` or `step`.
    names = {slot: slot.removeprefix(FEATURE) for slot in columns if slot.startswith(FEATURE)}
    taken = set(names.values())
    for slot in columns:
        if slot.startswith((EXTRA, ACTION, NEXT, OUTCOME)) or slot in (
            *_ROLES,
            "key",
            "action",
            KEY_HASH,
            IDENTITY,
        ):
            title = columns[slot] if slot.startswith(NEXT) else slot.split("/", 1)[-1]
            while title in taken:
                title += "_"
            names[slot] = title
            taken.add(title)

    def having(start: str) -> tuple[str, ...]:
        return tuple(name for slot, name in names.items() if slot.startswith(start))

    roles: dict[str, Any] = {role: names[role] for role in _ROLES if role in names}
    sparse = [role for role in ("allowed", "next_allowed") if set_slots(role)[0] in columns]
    roles |= {role: role + "_" * (role in taken) for role in sparse}
    roles |= {
        "episode": names.get("key", "none"),
        "action": having("action"),
        "features": having(FEATURE),
        "next_features": having(NEXT),
        "extras": having(EXTRA),
        "categories": tuple(f.name for f in spec.features if f.kind == "category"),
        "outcomes": having(OUTCOME),
        "ends": "open",
        # What was stated has been applied, and a recording or a server's log needs none of it.
        "by_policy": bool(header.stated) or header.options.format in (None, "decisions"),
    }
    has_cost = header.options.action_cost or header.options.cost not in (None, "none")
    if cost := has_cost and names.get(OUTCOME + "cost"):
        roles |= {"cost": cost, "outcomes": tuple(x for x in roles["outcomes"] if x != cost)}
    if header.minimise:
        roles["minimise"] = True
    if "observed" in columns or header.options.missing_reward == "unknown":
        roles["missing_reward"] = "unknown"
    roles = dict.fromkeys(("time", "agent", "step_type", "allowed", "propensity"), "none") | roles
    if header.options.gamma_per and "time" in names:
        roles["gamma_per"] = header.options.gamma_per
    if spec.actions.kind != "composite":
        roles["action_kind"] = spec.actions.kind
    shapes = {names[EXTRA + name]: shape for name, shape in header.shapes.items()}
    for feature in spec.features:
        slots = [start + feature.name for start in (FEATURE, NEXT)]
        shapes |= {names[slot]: feature.shape for slot in slots if slot in names}
    if "action" in names:
        shapes[names["action"]] = getattr(spec.actions, "shape", ())
    is_declared = spec.actions.kind == "composite" or spec.actions.declared

    offers: list[pa.Array] = []

    def rows(stored: pa.Table) -> pa.Table:
        found = {title: stored[columns[slot]] for slot, title in names.items()}
        if cost:
            before_cost = pc.subtract if header.minimise else pc.add
            found[names["reward"]] = before_cost(found[names["reward"]], found[cost])
        if sparse:
            found |= _allowed_columns(stored, header, [roles[role] for role in sparse], offers)
        sources = stored[SOURCE] if SOURCE in columns else np.zeros(stored.num_rows, np.int32)
        return pa.table(found | {SOURCE: pa.array(header.source_names or [name]).take(sources)})

    return Content(
        batches=map(rows, tables),
        roles=roles,
        shapes=shapes,
        action_space=spec.actions if is_declared else None,
        action_table=action_table,
        offers=offers,
    )


def _allowed_columns(
    stored: pa.Table, header: Header, titles: list[str], offers: list[pa.Array]
) -> dict[str, pa.Array]:
    """Lists of labels, but for the sets that many rows share, which join `offers`."""
    labels = getattr(header.spec.actions, "labels", ())
    names = pa.array(map(spell, labels), pa.string())

    def read(role: str, rows: Column | None = None) -> tuple[AllowedSets, pa.Array]:
        columns = {slot: whole(stored[header.columns[slot]]) for slot in set_slots(role)}
        sets = stored_allowed(role, columns, labels, rows)
        assert isinstance(sets, AllowedSets)
        return sets, with_lengths(names.take(sets.places), np.diff(sets.offsets))

    own, lists = read("allowed")
    is_shared = np.bincount(own.of_row) >= _MANY_ROWS
    numbers = len(offers) + np.cumsum(is_shared) - 1
    offers += [shared.values for shared in lists.filter(is_shared)]
    columns = {
        titles[0]: lists.take(pa.array(own.of_row, mask=is_shared[own.of_row])),
        OFFER: pa.array(numbers[own.of_row], mask=~is_shared[own.of_row]),
    }
    if titles[1:]:
        rows = np.flatnonzero(to_numpy(stored[header.columns["__has_next"]]))
        after, lists = read("next_allowed", rows)
        # Where nothing is listed, what the row itself allows stands in.
        differs = own.hashes[own.of_row[rows]] != after.hashes[after.of_row]
        places = np.full(stored.num_rows, -1)
        places[rows[differs]] = after.of_row[differs]
        columns[titles[1]] = lists.take(pa.array(places, mask=places < 0))
    return columns


def _read(file: LogFile, options: ReadOptions) -> Content:
    if (stored := stored_header(file)) is None:
        raise LogError(f"{file.name} is not part of an episode store.")

    def tables() -> Iterator[pa.Table]:
        with open_parquet(file) as parquet:
            yield from map(parquet.read_row_group, range(parquet.num_row_groups))

    header = Header.load(stored, file.name)
    name = file.name if header.parts == 1 else dirname(file.name)
    return as_content(tables(), header, stored_action_table(file), name)


FORMAT = Format(name="store", detect=lambda file: bool(stored_header(file)), read=_read)
