"""The JSON that a decision log holds for each decision and action, as columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from backtrail.logs.formats.decision_tables import Description
from backtrail.spec import Actions, CompositeActions, DiscreteActions, Feature, spell
from backtrail.tables.arrays import spelled, whole


def parse_contents(texts: Sequence[str], policy: Description, as_text: bool) -> dict[str, Any]:
    """A column for each field, and a list of them for `features`. Actions may be wanted `as_text`."""
    from pyarrow import json

    features, words = policy.spec.features, pa.list_(pa.string())
    types = {"agent": pa.string(), "offer": pa.int64(), "episode": words, "allowed": words}
    types["action"] = _action_type(policy.spec.actions)
    try:
        lines = "\n".join(texts).encode()
        schema = pa.schema(
            types | {"features": pa.struct({x.name: _feature_type(x) for x in features})}
        )
        table = json.read_json(
            pa.BufferReader(lines),
            json.ReadOptions(block_size=len(lines) + 1, use_threads=False),
            json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        columns = {name: whole(table[name]) for name in schema.names}
        columns["features"] = columns["features"].flatten()
    except pa.ArrowException:
        # Arrow's reader refuses very long rows, and an action of another type than the policy's.
        rows = from_json(f"[{','.join(texts)}]")
        if as_text:
            rows, types["action"] = [x | {"action": spell(x["action"])} for x in rows], pa.string()
        columns = dict(zip(types, pa.array(rows, pa.struct(types)).flatten(), strict=True))
        columns["features"] = [logged_feature(feature, rows) for feature in features]
    return columns | {"action": spelled(columns["action"])} if as_text else columns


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
    return pa.array(values, _feature_type(feature))


def _feature_type(feature: Feature) -> pa.DataType:
    scalars = {"number": pa.float64(), "boolean": pa.bool_(), "category": pa.string()}
    return scalars.get(
        feature.kind, pa.list_(pa.uint8() if feature.kind == "image" else pa.float64())
    )
