"""A subpolicy's step written in JAX for tracing: history, scorers, acting rule and draw.

The scorers and the rule are the policy's own code. The draw is written again, since ONNX lacks the
inverse of the normal distribution.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from backtrail.coding import ACTION, KNOWN, REWARD
from backtrail.models import ModelSpec
from backtrail.policy.rule import Rule
from backtrail.policy.subpolicy import Subpolicy

Arrays = dict[str, Array]
_HALVINGS = 24


class PackedState:
    """A subpolicy's history and recurrent state as one row of floats, all zeros at the start."""

    def __init__(self, subpolicy: Subpolicy) -> None:
        self.depths: dict[str, int] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        rows = ModelSpec.of(subpolicy.coding, previous_action=True, previous_reward=True)
        shapes = {rows.views[name].column: spec.shape for name, spec in rows.tensors.items()}
        for view in subpolicy.views.values():
            # The latest action and reward are inputs, since only the caller knows them.
            depth = view.before - (view.column in (ACTION, REWARD))
            if depth > self.depths.get(view.column, 0):
                self.depths[view.column] = depth
                self.shapes[view.column] = (depth, *shapes[view.column])
        self.initial = subpolicy.initial_state(1)
        self.shapes |= {name: values.shape[1:] for name, values in self.initial.items()}
        self.size = sum(map(math.prod, self.shapes.values()))

    def unpack(self, packed: Array) -> Arrays:
        parts, start = {}, 0
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            parts[name] = packed[:, start:stop].reshape(len(packed), *shape) + self.initial.get(
                name, 0
            )
            start = stop
        return parts

    def pack(self, parts: Arrays) -> Array:
        flat = [
            (parts[name] - self.initial.get(name, 0)).reshape(len(parts[name]), math.prod(shape))
            for name, shape in self.shapes.items()
        ]
        return jnp.concatenate(flat, axis=1, dtype=jnp.float32)


def draws_needed(subpolicy: Subpolicy) -> int:
    """How many uniform numbers a row takes: none where the rule leaves nothing to chance."""
    rule = subpolicy.rule
    if rule.certain:
        return 0
    return 1 + len(rule.layout.parts) + len(rule.layout.numbers)


def decide(
    subpolicy: Subpolicy,
    coded: Mapping[str, Array],
    packed: Array | None,
    allowed: Bool[Array, "batch labels"] | None,
    uniform: Float[Array, "batch draws"],
    candidates: Arrays | None = None,
) -> Arrays:
    """`action` and `propensity`, and where they apply `probabilities` and the next `state`."""
    memory = PackedState(subpolicy)
    held = memory.unpack(packed) if packed is not None else {}
    latest = {column: values[:, None] for column, values in coded.items()}
    for column in memory.depths:
        latest[column] = jnp.concatenate(
            [held[column].astype(coded[column].dtype), latest[column]], 1
        )
        held[column] = latest[column][:, 1:]
    inputs = {}
    for name, view in subpolicy.views.items():
        now = latest[view.column].shape[1] - 1 + (view.column in (ACTION, REWARD))
        frames = [latest[view.column][:, now + shift] for shift in view.shifts]
        inputs[name] = frames[0] if isinstance(view.shift, int) else jnp.stack(frames, 1)
    rule, scorers = subpolicy.rule, None
    if candidates is not None and (catalogue := subpolicy.coding.catalogue):
        scorers, known = subpolicy.scorers_over(candidates), candidates[KNOWN]
        # A mask makes the rule count the candidates, whose number is not known yet.
        allowed = jnp.ones((len(uniform), len(known)), bool) if allowed is None else allowed
        if rule.rarity is not None:
            rule = replace(rule, rarity=jnp.asarray(catalogue.rarities)[known + 1])
    state = {name: held[name] for name in memory.initial}
    outputs, state = subpolicy.outputs(inputs, state, allowed, scorers)
    outputs, held = subpolicy.offset(outputs), held | state
    if subpolicy.coding.actions.kind == "discrete":
        decision = _among_labels(rule, outputs, allowed, uniform)
    else:
        decision = _among_numbers(rule, outputs, uniform)
    return decision | ({"state": memory.pack(held)} if memory.size else {})


