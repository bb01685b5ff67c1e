"""The action space that a log shows, and its actions as `Episodes` holds them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column, extend_actions
from backtrail.logs.ingest.labels import joined_parts, label_places, typed_label
from backtrail.logs.ingest.plan import Plan
from backtrail.logs.ingest.spaces import Declared
from backtrail.logs.ingest.survey import MAX_WHOLE_NUMBERS, EntrySurvey, Survey
from backtrail.logs.ingest.typed import ACTION
from backtrail.spec import (
    Actions,
    CompositeActions,
    ContinuousActions,
    DiscreteActions,
    LogError,
    OptionError,
    spell,
    suggest,
)
from backtrail.spec.spaces import MAX_COMBINATIONS
from backtrail.tables.arrays import is_number, to_numpy, whole

Origins = Callable[[Any], Column]
"""From a mask over the decisions to where they stand in their files."""
_ROWS_PER_LEVEL = 5


def action_space(plan: Plan, survey: Survey, warnings: list[str]) -> Actions:
    wanted = plan.actions
    found = [survey.entries[place] for place in range(len(wanted.entries))]
    spaces: list[DiscreteActions | ContinuousActions] = []
    names: list[str] = []
    start = 0
    for part in wanted.parts:
        entries, seen = wanted.entries[start : start + part.size], found[start : start + part.size]
        start += part.size
        if not all(entry.is_discrete for entry in seen):
            if entries[0].discrete is None and not part.shape:
                warnings += _doubts_on_kind(part.column, seen[0], survey.decisions)
            spaces.append(_continuous(entries, seen, part.shape, wanted.outside, warnings))
            names.append(part.column)
            continue
        for place, (entry, values) in enumerate(zip(entries, seen, strict=True)):
            labels = entry.labels or _ordered(
                typed_label(x, part.type) for x in values.values or ()
            )
            spaces.append(DiscreteActions(labels=labels, declared=bool(entry.labels)))
            names.append(f"{part.column}.{place}" if part.size > 1 else part.column)
    parts = tuple(names) if len(wanted.parts) > 1 else ()
    if len(spaces) == 1:
        return _with_listed(_with_allowed(spaces[0], plan, survey), plan)
    discrete = [space for space in spaces if isinstance(space, DiscreteActions)]
    if len(discrete) == len(spaces) and (labels := _combinations(discrete, plan, survey)):
        declared = bool(wanted.labels) or len(labels) > len(survey.combinations or ())
        return _with_allowed(
            DiscreteActions(labels=labels, parts=parts, declared=declared), plan, survey
        )
    numbers = [
        space for space in spaces if isinstance(space, ContinuousActions) and not space.shape
    ]
    if len(numbers) < len(spaces):
        return _with_allowed(CompositeActions(spaces=tuple(spaces), parts=parts), plan, survey)
    joined = ContinuousActions(
        low=tuple(space.low[0] for space in numbers),
        high=tuple(space.high[0] for space in numbers),
        shape=(len(numbers),),
        parts=parts,
        declared=all(space.declared for space in numbers),
    )
    return _with_allowed(joined, plan, survey)


def _doubts_on_kind(column: str, seen: EntrySurvey, decisions: int) -> list[str]:
    """Numbers that are read as continuous, and may well be the ids or levels to choose among."""
    if seen.is_whole:
        holds = f"more than {MAX_WHOLE_NUMBERS} different whole numbers"
    elif seen.values and _ROWS_PER_LEVEL * len(seen.values) <= decisions:
        holds = f"only {len(seen.values)} different numbers"
    else:
        return []
    return [
        f"The action {column!r} holds {holds}, and is read as continuous: a policy may answer with any "
        "number in between. If they are ids or fixed levels, give --action-kind discrete; to "
        "confirm, --action-kind continuous."
    ]


def _ordered(labels: Any) -> tuple[Any, ...]:
    return tuple(sorted(set(labels), key=lambda label: (isinstance(label, str), label)))


def _continuous(
    entries: Sequence[Declared],
    seen: Sequence[EntrySurvey],
    shape: tuple[int, ...],
    outside: str,
    warnings: list[str],
) -> ContinuousActions:
    low, high = np.array([(entry.low, entry.high) for entry in entries]).T
    least, most = np.array([(x.low, x.high) if x.low <= x.high else (0, 0) for x in seen]).T
    declared = bool(np.isfinite([low, high]).all())
    if outside == "widen" and (beyond(least, low, high) | beyond(most, low, high)).any():
        warnings.append(
            f"The actions range over {least.min():g}..{most.max():g}, beyond the bounds that the log "
            f"declares ({low.min():g}..{high.max():g}). Give --action-bounds to clip them, or "
            "--normalized-actions if they are on the -1..1 scale."
        )
        low, high, declared = least, most, False
    return ContinuousActions(
        low=tuple(map(float, np.where(np.isfinite(low), low, least))),
        high=tuple(map(float, np.where(np.isfinite(high), high, most))),
        shape=shape,
        declared=declared,
    )


def beyond(values: Column, low: Column, high: Column) -> Column:
    """By more than rounding to 32 bits can explain."""
    return np.asarray((values < low - 1e-6 * np.abs(low)) | (values > high + 1e-6 * np.abs(high)))


def _combinations(spaces: list[DiscreteActions], plan: Plan, survey: Survey) -> tuple[Any, ...]:
    if plan.actions.labels:
        return plan.actions.labels
    if all(x.declared for x in spaces) and math.prod(x.size for x in spaces) <= MAX_COMBINATIONS:
        return tuple(product(*(space.labels for space in spaces)))
    types = [part.type for part in plan.actions.entry_parts]
    return tuple(
        sorted(tuple(map(typed_label, taken, types)) for taken in survey.combinations or ())
    )


def _with_listed(space: Actions, plan: Plan) -> Actions:
    """An action of the table exists, even if it was never taken."""
    if not (listed := _listed(plan)) or not isinstance(space, DiscreteActions):
        return space
    if space.declared or plan.is_mask("allowed"):
        return extend_actions(space, DiscreteActions(labels=listed))
    every = {spell(label): label for label in space.labels + listed}
    return space.model_copy(update={"labels": _ordered(every.values())})


def _listed(plan: Plan) -> tuple[Any, ...]:
    """Tables that came with the logs keep their labels' types, which renaming has turned to text."""
    labels, kind = getattr(plan.catalogue.table, "labels", ()), plan.actions.parts[0].type
    return labels if plan.profile.action_tables else tuple(typed_label(x, kind) for x in labels)


