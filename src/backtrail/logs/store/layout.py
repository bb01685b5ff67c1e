"""What a store's file holds: its header, and episodes as a table that any tool can read.

Columns are named by role, or as the log names them, and hold labels rather than their numbers.
Those that start with two underscores are for us alone.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from backtrail.episodes import Column, End, Episodes
from backtrail.logs.store.allowed import allowed_slots, stored_allowed
from backtrail.spec import (
    DiscreteActions,
    Feature,
    Frozen,
    LogError,
    LogSpec,
    ReadOptions,
    check_version,
)
from backtrail.spec.spaces import Scalar
from backtrail.tables.arrays import (
    feature_array,
    feature_values,
    from_ndarray,
    is_list,
    label_array,
    plain_lists,
    text_array,
    to_numpy,
    whole,
)
from backtrail.tables.format import IDENTITY, KEY_HASH

VERSION = 2
HEADER, TOTALS, ACTION_TABLE = b"backtrail.store", b"backtrail.totals", b"backtrail.action_table"
FEATURE, NEXT, EXTRA, ACTION = "feature/", "next/", "extra/", "action/"
OUTCOME, UNUSED = "outcome/", "__unused/"
"""Starts of the slots in `Header.columns`. The other slots are named by role."""
SOURCE = "__source"
"""The slot, and the column, for the file that each row first came from."""

_PLAIN = ("propensity", "discount", "elapsed", "trainable", "observed", "weight")


class Header(Frozen):
    """Every file has one, so that each opens by itself."""

    version: int = VERSION
    id: str
    """Shared by the files of one store. No episode lies in two of them."""
    parts: int | None = None
    """How many files the store has, if that is known."""
    spec: LogSpec
    options: ReadOptions
    """The roles in the logs that it was made from."""
    stated: dict[str, Scalar] = {}  # noqa: RUF012
    """What was said of those logs' chances. The stored ones have taken it into account."""
    minimise: bool = False
    """The reward column is net of any cost, and in the user's sign."""
    source_names: tuple[str, ...] = ()
    ends: Literal["terminated", "truncated", "open"] | None = None
    has_next: bool = True
    columns: dict[str, str] = {}  # noqa: RUF012
    shapes: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    """Of the extras that are arrays."""

    def dump(self) -> str:
        # Options that were never given must stay so, or they would override a policy's.
        options = self.options.model_dump(mode="json", exclude_unset=True)
        return json.dumps(self.model_dump(mode="json") | {"options": options})

    @classmethod
    def load(cls, text: bytes, name: str) -> "Header":
        try:
            stored = json.loads(text)
            check_version(stored.get("version"), VERSION, f"The store {name}", LogError)
            return cls.model_validate(stored)
        except LogError:
            raise
        except (ValidationError, ValueError, AttributeError, RecursionError):
            raise LogError(f"{name}: the store's description is damaged.") from None


def to_table(episodes: Episodes, header: Header, first_row: int = 0) -> tuple[pa.Table, Header]:
    """The episodes' rows, and the header with their columns filled in."""
    slots = dict(_slots(episodes, header.has_next, first_row))
    if header.columns and slots.keys() != header.columns.keys():
        odd = sorted(slots.keys() ^ header.columns.keys())
        raise LogError(f"Some of these episodes have {', '.join(odd)}, and others do not.")
    if not header.columns:
        shapes = {name: x.shape[1:] for name, x in episodes.extras.items() if x.ndim > 1}
        header = header.model_copy(
            update={
                "columns": _names(slots),
                "shapes": shapes,
                "minimise": episodes.minimise,
                "source_names": episodes.source_names,
            }
        )
    return pa.table({name: slots[slot] for slot, name in header.columns.items()}), header


def _names(slots: Mapping[str, Any]) -> dict[str, str]:
    """Roles have the first pick. SQL ignores case, so names must differ by more than that."""
    names: dict[str, str] = {}
    taken = set()
    for slot in sorted(slots, key=_precedence):
        kind, _, name = slot.partition("/")
        name = {NEXT: f"next_{name}", UNUSED: slot}.get(f"{kind}/", name or slot)
        while name.casefold() in taken:
            name += "_"
        taken.add(name.casefold())
        names[slot] = name
    return {slot: names[slot] for slot in slots}


