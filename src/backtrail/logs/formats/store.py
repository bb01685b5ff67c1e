"""Episode stores as plain rows: for joining several, or reading one again under other options.

One store by itself opens far more quickly, as a `store.Store`.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from backtrail.spec import LogError, ReadOptions
from backtrail.storage import LogFile
from backtrail.tables.format import IDENTITY, KEY_HASH, Content, Format
from backtrail.tables.parquet import is_parquet, open_parquet

if TYPE_CHECKING:
    from backtrail.logs.store import Header

_MARK = b"backtrail.store"
_ROLES = (
    "time",
    "agent",
    "reward",
    "terminated",
    "truncated",
    "propensity",
    "discount",
    "allowed",
    "next_allowed",
)


def stored_header(file: LogFile) -> bytes | None:
    """The header of a store's file. A copy that another tool has rewritten has none of its totals."""
    if not is_parquet(file):
        return None
    with open_parquet(file) as parquet:
        stored = parquet.metadata.metadata or {}
    return stored.get(_MARK) if b"backtrail.totals" in stored else None


def as_content(tables: Iterable[pa.Table], header: "Header") -> Content:
    """Tables in the store's layout as the rows of a log."""
    from backtrail.logs.store.layout import ACTION, EXTRA, FEATURE, NEXT

    spec, columns = header.spec, header.columns
    # Roles step aside, so that a feature keeps its name even if that is `time` or `step`.
    names = {slot: slot.removeprefix(FEATURE) for slot in columns if slot.startswith(FEATURE)}
    for slot in columns:
        if slot.startswith((EXTRA, ACTION, NEXT)) or slot in (
            *_ROLES,
            "key",
            "action",
            KEY_HASH,
            IDENTITY,
        ):
            name = columns[slot] if slot.startswith(NEXT) else slot.split("/", 1)[-1]
            while name in names.values():
                name += "_"
            names[slot] = name

    def having(start: str) -> tuple[str, ...]:
        return tuple(name for slot, name in names.items() if slot.startswith(start))

    roles: dict[str, Any] = {role: names[role] for role in _ROLES if role in names}
    roles |= {
        "episode": names.get("key", "none"),
        "action": having("action"),
        "features": having(FEATURE),
        "next_features": having(NEXT),
        "extras": having(EXTRA),
        "categories": tuple(f.name for f in spec.features if f.kind == "category"),
        "ends": "open",
    }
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
    return Content(
        batches=(
            pa.table({name: x[columns[slot]] for slot, name in names.items()}) for x in tables
        ),
        roles=roles,
        shapes=shapes,
        action_space=spec.actions if is_declared else None,
    )


def _read(file: LogFile, options: ReadOptions) -> Content:
    from backtrail.logs.store import Header

    if (stored := stored_header(file)) is None:
        raise LogError(f"{file.name} is not part of an episode store.")

    def tables() -> Iterator[pa.Table]:
        with open_parquet(file) as parquet:
            yield from map(parquet.read_row_group, range(parquet.num_row_groups))

    return as_content(tables(), Header.load(stored, file.name))


FORMAT = Format(name="store", detect=lambda file: bool(stored_header(file)), read=_read)
