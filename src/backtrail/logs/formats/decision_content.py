"""The JSON that a decision log holds for each decision and action, as columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from backtrail.logs.formats.decision_tables import Description
from backtrail.spec import Actions, CompositeActions, DiscreteActions, Feature, spell


def parse_contents(texts: Sequence[str], policy: Description, as_text: bool) -> dict[str, pa.Array]:
    """Arrow's JSON reader is no quicker, and refuses a row of more than a megabyte."""
    rows, words = from_json(f"[{','.join(texts)}]"), pa.list_(pa.string())
    types = {"agent": pa.string(), "offer": pa.int64(), "episode": words, "allowed": words}
    columns = {field: pa.array([row.get(field) for row in rows], types[field]) for field in types}
    if as_text:
        columns["action"] = pa.array([spell(row["action"]) for row in rows], pa.string())
    else:
        columns["action"] = pa.array(
            [row["action"] for row in rows], _action_type(policy.spec.actions)
        )
    return columns | {"features": [logged_feature(x, rows) for x in policy.spec.features]}


def _action_type(actions: Actions) -> pa.DataType:
    """The type of an action as the server answers it."""
    if isinstance(actions, DiscreteActions):
        if not isinstance(actions.labels[0], tuple):
            return pa.array(actions.labels).type
        parts = [pa.array(part).type for part in zip(*actions.labels, strict=True)]
    elif isinstance(actions, CompositeActions):
        parts = [_action_type(space) for space in actions.spaces]
    elif len(actions.parts) == actions.size > 1:
        parts = [pa.float64()] * actions.size
    else:
        kind = pa.float64()
        for _ in actions.shape or range(actions.size > 1):
            kind = pa.list_(kind)
        return kind
    if actions.parts:
        return pa.struct(zip(actions.parts, parts, strict=True))
    return pa.list_(parts[0] if len(set(parts)) == 1 else pa.float64())


def logged_feature(feature: Feature, rows: Sequence[dict[str, Any]]) -> pa.Array:
    values = [row["features"].get(feature.name) for row in rows]
    if feature.kind == "number":  # Arrow refuses whole numbers that a float would round.
        return pa.array(np.array(values, float), from_pandas=True)
    scalars = {"boolean": pa.bool_(), "category": pa.string()}
    entry = pa.uint8() if feature.kind == "image" else pa.float64()
    return pa.array(values, scalars.get(feature.kind, pa.list_(entry)))