def _with_allowed(space: Actions, plan: Plan, survey: Survey) -> Actions:
    """An action that was on offer exists, even if it was never taken."""
    if not (plan.columns("allowed") or survey.allowed):
        return space
    where = f"{plan.profile.where}: column {plan.options.allowed!r}"
    if not isinstance(space, DiscreteActions):
        raise LogError(
            f"{where} lists allowed actions, but the actions are {space.kind}. "
            "Give --action-kind discrete, or --allowed none."
        )
    labels, types = space.labels, [part.type for part in plan.actions.entry_parts]
    if not space.declared and len(types) == 1:
        labels = _ordered([*labels, *(typed_label(text, types[0]) for text in survey.allowed)])
        width = max(survey.mask_widths, default=0)
        if width > len(labels) and not plan.expected_labels:
            labels = _ordered(labels + _listed(plan))
        if is_number(types[0]) and set(labels) <= set(range(width)):
            labels = tuple(range(width))
        elif width and plan.expected_labels:
            labels = plan.expected_labels
    if survey.mask_widths and (
        max(survey.mask_widths) != len(labels)
        or (len(survey.mask_widths) > 1 and not plan.column("agent"))
    ):
        raise LogError(
            f"{where} holds masks of {' and '.join(map(str, sorted(survey.mask_widths)))} flags, "
            f"but there are {len(labels)} actions. List them in the mask's order with --actions."
        )
    return space.model_copy(update={"labels": labels})


