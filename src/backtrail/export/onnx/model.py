"""The whole exported graph: its inputs, each agent's subpolicy, its outputs and its metadata."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from jaxtyping import Array

from backtrail.coding import ACTION, CLIP, REWARD
from backtrail.episodes import Column
from backtrail.export.onnx.candidates import Candidates
from backtrail.export.onnx.deciding import Arrays, PackedState, decide, draws_needed
from backtrail.export.onnx.features import code_features, declare_features
from backtrail.export.onnx.graph import BATCH, CANDIDATES, Graph
from backtrail.export.onnx.tracing import Value, trace
from backtrail.export.target import check_target
from backtrail.policy import DEFAULT, Policy
from backtrail.policy.decisions import is_set, label_array, label_places, own_places
from backtrail.policy.scorer import NETWORK
from backtrail.policy.subpolicy import Subpolicy
from backtrail.spec import DiscreteActions, Feature, OptionError, PolicyError
from backtrail.storage import Location

FORMAT_VERSION = 2
"""A graph that takes no candidates is laid out as in version 1, and says so."""


def export_onnx(policy: Policy, location: Location, mask: bool | None) -> dict[str, Any]:
    check_target(location, "ONNX")
    export = _Export(policy, mask)
    description = export.describe()
    metadata = {k: v if isinstance(v, str) else json.dumps(v) for k, v in description.items()}
    model = export.graph.model(metadata)
    onnx.checker.check_model(model)
    with location.uploading() as draft:
        draft.write_bytes(model.SerializeToString())
    return description


class _Export:
    """Every subpolicy runs on every row, and each row keeps the answer of its agent's."""

    def __init__(self, policy: Policy, mask: bool | None) -> None:
        self.policy, self.subpolicies = policy, list(policy.subpolicies.values())
        self.actions = policy.spec.actions
        self.discrete = isinstance(self.actions, DiscreteActions)
        if mask and not self.discrete:
            raise OptionError("Only discrete actions can be masked.")
        catalogues = [own.coding.catalogue for own in self.subpolicies if own.coding.catalogue]
        if catalogues and any(subpolicy.sees_actions for subpolicy in self.subpolicies):
            raise PolicyError(
                "A policy that sees its earlier actions cannot take candidates in ONNX. Use "
                "`backtrail serve`, or train it without --action-table."
            )
        self.size = CANDIDATES if catalogues else self.actions.size
        self.state_size = max(PackedState(subpolicy).size for subpolicy in self.subpolicies)
        self.graph = graph = Graph()
        self.features = declare_features(
            graph, policy.spec.features, [subpolicy.coding for subpolicy in self.subpolicies]
        )
        self.inputs: dict[str, str] = {}
        self.outputs: dict[str, str] = {}
        self.candidates = Candidates(graph, catalogues) if catalogues else None
        given = self._declare(is_set(policy.read_options.allowed) if mask is None else mask)
        given["coded"] = [
            code_features(graph, d.coding, self.features, any(s.kind != NETWORK for s in d.scorers))
            for d in self.subpolicies
        ]
        if self.candidates is not None:
            given["candidates"] = list(map(self.candidates.coded, catalogues))
        self._finish(trace(graph, self._decide, given))

    def _input(self, role: str, dtype: Any, shape: tuple[int, ...] = ()) -> Value:
        self.inputs[role] = self.graph.input(role, dtype, shape)
        return Value(self.inputs[role], (BATCH, *shape), dtype)

    def _output(self, role: str, value: str, dtype: Any, shape: Sequence[int] = ()) -> None:
        self.outputs[role] = self.graph.output(role, value, dtype, shape)

    def _declare(self, mask: bool) -> dict[str, Any]:
        graph, size, given = self.graph, self.size, dict[str, Any]()
        if len(self.subpolicies) > 1:
            given["route"] = Value(self._route(self._input("agent", np.str_)), (BATCH,), np.int32)
        if mask and self.discrete:
            given["allowed"] = self._input("allowed", np.bool_, (size,))
        if self.state_size:
            given["state"] = self._input("state", np.float32, (self.state_size,))
        if any(subpolicy.sees_actions for subpolicy in self.subpolicies):
            if self.discrete:
                index = graph.cast(self._input("previous_action", np.int64).name, np.int32)
                given[ACTION] = Value(index, (BATCH,), np.int32)
            else:
                entries = self._input("previous_action", np.float32, self._action_shape).name
                given[ACTION] = Value(
                    graph.reshape(entries, (BATCH, size)), (BATCH, size), np.float32
                )
        if any(subpolicy.sees_rewards for subpolicy in self.subpolicies):
            given[REWARD] = self._input("previous_reward", np.float32)
        if not self.features and not self.inputs:
            self._input("rows", np.float32)  # Something must tell the graph how many are wanted.
        if self.candidates is not None:
            self.inputs |= self.candidates.inputs
        draws = max(map(draws_needed, self.subpolicies))
        uniform = graph.filled(np.float32(0), (BATCH, max(draws, 1)))
        if draws:  # A draw that rounds to 1 would choose no action.
            uniform = graph("RandomUniformLike", uniform, high=1 - 2.0**-22)
        return given | {"uniform": Value(uniform, (BATCH, max(draws, 1)), np.float32)}

    @property
    def _action_shape(self) -> tuple[int, ...]:
        size = self.actions.size
        return getattr(self.actions, "shape", ()) or ((size,) if size > 1 else ())

    def _route(self, agent: Value) -> str:
        graph, places = self.graph, {name: i for i, name in enumerate(self.policy.subpolicies)}
        table = {agent: places[name] for agent, name in self.policy.policy_of.items()}
        route = graph.look_up(agent.name, table, places.get(DEFAULT, -1))
        check = graph.require(
            graph("GreaterOrEqual", route, 0), "the policy does not act for this agent"
        )
        return graph.cast(graph("Add", route, check), np.int32)

    def _decide(self, given: Mapping[str, Any]) -> Arrays:
        answers = [self._decide_one(place, given) for place in range(len(self.subpolicies))]
        chosen = answers[0]
        for place, answer in enumerate(answers[1:], 1):
            for name, values in answer.items():
                here = (given["route"] == place).reshape(BATCH, *[1] * (values.ndim - 1))
                chosen[name] = jnp.where(here, values, chosen[name])
        return chosen

    def _decide_one(self, place: int, given: Mapping[str, Any]) -> Arrays:
        """One subpolicy's answer, with actions numbered and padded as those of the whole policy."""
        subpolicy, coded = self.subpolicies[place], dict(given["coded"][place])
        allowed, size = given.get("allowed"), self.actions.size
        candidates = given["candidates"][place] if "candidates" in given else None
        places = label_places(subpolicy.coding.actions, self.actions)
        if allowed is not None and candidates is None:
            allowed = allowed[:, places]
        if subpolicy.sees_actions:
            coded[ACTION] = self._previous_action(subpolicy, given[ACTION], places)
        if subpolicy.sees_rewards:
            reward = jnp.where(jnp.isnan(given[REWARD]), 0, given[REWARD])
            coded[REWARD] = jnp.clip(reward / subpolicy.coding.reward_scale, -CLIP, CLIP)
        answer = decide(subpolicy, coded, given.get("state"), allowed, given["uniform"], candidates)
        if self.discrete and len(self.subpolicies) > 1 and candidates is None:
            answer["action"] = jnp.asarray(places)[answer["action"]]
            spare = _widened(answer["probabilities"], len(places) + 1, 0)
            answer["probabilities"] = spare[:, own_places(places, size, len(places))]
        elif not self.discrete:
            answer["action"] = _widened(answer["action"], size, np.nan)
        if self.state_size:
            state = answer.get("state", jnp.zeros((BATCH, 1)))
            answer["state"] = _widened(state, self.state_size, 0)
        return answer if allowed is None else answer | {"possible": allowed.any(axis=1)}

    def _previous_action(self, subpolicy: Subpolicy, action: Array, places: Column) -> Array:
        """What `Coding.action_inputs` gives, and zeros for none."""
        if self.discrete:
            codes = np.concatenate([[0], own_places(places, self.actions.size, -1) + 1])
            return jnp.take(jnp.asarray(codes), action + 1, mode="clip")
        layout, action = subpolicy.rule.layout, action[:, : subpolicy.coding.actions.size]
        middle, half, limit = (
            np.zeros(action.shape[1]),
            np.ones(action.shape[1]),
            np.full(action.shape[1], np.inf),
        )
        middle[layout.numbers], limit[layout.numbers] = (layout.low + layout.high) / 2, 1
        half[layout.numbers] = np.where(layout.high > layout.low, (layout.high - layout.low) / 2, 1)
        return jnp.where(jnp.isnan(action), 0, jnp.clip((action - middle) / half, -limit, limit))

    def _finish(self, answer: Mapping[str, Value]) -> None:
        graph, actions, action = self.graph, self.actions, answer["action"].name
        if isinstance(actions, DiscreteActions):
            index = graph.cast(action, np.int64)
            if "possible" in answer:
                check = graph.require(answer["possible"].name, "a row allows none of the actions")
                index = graph("Add", index, check)
            if self.candidates is None:
                self._label("action", actions, index)
            else:
                labels = self.candidates.labels
                self._output("action", graph("Gather", labels.name, index), labels.dtype)
            self._output("probabilities", answer["probabilities"].name, np.float32, [self.size])
            self._output("propensity", answer["propensity"].name, np.float32)
            self._output("action_index", index, np.int64)
        else:
            shape = self._action_shape
            self._output("action", graph.reshape(action, (BATCH, *shape)), np.float32, shape)
            self._output("propensity", answer["propensity"].name, np.float32)
        if actions.kind == "composite":
            for place, (space, part) in enumerate(zip(actions.spaces, actions.slices, strict=True)):
                if isinstance(space, DiscreteActions):
                    index = graph.cast(graph("Gather", action, part.start, axis=1), np.int64)
                    self._label(
                        f"action.{actions.parts[place] if actions.parts else place}", space, index
                    )
        if self.state_size:
            self._output("next_state", answer["state"].name, np.float32, [self.state_size])

    def _label(self, role: str, actions: DiscreteActions, index: str) -> None:
        labels = label_array(actions.labels)
        self._output(role, self.graph("Gather", labels, index), labels.dtype, labels.shape[1:])

    def describe(self) -> dict[str, Any]:
        actions = self.actions.model_dump(mode="json", exclude={"declared"})
        offered = {"labels": actions["labels"]} if self.discrete else {}
        if self.candidates is not None:
            actions, offered = (
                {"kind": "discrete"},
                {"candidates": _kinds(self.candidates.features)},
            )
        return offered | {
            "format_version": 1 if self.candidates is None else FORMAT_VERSION,
            "policy_version": self.policy.version,
            "actions": actions,
            "acting_rule": {name: d.describe_rule() for name, d in self.policy.subpolicies.items()},
            "features": _kinds(self.policy.spec.features),
            "inputs": self.inputs,
            "outputs": self.outputs,
        }


def _kinds(features: Sequence[Feature]) -> list[dict[str, str]]:
    return [{"name": feature.name, "kind": feature.kind} for feature in features]


def _widened(values: Array, width: int, filler: float) -> Array:
    extra = width - values.shape[1]
    return jnp.concatenate([values, jnp.full((BATCH, extra), filler)], 1) if extra else values
