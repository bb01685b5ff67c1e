"""The default network, an MLP over numbers and embedded categories, in NumPy alone.

Importing JAX takes longer than acting on most tables. A test holds this equal to `models`.
"""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.coding import CATEGORIES, FIRST_CATEGORY, NUMBERS, Coding
from backtrail.episodes import Column
from backtrail.policy.scorer import Arrays

FORBIDDEN, _LOG_STD_RANGE, _EPSILON = np.float32(-1e30), (-5.0, 1.0), 1e-5
_SLAB, _ZERO = 1024, np.zeros((), np.float32)
_ACTIVATIONS: dict[str, Callable[[Column], Column]] = {
    "relu": lambda x: np.maximum(x, _ZERO, out=x),
    "tanh": np.tanh,
    "silu": lambda x: x * (0.5 + 0.5 * np.tanh(0.5 * x)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
}
_HEADS = {
    "scores": {"kind", "latent", "layers", "size", "duelling", "threshold"},
    "gaussian": {"kind", "latent", "layers", "size", "squashed", "labels"},
}
_LAYERS = {"hidden", "activation", "layer_norm", "dropout"}


class Perceptron:
    def __init__(self, settings: Mapping[str, Any], weights: Mapping[str, Column]) -> None:
        self._head, self._inputs = settings["head"], settings["encoder"]["inputs"]
        self._weights, self._layers = weights, self._head["layers"]
        self._places = [str(place) for place in range(len(self._layers["hidden"]))]
        self._activation = _ACTIVATIONS[self._layers["activation"]]

    @classmethod
    def of(cls, settings: Mapping[str, Any], weights: Mapping[str, Column]) -> "Perceptron | None":
        """None for any other network, and for one with a setting that is not known here."""
        encoder, head = settings["encoder"], settings["head"]
        if encoder["kind"] != "combiner" or head.keys() != _HEADS.get(head["kind"]):
            return None
        inputs, layers = encoder["inputs"], head["layers"]
        remembers = inputs["frames"] > 1 or inputs["previous_action"] or inputs["previous_reward"]
        is_known = layers.keys() == _LAYERS and layers["activation"] in _ACTIVATIONS
        is_plain = is_known and not (remembers or inputs["images"] or head.get("labels"))
        return cls(settings, weights) if is_plain else None

    def fits(self, coding: Coding) -> bool:
        """Whether its weights take this coding's rows and give its actions."""
        codes = [FIRST_CATEGORY + len(known) for known in coding.vocabularies.values()]
        row = {
            NUMBERS: np.zeros((1, len(coding.centre) + len(coding.flagged)), np.float32),
            CATEGORIES: np.array([codes], np.int32) - 1,
        }
        try:
            shapes = {output.shape for output in self(row, None).values()}
        except (LookupError, ValueError):
            return False
        sizes_agree = (
            self._inputs["categories"] == codes and self._head["size"] == coding.actions.size
        )
        return sizes_agree and shapes == {(1, coding.actions.size)}

    def __call__(self, inputs: Arrays, allowed: Column | None) -> Arrays:
        if (rows := len(inputs[NUMBERS])) > _SLAB:  # Hidden layers stay in cache.
            slabs = [slice(start, start + _SLAB) for start in range(0, rows, _SLAB)]
            parts = [
                self(
                    {k: v[at] for k, v in inputs.items()}, None if allowed is None else allowed[at]
                )
                for at in slabs
            ]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        x = inputs[NUMBERS]
        if self._inputs["categories"]:
            embedded = [
                self._weights[f"encoder.parts.0.embeddings.{place}.table"].take(codes, axis=0)
                for place, codes in enumerate(inputs[CATEGORIES].T)
            ]
            x = np.concatenate([x, *embedded], axis=1)
        return self._scores(x, allowed) if self._head["kind"] == "scores" else self._normal(x)

    @cached_property
    def _pairs(self) -> dict[str, tuple[Column, Column]]:
        """Each layer's weight and bias. As one row, a bias spares a single decision broadcasting."""
        names = [name.removesuffix(".bias") for name in self._weights if name.endswith(".bias")]
        return {n: (self._weights[f"{n}.weight"], self._weights[f"{n}.bias"][None]) for n in names}

    def _linear(self, name: str, x: Column) -> Column:
        weight, bias = self._pairs[name]
        result: Column = x.dot(weight)
        result += bias
        return result

    def _hidden(self, head: str, x: Column) -> Column:
        for place in self._places:
            x = self._linear(f"{head}.mlp.linears.{place}", x)
            if self._layers["layer_norm"]:
                x -= x.mean(-1, keepdims=True)
                x /= np.sqrt((x * x).mean(-1, keepdims=True) + _EPSILON)
                x *= self._weights[f"{head}.mlp.norms.{place}.weight"]
                x += self._weights[f"{head}.mlp.norms.{place}.bias"]
            x = self._activation(x)
        return x

    def _scores(self, x: Column, allowed: Column | None) -> Arrays:
        hidden = self._hidden("head", x)
        scores = self._linear("head.output", hidden)
        if self._head["duelling"]:
            scores = self._linear("head.value", hidden) + scores - scores.max(-1, keepdims=True)
        if threshold := self._head["threshold"]:
            logits = self._linear("head.behaviour.output", self._hidden("head.behaviour", x))
            logits = logits if allowed is None else np.where(allowed, logits, FORBIDDEN)
            allowed = logits >= logits.max(-1, keepdims=True) + math.log(threshold)
        return {"scores": scores if allowed is None else np.where(allowed, scores, FORBIDDEN)}

    def _normal(self, x: Column) -> Arrays:
        hidden, (lowest, highest) = self._hidden("head", x), _LOG_STD_RANGE
        mean = np.tanh(self._linear("head.output", hidden))
        if not self._head["squashed"]:
            log_std = self._weights["head.log_std"].clip(lowest, highest)
            return {"mean": mean, "log_std": np.repeat(log_std[None], len(mean), axis=0)}
        log_std = self._linear("head.spread", hidden).clip(lowest, highest)
        return {
            "mean": mean,
            "log_std": np.maximum(log_std + np.log(1 + 1e-6 - mean * mean), lowest),
        }