def label_place(label: Any, actions: DiscreteActions, plan: Plan, option: str) -> int:
    """Where a label that the user typed is among the actions."""
    spelled = [spell(known) for known in actions.labels]
    if (typed := _as_logged(label, plan)) not in spelled:
        hint = suggest(typed, spelled, "actions")
        raise OptionError(f"{option} names {label!r}, which is no action. {hint}")
    return spelled.index(typed)


def by_label(
    numbers: Mapping[str, float], actions: DiscreteActions, plan: Plan, option: str | None
) -> Column:
    """A number for each action, and 0 for the rest. Without `option`, odd labels are no error."""
    typed = {_as_logged(label, plan): number for label, number in numbers.items()}
    spelled = [spell(known) for known in actions.labels]
    # A label that the log lacks is a typing error only if the log has one that was left out.
    if option and not typed.keys() >= set(spelled):
        for label in numbers:
            label_place(label, actions, plan, option)
    return np.array([typed.get(label, 0.0) for label in spelled])


def _as_logged(label: Any, plan: Plan) -> str:
    first, *others = plan.actions.entry_parts
    return spell(label if others else typed_label(label, first.type))


def _entries(table: pa.Table) -> list[pa.Array]:
    return [whole(table[name]) for name in table.column_names if name.startswith(ACTION)]


def spelled_actions(table: pa.Table) -> Column:
    """Every row's action as text, be it among the labels or not. None where it is missing."""
    return to_numpy(joined_parts(_entries(table)))


def action_values(table: pa.Table, space: Actions) -> Column:
    """Every row's action under `space`: -1 or NaN where it is missing or unknown."""
    entries = _entries(table)
    if isinstance(space, DiscreteActions):
        return label_places(entries, space.labels)
    if isinstance(space, ContinuousActions):
        floats = (
            x if pa.types.is_floating(x.type) else x.cast(pa.float64(), safe=False) for x in entries
        )
        return np.stack([to_numpy(entry) for entry in floats], axis=1)
    action = np.full((table.num_rows, space.size), np.nan)
    for part, where in zip(space.spaces, space.slices, strict=True):
        if isinstance(part, DiscreteActions):
            places = label_places(entries[where], part.labels)
            action[:, where.start] = np.where(places < 0, np.nan, places)
        else:
            action[:, where] = np.stack([to_numpy(entry) for entry in entries[where]], axis=1)
    return action


def checked_actions(
    action: Column, origins: Origins, space: Actions, plan: Plan, tally: Counter[str]
) -> Column:
    """Refuse unknown labels, and clip or rescale numbers as asked."""
    column = plan.actions.parts[0].column
    if not isinstance(space, ContinuousActions):
        unknown = action < 0 if action.ndim == 1 else np.isnan(action).any(axis=1)
        if unknown.any():
            labels = ", ".join(map(spell, space.labels[:40])) if space.kind == "discrete" else ""
            plan.refuse(
                origins(unknown),
                column,
                "the action is missing, or is not among the declared ones",
                f"Those are: {labels}. Add it to --actions." if labels else "",
            )
        if isinstance(space, DiscreteActions):
            return action
    if (missing := np.isnan(action[:, 0])).any():
        plan.refuse(origins(missing), column, "the action is missing")
    low, high = np.array([(entry.low, entry.high) for entry in plan.actions.entries]).T
    if plan.actions.outside == "rescale":
        tally["clipped"] += int((np.abs(action) > 1).any(axis=1).sum())
        return np.asarray(low + (np.clip(action, -1, 1) + 1) / 2 * (high - low), action.dtype)
    outside = beyond(action, low, high).any(axis=1)
    if plan.actions.outside == "clip":
        tally["clipped"] += int(outside.sum())
        return np.asarray(np.clip(action, low, high), action.dtype)
    if plan.actions.outside == "refuse" and outside.any():
        problem = (
            f"{action[outside][origins(outside).argmin()].tolist()} is outside the action space"
        )
        plan.refuse(origins(outside), column, problem, "To clip it, give action_bounds instead.")
    return action