def _precedence(slot: str) -> int:
    if "/" not in slot:
        return 0
    return 1 if slot.startswith((FEATURE, ACTION)) else 2


def _slots(episodes: Episodes, has_next: bool, first: int) -> Iterator[tuple[str, pa.Array]]:
    spec, of_row = episodes.spec, episodes.episode_of_row
    # An episode goes by the number of its first row, which files written side by side can know.
    yield "episode", pa.array(episodes.first_rows[of_row] + first)
    yield "step", pa.array(episodes.step.astype(np.int32))
    for role in ("key", "agent"):
        if (values := getattr(episodes, role)) is not None:
            yield role, from_ndarray(values).take(of_row)
    if episodes.time is not None:
        times = from_ndarray(episodes.time)
        yield (
            "time",
            times.cast(pa.timestamp("us", "UTC")) if episodes.time.dtype.kind == "M" else times,
        )
    for feature in spec.features:
        yield FEATURE + feature.name, feature_array(feature, episodes.features[feature.name])
    yield from _actions(episodes)
    unknown = None if episodes.observed is None else ~episodes.observed
    yield "reward", pa.array(episodes.as_logged(episodes.reward), pa.float64(), mask=unknown)
    for name, values in episodes.outcomes.items():
        yield OUTCOME + name, pa.array(values, from_pandas=True)
    yield "terminated", pa.array(episodes.terminated)
    yield "truncated", pa.array(episodes.truncated)
    for role in _PLAIN:
        if (values := getattr(episodes, role)) is not None:
            yield role, pa.array(values)
    labels = spec.actions.labels if isinstance(spec.actions, DiscreteActions) else ()
    if episodes.allowed is not None:
        yield from allowed_slots("allowed", episodes.allowed, labels)
    for name, values in episodes.extras.items():
        yield EXTRA + name, plain_lists(values) if values.ndim > 1 else from_ndarray(values)
    yield from ((UNUSED + name, pa.array(values)) for name, values in episodes.unused.items())
    if episodes.source is not None:
        yield SOURCE, pa.array(episodes.source)
    if has_next:
        after = _spread(episodes.after_rows, episodes.rows)
        yield "__has_next", after.is_valid()
        for feature in spec.features:
            values = episodes.after.get(feature.name, episodes.features[feature.name][:0])
            yield NEXT + feature.name, feature_array(feature, values).take(after)
        if (masks := episodes.after_allowed) is None and episodes.allowed is not None:
            masks = episodes.allowed.take(episodes.after_rows, axis=0)
        if masks is not None:
            yield from (
                (slot, x.take(after)) for slot, x in allowed_slots("next_allowed", masks, labels)
            )
    elif len(episodes.after_rows):
        raise LogError(
            "These episodes have final observations, but the first ones of the log had none."
        )
    firsts = _spread(episodes.first_rows, episodes.rows)
    yield KEY_HASH, pa.array(episodes.key_hash, pa.uint64()).take(firsts)
    yield IDENTITY, pa.array(episodes.identity, pa.uint64()).take(firsts)
    if episodes.is_start is not None:
        yield "__is_start", pa.array(episodes.is_start).take(firsts)


def _spread(rows: Column, count: int) -> pa.Array:
    """Positions that put value i at row `rows[i]`, and leave the other rows empty."""
    places = np.full(count, -1, np.int32)
    places[rows] = np.arange(len(rows))
    return pa.array(places, mask=places < 0)


