"""Actions as JSON values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from backtrail.episodes import Column
from backtrail.spec import Actions, CompositeActions, ContinuousActions, DiscreteActions


def json_actions(actions: Actions) -> Callable[[Column], list[Any]]:
    """From an action column to JSON values. An action of named parts is a dict by those names."""
    if not isinstance(actions, DiscreteActions):
        return partial(_to_json, actions)
    labels: Sequence[Any] = actions.labels
    if isinstance(labels[0], tuple):
        labels = [_joined(actions, own) for own in labels]
    return lambda action: [labels[int(place)] for place in action.ravel().tolist()]


def _joined(actions: Actions, parts: Sequence[Any]) -> Any:
    return dict(zip(actions.parts, parts, strict=True)) if actions.parts else list(parts)


def _to_json(actions: ContinuousActions | CompositeActions, action: Column) -> list[Any]:
    if actions.kind == "composite":
        spaces = zip(actions.spaces, actions.slices, strict=True)
        parts = zip(*(json_actions(space)(action[:, part]) for space, part in spaces), strict=True)
        return [_joined(actions, row) for row in parts]
    if len(actions.parts) == actions.size > 1:
        return [_joined(actions, row) for row in action.tolist()]
    shape = actions.shape or ((actions.size,) if actions.size > 1 else ())
    return list(action.reshape(len(action), *shape).tolist())