def _choose(probabilities: Array, uniform: Array) -> Array:
    cumulative = jnp.cumsum(probabilities, axis=1)
    return jnp.argmax(cumulative > uniform[:, None] * cumulative.max(1, keepdims=True), axis=1)


def _at(values: Array, index: Array) -> Array:
    """`values[row, index[row]]`."""
    chosen = jax.nn.one_hot(index, values.shape[1])
    return (values * chosen.reshape(chosen.shape + (1,) * (values.ndim - 2))).sum(axis=1)


def _among_labels(rule: Rule, outputs: Sequence[Arrays], allowed: Any, uniform: Array) -> Arrays:
    probabilities = rule.probabilities(outputs, allowed)
    action = _choose(probabilities, uniform[:, 0])
    return {
        "action": action,
        "propensity": _at(probabilities, action),
        "probabilities": probabilities,
    }


def _among_numbers(rule: Rule, outputs: Sequence[Arrays], uniform: Array) -> Arrays:
    layout, rows, shares = rule.layout, len(uniform), jnp.array(rule.shares)
    component = _choose(jnp.broadcast_to(shares, (rows, len(shares))), uniform[:, 0])
    entries, weights = {}, jnp.broadcast_to(shares, (rows, len(shares)))
    for draw, (place, labels) in enumerate(layout.parts, 1):
        chances = jnp.stack(rule.chances(outputs, None, labels), 1)
        label = _choose(_at(chances, component), uniform[:, min(draw, uniform.shape[1] - 1)])
        entries[place] = label.astype(jnp.float32)
        weights *= _at(chances.swapaxes(1, 2), label)
    if len(layout.numbers):
        numbers, density = _numbers(rule, outputs, component, uniform[:, -len(layout.numbers) :])
        entries |= {int(place): numbers[:, i] for i, place in enumerate(layout.numbers)}
        weights *= density
    action = jnp.stack([entries[place] for place in sorted(entries)], 1)
    return {"action": action, "propensity": weights.sum(1)}


def _numbers(
    rule: Rule, outputs: Sequence[Arrays], component: Array, uniform: Array
) -> tuple[Array, Array | float]:
    """The drawn numbers in the log's units, and their density under each component."""
    low, high, half = rule.layout.low, rule.layout.high, rule.layout.half
    means, spreads = rule.normals(outputs)
    means = jnp.clip(means, -1, 1)
    scaled, density = _at(means, component), math.nan if half.any() else 1.0
    if rule.explore or any(rule.sample):
        spread = _at(spreads, component)
        scaled = jnp.where(spread > 0, _quantile(scaled, spread, uniform), scaled)
    action = jnp.clip(rule.layout.middle + half * scaled, *_inward(low, high))
    if not (rule.explore or all(rule.sample)):
        return action, density
    inside = _normal_below((1 - means) / spreads) - _normal_below((-1 - means) / spreads)
    normal = jnp.exp(-0.5 * ((scaled[:, None] - means) / spreads) ** 2) / math.sqrt(2 * math.pi)
    each = normal / (spreads * inside * np.where(half > 0, half, 1))
    return action, jnp.where(half > 0, each, 1).prod(-1)


def _normal_below(x: Array) -> Array:
    return (1 + jax.lax.erf(x / math.sqrt(2))) / 2


def _quantile(mean: Array, spread: Array, share: Array) -> Array:
    """Of a normal variable cut off at -1 and 1, by halving: ONNX has no inverse of erf."""
    below, above = _normal_below((-1 - mean) / spread), _normal_below((1 - mean) / spread)
    target, value = below + share * (above - below), jnp.zeros_like(mean)
    for halving in range(1, _HALVINGS + 1):
        rise = _normal_below((value - mean) / spread) < target
        value += jnp.where(rise, 0.5**halving, -(0.5**halving))
    return value


def _inward(low: Any, high: Any) -> tuple[Any, Any]:
    """Bounds as float32, rounded so that no action lies outside the true ones."""
    lower, upper = low.astype(np.float32), high.astype(np.float32)
    return (
        np.where(lower < low, np.nextafter(lower, upper), lower),
        np.where(upper > high, np.nextafter(upper, lower), upper),
    )