def _actions(episodes: Episodes) -> Iterator[tuple[str, pa.Array]]:
    space, action = episodes.spec.actions, episodes.action
    yield "__action", plain_lists(action) if action.ndim > 1 else pa.array(action, pa.int32())
    if space.kind == "composite":
        names = space.parts or [f"action.{place}" for place in range(len(space.spaces))]
        for name, part, where in zip(names, space.spaces, space.slices, strict=True):
            values = action[:, where]
            if part.kind == "discrete":
                yield ACTION + name, label_array(part.labels).take(values[:, 0].astype(np.int32))
            else:
                yield ACTION + name, plain_lists(values) if part.shape else pa.array(values[:, 0])
    elif space.kind == "discrete" and space.parts:
        for name, labels in zip(space.parts, zip(*space.labels, strict=True), strict=True):
            yield ACTION + name, label_array(labels).take(action)
    elif space.kind == "discrete":
        yield "action", label_array(space.labels).take(action)
    elif space.parts:
        yield from (
            (ACTION + name, pa.array(x)) for name, x in zip(space.parts, action.T, strict=True)
        )
    else:
        yield (
            "action",
            plain_lists(action) if space.shape or space.size > 1 else pa.array(action[:, 0]),
        )


def needed_columns(header: Header) -> list[str]:
    """Those that `from_table` reads."""
    skipped = ("episode", "step", "action")
    return [name for slot, name in header.columns.items() if slot.split("/")[0] not in skipped]


def from_table(table: pa.Table, header: Header, features: Sequence[Feature]) -> Episodes:
    """The inverse of `to_table`. Categories are numbered as in `features`."""
    columns = {
        slot: whole(table[name])
        for slot, name in header.columns.items()
        if name in table.schema.names
    }
    firsts = np.flatnonzero(to_numpy(columns[IDENTITY].is_valid()))
    if not len(firsts) or firsts[0]:
        raise ValueError("a row group does not start with an episode")
    offsets = np.append(firsts, table.num_rows)
    terminated, truncated = (
        to_numpy(columns[x])[offsets[1:] - 1] for x in ("terminated", "truncated")
    )
    action = columns["__action"]
    optional: dict[str, Any] = {x: to_numpy(columns[x]) for x in (*_PLAIN, "time") if x in columns}
    for slot, convert in (("key", to_numpy), ("agent", text_array), ("__is_start", to_numpy)):
        if slot in columns:
            optional[slot.removeprefix("__")] = convert(columns[slot].take(firsts))
    labels = getattr(header.spec.actions, "labels", ())
    optional["allowed"] = stored_allowed("allowed", columns, labels)
    if header.has_next and len(after := np.flatnonzero(to_numpy(columns["__has_next"]))):
        optional["after_rows"] = after
        optional["after"] = {
            f.name: _values(columns[NEXT + f.name].take(after), f) for f in features
        }
        optional["after_allowed"] = stored_allowed("next_allowed", columns, labels, after)

    def having(start: str) -> dict[str, Any]:
        return {x.removeprefix(start): columns[x] for x in columns if x.startswith(start)}

    reward = to_numpy(columns["reward"], 0)
    return Episodes(
        spec=LogSpec(features=tuple(features), actions=header.spec.actions),
        offsets=offsets,
        ends=np.select([terminated, truncated], [End.TERMINATED, End.TRUNCATED], End.OPEN).astype(
            np.int8
        ),
        features={f.name: _values(columns[FEATURE + f.name], f) for f in features},
        action=_array(action, (header.spec.actions.size,) if is_list(action.type) else ()),
        reward=0.0 - reward if header.minimise else reward,
        minimise=header.minimise,
        outcomes={name: to_numpy(values) for name, values in having(OUTCOME).items()},
        unused={name: to_numpy(values) for name, values in having(UNUSED).items()},
        source=to_numpy(columns[SOURCE]) if SOURCE in columns else None,
        source_names=header.source_names,
        extras={
            name: _array(values, header.shapes.get(name, ()))
            for name, values in having(EXTRA).items()
        },
        key_hash=to_numpy(columns[KEY_HASH].take(firsts)),
        identity=to_numpy(columns[IDENTITY].take(firsts)),
        **optional,
    )


def _array(column: pa.Array, shape: tuple[int, ...]) -> Column:
    return to_numpy(column.flatten() if shape else column).reshape(len(column), *shape)


def _values(column: pa.Array, feature: Feature) -> Column:
    if feature.shape:
        return _array(column, feature.shape)
    return feature_values(
        column.cast(pa.float32()) if feature.kind == "boolean" else column, feature
    )
