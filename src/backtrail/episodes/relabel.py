"""The same episodes under another spec: more labels, or only what some agents use."""

import numpy as np

from backtrail.episodes.allowed import moved
from backtrail.episodes.store import Column, Episodes
from backtrail.spec import (
    Actions,
    CompositeActions,
    ContinuousActions,
    DiscreteActions,
    Feature,
    LogError,
    LogSpec,
    spell,
)


def extend_actions(known: Actions, met: Actions) -> Actions:
    """`known`, followed by the labels that only `met` has. Positions and bounds stay as they are."""
    if isinstance(known, DiscreteActions) and isinstance(met, DiscreteActions):
        spelled = {spell(label) for label in known.labels}
        new = tuple(label for label in met.labels if spell(label) not in spelled)
        return known.model_copy(update={"labels": known.labels + new})
    if known.kind != met.kind or known.size != met.size:
        raise LogError(
            f"The policy's actions are {known.kind} with size {known.size}, but the log's are "
            f"{met.kind} with size {met.size}. Check --action and --action-kind."
        )
    if isinstance(known, CompositeActions) and isinstance(met, CompositeActions):
        spaces = tuple(map(extend_actions, known.spaces, met.spaces))
        return known.model_copy(update={"spaces": spaces})
    return known


def with_actions(episodes: Episodes, actions: Actions) -> Episodes:
    """Number the actions as `actions` does, which must have every label that was taken."""
    old = episodes.spec.actions
    if old == actions:
        return episodes
    relabelled = episodes.replace(spec=episodes.spec.model_copy(update={"actions": actions}))
    if isinstance(old, DiscreteActions) and isinstance(actions, DiscreteActions):
        places = _places(old, actions, episodes.action)
        masks = {"allowed": episodes.allowed, "after_allowed": episodes.after_allowed}
        wider = {k: moved(v, places, actions.size) for k, v in masks.items() if v is not None}
        table = episodes.action_table
        return relabelled.replace(
            action_table=table.describing(actions.labels) if table else None,
            action=places[episodes.action],
            **wider,
        )
    if isinstance(old, ContinuousActions) and isinstance(actions, DiscreteActions):
        values, codes = np.unique(episodes.action[:, 0], return_inverse=True)
        taken = DiscreteActions(labels=tuple(values.tolist()))
        return relabelled.replace(action=_places(taken, actions, codes)[codes])
    if isinstance(old, CompositeActions) and isinstance(actions, CompositeActions):
        action = episodes.action.copy()
        for before, after, part in zip(old.spaces, actions.spaces, old.slices, strict=True):
            if isinstance(before, DiscreteActions) and isinstance(after, DiscreteActions):
                codes = action[:, part].astype(np.int32)
                action[:, part] = _places(before, after, codes)[codes]
        return relabelled.replace(action=action)
    if isinstance(old, DiscreteActions):
        if any(isinstance(label, str) for label in old.labels):
            raise LogError("The policy's actions are numbers, but the log's are text.")
        numbers = np.array(old.labels, float).reshape(old.size, -1)
        return relabelled.replace(action=numbers[episodes.action], allowed=None, after_allowed=None)
    return relabelled.replace(action=episodes.action[:, : actions.size])


def _places(old: DiscreteActions, new: DiscreteActions, taken: Column) -> Column:
    place_of = {spell(label): place for place, label in enumerate(new.labels)}
    places = np.array([place_of.get(spell(label), -1) for label in old.labels], np.int32)
    if (lost := taken[places[taken] < 0]).size:
        raise LogError(
            f"The action {old.labels[lost.flat[0]]!r} is not among {list(new.labels[:40])}."
        )
    return places


def used_spec(episodes: Episodes) -> LogSpec:
    """The features and actions that these episodes use.

    Agents that differ share one table, in which what an agent lacks is missing.
    """
    features = []
    for feature in episodes.spec.features:
        if used := _used_feature(feature, episodes.features[feature.name]):
            features.append(used)
    return LogSpec(features=tuple(features), actions=_used_actions(episodes))


def _used_feature(feature: Feature, column: Column) -> Feature | None:
    if feature.kind == "image":
        return feature
    present = (column >= 0 if feature.kind == "category" else ~np.isnan(column)).any(axis=0)
    if not present.any():
        return None
    if len(feature.shape) == 1:
        return feature.model_copy(update={"shape": (int(np.flatnonzero(present)[-1]) + 1,)})
    return feature


def _used_actions(episodes: Episodes) -> Actions:
    actions = episodes.spec.actions
    if isinstance(actions, DiscreteActions):
        used = np.bincount(episodes.action, minlength=actions.size) > 0
        if episodes.allowed is not None:
            used |= episodes.allowed.any(axis=0)
        labels = tuple(label for label, kept in zip(actions.labels, used, strict=True) if kept)
        return actions.model_copy(update={"labels": labels})
    if isinstance(actions, CompositeActions):
        return actions
    size = int((~np.isnan(episodes.action)).any(axis=0).sum())
    taken = episodes.action[:, :size]
    low, high = actions.low[:size], actions.high[:size]
    if not actions.declared:
        low, high = tuple(taken.min(axis=0).tolist()), tuple(taken.max(axis=0).tolist())
    shape = actions.shape if size == actions.size else (size,)
    return actions.model_copy(update={"low": low, "high": high, "shape": shape})
