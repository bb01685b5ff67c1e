"""The OpenAPI description of one policy's server."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from backtrail._version import __version__
from backtrail.serving.bodies import LARGEST, LONGEST_KEY
from backtrail.serving.served import Served
from backtrail.spec import Actions, DiscreteActions, Feature

Schema = dict[str, Any]

_EXAMPLES, _MOST_LISTED = 20, 200
_NUMBER = {"type": ["number", "null"], "minimum": -LARGEST, "maximum": LARGEST}
_KEY = {"type": ["string", "number", "null"], "maxLength": LONGEST_KEY}
_TEXT, _FLAG = {"type": "string"}, {"type": "boolean"}
_TEXT_OR_NULL = {"type": ["string", "null"]}
_REFUSALS = {
    "400": "The body is not JSON.",
    "401": "The token is missing or wrong.",
    "413": "Too many rows, candidates, probabilities or bytes.",
    "422": "A field is missing or cannot be used.",
    "503": "The decision log cannot be written.",
}


def openapi(served: Served, max_rows: int, has_token: bool) -> Schema:
    rows = {"type": "array", "items": _named("Row"), "maxItems": max_rows}
    asked = _object(
        {"rows": rows, "probabilities": _FLAG} | _candidates(served, max_rows), ["rows"]
    )
    decisions = {"type": "array", "items": _named("Decision")}
    reward = {
        "id": _TEXT,
        "reward": _NUMBER | {"type": "number"},
        "terminated": _FLAG | {"description": "The episode ended with this decision."},
        "truncated": _FLAG | {"description": "The episode was cut off after this decision."},
        "idempotency_key": _KEY | {"type": "string", "description": "A retry with it counts once."},
    }
    if outcomes := dict.fromkeys(served.outcomes, reward["reward"]):
        reward["outcomes"] = _object(outcomes, []) | {"additionalProperties": False}
    act = _post(
        "Decide for each row",
        asked | {"additionalProperties": False, "examples": [{"rows": [_example(served)]}]},
        _object({"decisions": decisions, "version": _TEXT}),
    )
    attach = _post(
        "Add a reward to a decision",
        _object(reward, ["id", "reward"]) | {"additionalProperties": False},
        _object({"id": _TEXT, "duplicate": _FLAG, "logged": _FLAG}),
        {"404": "There is no such decision.", "409": "The key was used for another reward."},
    )
    flags = {"logging": _FLAG, "stale": _FLAG}
    state = _object({"status": _TEXT, "version": _TEXT, **flags, "error": _TEXT_OR_NULL})
    state["properties"]["actions"] = {"type": "integer", "description": "In the action table."}
    health = {"200": _answer(state), "503": _answer(state, _REFUSALS["503"])}
    error = {"error": _TEXT, "field": _TEXT_OR_NULL, "row": {"type": ["integer", "null"]}}
    counts = {"200": {"description": "Prometheus text.", "content": {"text/plain": {}}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"backtrail policy {served.version}", "version": __version__},
        "security": [{"token": []}] if has_token else [],
        "paths": {
            "/act": {"post": act},
            "/reward": {"post": attach},
            "/health": {"get": {"summary": "Health", "security": [], "responses": health}},
            "/metrics": {"get": {"summary": "Metrics", "responses": counts}},
        },
        "components": {
            "schemas": {
                "Row": _row(served),
                "Decision": _decision(served),
                "Error": _object(error),
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(properties: Schema, required: Sequence[str] | None = None) -> Schema:
    needed = list(properties if required is None else required)
    return {"type": "object", "properties": properties, "required": needed}


def _answer(schema: Schema, description: str = "Done.") -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _post(summary: str, body: Schema, answer: Schema, more: dict[str, str] | None = None) -> Schema:
    refusals = {
        code: _answer(_named("Error"), why) for code, why in (_REFUSALS | (more or {})).items()
    }
    return {
        "summary": summary,
        "requestBody": {"required": True, "content": {"application/json": {"schema": body}}},
        "responses": {"200": _answer(answer), **dict(sorted(refusals.items()))},
    }


def _row(served: Served) -> Schema:
    policy, names, spec = served.policy, served.description.names, served.description.spec
    properties = {feature.name: _feature(feature) for feature in spec.features}
    # Where agents differ, a row needs only the features of its own agent.
    own = [set(subpolicy.coding.features) for subpolicy in policy.subpolicies.values()]
    required = [f.name for f in spec.features if all(f in features for features in own)]
    for feature in spec.features:
        if feature.name not in required and feature.shape:
            properties[feature.name] = {"type": ["array", "number", "null"], "items": _NUMBER}
    for name in names.episode:
        properties[name] = _KEY | {
            "description": "The episode key. Without it, a row stands alone."
        }
    if policy.policy_of or policy.read_options.agent:
        properties[names.agent] = _KEY | {"examples": list(policy.policy_of)[:_EXAMPLES]}
    if isinstance(spec.actions, DiscreteActions):
        properties[names.allowed] = {
            "type": ["array", "null"],
            "items": _label(served, spec.actions),
            "minItems": 1,
            "description": "The actions to choose from, or one flag per action. Default: all.",
        }
    return _object(properties, required)


def _label(served: Served, actions: DiscreteActions) -> Schema:
    """Labels are listed only while they are few and fixed."""
    if (table := served.offer.table) is None and actions.size <= _MOST_LISTED:
        return {"enum": list(actions.labels)}
    labels = actions.labels if table is None else table.labels
    return {"type": ["string", "number", "boolean", "array"], "examples": labels[:_EXAMPLES]}


def _candidates(served: Served, most: int) -> Schema:
    if (table := served.offer.table) is None:
        return {}
    label = _KEY | {"type": ["string", "number", "boolean"], "minLength": 1}
    described = _object({table.key: label} | {own.name: _feature(own) for own in table.features})
    candidates = {
        "type": ["array", "null"],
        "items": {"anyOf": [described, label | {"description": "An action of the table."}]},
        "minItems": 1,
        "maxItems": most,
        "description": "The actions to choose from in this request. Default: the action table's.",
    }
    return {"candidates": candidates}


def _feature(feature: Feature) -> Schema:
    if feature.kind == "category":
        return {
            "type": ["string", "number", "boolean", "null"],
            "description": "A category. One that training never saw is answered and counted.",
            "examples": list(feature.categories[:_EXAMPLES]),
        }
    if feature.kind == "boolean":
        return {"type": ["boolean", "null"]}
    pixel = {"type": "integer", "minimum": 0, "maximum": 255}
    schema: Schema = pixel if feature.kind == "image" else _NUMBER
    for size in reversed(feature.shape):
        schema = {"type": "array", "items": schema, "minItems": size, "maxItems": size}
    return schema


def _example(served: Served) -> Schema:
    """A typical row: each number at the centre of those in training."""
    name, subpolicy = next(iter(served.policy.subpolicies.items()))
    centres, row = iter(subpolicy.coding.centre), dict[str, Any]()
    for feature in subpolicy.coding.features:
        if feature.kind == "category":
            row[feature.name] = next(iter(feature.categories), None)
        elif feature.kind == "image":
            row[feature.name] = np.zeros(feature.shape, int).tolist()
        else:
            values = np.array([float(f"{next(centres):.4g}") for _ in range(feature.size)])
            values = values > 0.5 if feature.kind == "boolean" else values
            row[feature.name] = values.reshape(feature.shape).tolist()
    if agents := [agent for agent, own in served.policy.policy_of.items() if own == name]:
        row[served.description.names.agent] = agents[0]
    return row


def _decision(served: Served) -> Schema:
    properties: Schema = {
        "id": _TEXT | {"description": "What /reward takes."},
        "action": _action(served, served.description.spec.actions),
        "propensity": {
            "type": ["number", "null"],
            "description": "The action's probability, or its density; null if it has none.",
        },
        "version": _TEXT | {"description": "The policy that decided."},
        "probabilities": {"type": "object", "additionalProperties": {"type": "number"}},
    }
    if served.policy.has_memory:
        properties["afresh"] = _FLAG | {"description": "The server had no history of the episode."}
        properties["step"] = {"type": "integer", "description": "The earlier rows that it had."}
    return _object(properties, ["id", "action", "propensity", "version"])


def _action(served: Served, actions: Actions) -> Schema:
    if isinstance(actions, DiscreteActions) and not isinstance(actions.labels[0], tuple):
        return _label(served, actions)
    if len(actions.parts) > 1:
        return _object({part: {} for part in actions.parts})
    return {"type": ["number", "array"]}
