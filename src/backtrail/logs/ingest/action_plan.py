"""How the action's columns are read, and what has been declared about them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from backtrail.logs.ingest.catalogue import Catalogue
from backtrail.logs.ingest.inputs import Request
from backtrail.logs.ingest.labels import label_type, typed_label
from backtrail.logs.ingest.profile import Profile
from backtrail.logs.ingest.spaces import Declared, entries_of, match_leaves
from backtrail.spec import DiscreteActions, Frozen, LogError, OptionError, ReadOptions, spell


@dataclass(frozen=True)
class Part:
    """One column of the action."""

    column: str
    shape: tuple[int, ...]
    type: pa.DataType

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ActionPlan:
    parts: tuple[Part, ...]
    entries: tuple[Declared, ...]
    """One for each number or label of the action, part after part."""
    labels: tuple[Any, ...] = ()
    """Whole actions that were declared."""
    outside: str = "widen"
    """What happens to an action beyond its bounds: `clip`, `refuse`, `rescale` or `widen`."""

    @property
    def entry_parts(self) -> list[Part]:
        return [part for part in self.parts for _ in range(part.size)]


def plan_actions(
    request: Request, options: ReadOptions, profile: Profile, catalogue: Catalogue
) -> ActionPlan:
    listed = catalogue.table.labels if catalogue.table else ()
    columns = profile.names.leaves(*options.action)
    shapes = [_shape(column, profile) for column in columns]
    size = sum(map(math.prod, shapes))
    space = request.action_space if request.action_space is not None else profile.action_space
    entries = _declared(space, columns, size, strict=request.action_space is not None)
    labels = space.labels if isinstance(space, DiscreteActions) and entries else ()
    entries = entries or [Declared()] * size
    outside = "widen" if request.action_space is None else "refuse"

    kind, expected = options.action_kind, [Declared()] * size
    if request.spec and len(known := entries_of(request.spec.actions)) >= size:
        expected = known[:size]
    if listed:
        if (
            size > 1
            or "continuous" in (request.options.action_kind, getattr(space, "kind", None))
            or options.action_bounds
            or options.normalized_actions
        ):
            raise OptionError(
                "--action-table describes labels, so the action must be one discrete column."
            )
        kind = "discrete"
    if catalogue.renames:
        labels, entries = (), [Declared(discrete=True)]
    elif options.actions:
        if request.options.action_kind == "continuous" or options.action_bounds:
            raise OptionError("--actions lists labels, which continuous actions do not have.")
        labels, kind = _split_labels(options.actions, size), "discrete"
        entries = entries_of(DiscreteActions(labels=labels))
    elif bounds := options.action_bounds or options.normalized_actions:
        outside = "clip" if options.action_bounds else "rescale"
        if request.options.action_kind == "discrete":
            raise OptionError("Bounds are for continuous actions, not for --action-kind discrete.")
        entries, kind = [Declared(False, (), *pair) for pair in _pairs(bounds, size)], "continuous"
    for place, entry in enumerate(entries):
        if kind and entry.discrete != (kind == "discrete"):
            entries[place], labels = Declared(kind == "discrete"), ()
        elif entry.discrete is None:
            entries[place] = Declared(expected[place].discrete)

    parts, start = [], 0
    for column, shape in zip(columns, shapes, strict=True):
        spelled = entries[start].labels + expected[start].labels + listed
        own_type = label_type(profile.columns[column], entries[start], spelled)
        parts.append(Part(column, shape, pa.string() if catalogue.renames else own_type))
        start += parts[-1].size
    return _with_typed_labels(ActionPlan(tuple(parts), tuple(entries), labels, outside))


def _shape(column: str, profile: Profile) -> tuple[int, ...]:
    found = profile.columns[column]
    if found.kind == "other" or (found.widths and not max(found.widths)):
        raise LogError(f"{profile.where}: the action {column!r} holds neither numbers nor text.")
    if not found.widths:
        return ()
    shape = profile.shapes.get(column, ())
    return shape if shape and math.prod(shape) == max(found.widths) else (max(found.widths),)


def _declared(space: Any, columns: list[str], size: int, strict: bool) -> list[Declared]:
    if space is None:
        return []
    spaces = [space] if isinstance(space, Frozen) else match_leaves(space, columns) or [space]
    entries = [entry for part in spaces for entry in entries_of(part)]
    if len(entries) != size and strict:
        raise LogError(
            f"The action space has {len(entries)} values, but the logged action has {size}."
        )
    return entries if len(entries) == size else []


def _split_labels(labels: tuple[Any, ...], size: int) -> tuple[Any, ...]:
    spelled = [spell(label) for label in labels]
    if len(set(spelled)) < len(spelled) or "" in spelled:
        raise OptionError("--actions must name each label once, with commas between.")
    if size == 1:
        return labels
    if any(label.count("|") != size - 1 for label in spelled):
        raise OptionError(f"The action has {size} parts, so write each of --actions like a|b.")
    return tuple(tuple(label.split("|")) for label in spelled)


def _pairs(bounds: tuple[float, ...], size: int) -> list[tuple[float, float]]:
    pairs = list(zip(bounds[::2], bounds[1::2], strict=False))
    ordered = all(low < high and math.isfinite(high - low) for low, high in pairs)
    if len(bounds) not in (2, 2 * size) or not ordered:
        raise OptionError(
            "Write the action's bounds as LOW,HIGH with LOW below HIGH"
            + (f", or as one such pair for each of its {size} values." if size > 1 else ".")
        )
    return pairs * (size // len(pairs))


def _with_typed_labels(plan: ActionPlan) -> ActionPlan:
    types = [part.type for part in plan.entry_parts]
    entries = tuple(
        replace(entry, labels=tuple(typed_label(label, kind) for label in entry.labels))
        for entry, kind in zip(plan.entries, types, strict=True)
    )
    labels = tuple(
        tuple(map(typed_label, label, types)) if len(types) > 1 else typed_label(label, types[0])
        for label in plan.labels
    )
    return replace(plan, entries=entries, labels=labels)
