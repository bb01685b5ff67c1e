"""One step of any built-in network over numbers and categories, in NumPy alone.

Importing JAX takes longer than acting on most tables. A test holds this equal to `models`.
"""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.coding import ACTION, CATEGORIES, FIRST_CATEGORY, NUMBERS, REWARD, Coding
from backtrail.episodes import Column, View
from backtrail.policy.scorer import Arrays

Settings = Mapping[str, Any]

FORBIDDEN, _LOG_STD_RANGE, _EPSILON = np.float32(-1e30), (-5.0, 1.0), 1e-5
_SLAB, _ZERO = 1024, np.zeros((), np.float32)
_EARLIER = {"previous_action": View(ACTION, -1), "previous_reward": View(REWARD, -1)}


def _sigmoid(x: Column) -> Column:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


_ACTIVATIONS: dict[str, Callable[[Column], Column]] = {
    "relu": lambda x: np.maximum(x, _ZERO, out=x),
    "tanh": np.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
}
_KNOWN = {
    "embedding": {"inputs", "size"},
    "combiner": {"inputs", "embedding", "cnn"},
    "mlp": {"inputs", "tokenizer", "layers"},
    "gru": {"inputs", "tokenizer", "size"},
    "lstm": {"inputs", "tokenizer", "size"},
    "transformer": {"inputs", "tokenizer", "size", "blocks", "heads", "context"},
    "scores": {"latent", "layers", "size", "duelling", "threshold"},
    "gaussian": {"latent", "layers", "size", "squashed", "labels"},
}
"""The settings of each kind of encoder and head."""
_LAYERS = {"hidden", "activation", "layer_norm", "dropout"}


def _is_known(part: Settings) -> bool:
    if part.keys() - {"kind"} != _KNOWN.get(part["kind"]):
        return False
    layers = part.get("layers")
    if layers and not (layers.keys() == _LAYERS and layers["activation"] in _ACTIVATIONS):
        return False
    return "tokenizer" not in part or _is_known(part["tokenizer"])


class NumpyNetwork:
    def __init__(self, settings: Settings, weights: Mapping[str, Column]) -> None:
        self._encoder, self._head, self._weights = settings["encoder"], settings["head"], weights
        self._inputs = self._encoder["inputs"]

    @classmethod
    def of(cls, settings: Settings, weights: Mapping[str, Column]) -> "NumpyNetwork | None":
        """None for a network with images, an encoder of the user's or a setting not known here."""
        is_known = _is_known(settings["encoder"]) and _is_known(settings["head"])
        is_plain = is_known and not settings["encoder"]["inputs"]["images"]
        return cls(settings, weights) if is_plain else None

    @cached_property
    def views(self) -> dict[str, View]:
        frames = self._inputs["frames"]
        shift = tuple(range(1 - frames, 1)) if frames > 1 else 0
        columns = [NUMBERS, CATEGORIES] if self._inputs["categories"] else [NUMBERS]
        earlier = {name: view for name, view in _EARLIER.items() if self._inputs[name]}
        return {name: View(name, shift) for name in columns} | earlier

    def initial_state(self, rows: int) -> Arrays:
        encoder, shapes = self._encoder, dict[str, tuple[int, ...]]()
        if encoder["kind"] == "transformer":
            blocks, context = range(encoder["blocks"]), encoder["context"]
            cached = [f"{part}{block}" for part in ("keys", "values") for block in blocks]
            shapes = {"filled": (context,), **dict.fromkeys(cached, (context, encoder["size"]))}
        elif encoder["kind"] in ("gru", "lstm"):
            names = ["cell", "hidden"] if encoder["kind"] == "lstm" else ["hidden"]
            shapes = dict.fromkeys(names, (encoder["size"],))
        return {name: np.zeros((rows, *shape), np.float32) for name, shape in shapes.items()}

    def fits(self, coding: Coding) -> bool:
        """Whether its weights take this coding's rows and give its actions."""
        codes = [FIRST_CATEGORY + len(known) for known in coding.vocabularies.values()]
        frames, size, head = self._inputs["frames"], coding.actions.size, self._head
        stack = (1, frames) if frames > 1 else (1,)
        discrete, parts = coding.actions.kind == "discrete", len(head.get("labels", ()))
        row = {
            NUMBERS: np.zeros((*stack, len(coding.centre) + len(coding.flagged)), np.float32),
            CATEGORIES: np.tile(np.array(codes, np.int32) - 1, (*stack, 1)),
            "previous_action": np.array([size], np.int32) if discrete else np.zeros((1, size)),
            "previous_reward": np.zeros(1),
        }
        try:
            outputs, _ = self(row, {}, None)
        except (LookupError, ValueError):
            return False
        sizes_agree = self._inputs["categories"] == codes and head["size"] + parts == size
        return bool(sizes_agree and next(iter(outputs.values())).shape == (1, head["size"]))

    def __call__(
        self, inputs: Arrays, state: Arrays, allowed: Column | None
    ) -> tuple[Arrays, Arrays]:
        if (rows := len(inputs[NUMBERS])) > _SLAB:  # Hidden layers stay in cache.
            slabs = [slice(start, start + _SLAB) for start in range(0, rows, _SLAB)]
            parts = [
                self(_at(inputs, at), _at(state, at), None if allowed is None else allowed[at])
                for at in slabs
            ]
            return _joined([outputs for outputs, _ in parts]), _joined([own for _, own in parts])
        if (kind := self._encoder["kind"]) in ("embedding", "combiner", "mlp"):
            x = self._tokens("encoder", self._encoder, inputs)
        else:
            x = self._tokens("encoder.tokenizer", self._encoder["tokenizer"], inputs)
            x, state = getattr(self, f"_{kind}")(x, state or self.initial_state(rows))
        return self._scores(x, allowed) if self._head["kind"] == "scores" else self._normal(
            x
        ), state

    def _tokens(self, name: str, encoder: Settings, inputs: Arrays) -> Column:
        if encoder["kind"] == "mlp":
            x = self._tokens(f"{name}.tokenizer", encoder["tokenizer"], inputs)
            return self._hidden(name, encoder["layers"], x)
        if encoder["kind"] == "embedding":
            return np.concatenate([*map(_flat, self._embedded(name, inputs))], axis=1)
        pieces = [inputs[NUMBERS], *self._embedded(f"{name}.parts.0", inputs)]
        if self._inputs["previous_action"]:
            pieces.append(inputs["previous_action"])
            if self._inputs["discrete"]:
                pieces[-1] = self._weights[f"{name}.action.table"].take(pieces[-1], axis=0)
        if self._inputs["previous_reward"]:
            pieces.append(inputs["previous_reward"][:, None])
        if self._inputs["frames"] > 1:
            pieces = [*map(_flat, pieces)]
        return np.concatenate(pieces, axis=1) if len(pieces) > 1 else np.asarray(pieces[0])

    def _embedded(self, name: str, inputs: Arrays) -> list[Column]:
        return [
            self._weights[f"{name}.embeddings.{at}.table"].take(inputs[CATEGORIES][..., at], axis=0)
            for at in range(len(self._inputs["categories"]))
        ]

    def _gru(self, x: Column, state: Arrays) -> tuple[Column, Arrays]:
        size, hidden = self._encoder["size"], state["hidden"]
        own, held = (
            self._linear("encoder.from_input", x),
            self._linear("encoder.from_hidden", hidden),
        )
        gates = _sigmoid(own[:, : 2 * size] + held[:, : 2 * size])
        new = np.tanh(own[:, 2 * size :] + gates[:, :size] * held[:, 2 * size :])
        hidden = new + gates[:, size:] * (hidden - new)
        return hidden, {"hidden": hidden}

    def _lstm(self, x: Column, state: Arrays) -> tuple[Column, Arrays]:
        sums = self._linear("encoder.from_input", x) + self._linear(
            "encoder.from_hidden", state["hidden"]
        )
        sums = sums.reshape(len(x), 4, self._encoder["size"]).swapaxes(0, 1)
        enter, forget, _, leave = _sigmoid(sums)
        cell = forget * state["cell"] + enter * np.tanh(sums[2])
        hidden = leave * np.tanh(cell)
        return hidden, {"cell": cell, "hidden": hidden}

    def _transformer(self, x: Column, state: Arrays) -> tuple[Column, Arrays]:
        size, heads, context = (self._encoder[name] for name in ("size", "heads", "context"))
        x, rows, width = self._linear("encoder.embed", x), len(x), size // heads
        filled = np.concatenate([state["filled"], np.ones((rows, 1), np.float32)], axis=1)
        slopes = 2.0 ** (-8 * np.arange(1, heads + 1) / heads)
        by_distance = np.outer(slopes, np.arange(-context, 1)).astype(np.float32)
        bias, after = by_distance + FORBIDDEN * (1 - filled[:, None]), {"filled": filled[:, 1:]}
        for place in range(self._encoder["blocks"]):
            name = f"encoder.blocks.{place}"
            own = self._linear(f"{name}.query_key_value", self._normed(f"{name}.attention_norm", x))
            query, key, value = np.split(own[:, None], 3, axis=-1)
            keys = np.concatenate([state[f"keys{place}"], key], axis=1)
            values = np.concatenate([state[f"values{place}"], value], axis=1)
            after |= {f"keys{place}": keys[:, 1:], f"values{place}": values[:, 1:]}
            query, keys, values = (
                tokens.reshape(*tokens.shape[:2], heads, width).swapaxes(1, 2)
                for tokens in (query, keys, values)
            )
            logits = query @ keys.swapaxes(2, 3) / math.sqrt(width) + bias[:, :, None]
            weights = np.exp(logits - logits.max(-1, keepdims=True))
            attended = (weights / weights.sum(-1, keepdims=True) @ values).reshape(rows, size)
            x = x + self._linear(f"{name}.attention_output", attended)
            wide = self._linear(f"{name}.widen", self._normed(f"{name}.feed_norm", x))
            x = x + self._linear(f"{name}.narrow", np.maximum(wide, _ZERO))
        return self._normed("encoder.norm", x), after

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

    def _normed(self, name: str, x: Column) -> Column:
        weight, bias = self._pairs[name]
        x = np.subtract(x, x.mean(-1, keepdims=True))
        x /= np.sqrt((x * x).mean(-1, keepdims=True) + _EPSILON)
        x *= weight
        x += bias
        return np.asarray(x)

    def _hidden(self, name: str, layers: Settings, x: Column) -> Column:
        activation = _ACTIVATIONS[layers["activation"]]
        for place in range(len(layers["hidden"])):
            x = self._linear(f"{name}.mlp.linears.{place}", x)
            x = activation(
                self._normed(f"{name}.mlp.norms.{place}", x) if layers["layer_norm"] else x
            )
        return x

    def _scores(self, x: Column, allowed: Column | None) -> Arrays:
        layers = self._head["layers"]
        hidden = self._hidden("head", layers, x)
        scores = self._linear("head.output", hidden)
        if self._head["duelling"]:
            scores = self._linear("head.value", hidden) + scores - scores.max(-1, keepdims=True)
        if threshold := self._head["threshold"]:
            logits = self._linear(
                "head.behaviour.output", self._hidden("head.behaviour", layers, x)
            )
            logits = logits if allowed is None else np.where(allowed, logits, FORBIDDEN)
            allowed = logits >= logits.max(-1, keepdims=True) + math.log(threshold)
        return {"scores": scores if allowed is None else np.where(allowed, scores, FORBIDDEN)}

    def _normal(self, x: Column) -> Arrays:
        hidden, (lowest, highest) = self._hidden("head", self._head["layers"], x), _LOG_STD_RANGE
        mean = np.tanh(self._linear("head.output", hidden))
        if self._head["squashed"]:
            log_std = self._linear("head.spread", hidden).clip(lowest, highest)
            log_std = np.maximum(log_std + np.log(1 + 1e-6 - mean * mean), lowest)
        else:
            log_std = self._weights["head.log_std"].clip(lowest, highest)[None].repeat(len(x), 0)
        parts = [
            self._linear(f"head.parts.{at}", hidden) for at in range(len(self._head["labels"]))
        ]
        scores = {"scores": np.concatenate(parts, axis=1)} if parts else {}
        return {"mean": mean, "log_std": log_std} | scores


def _flat(x: Column) -> Column:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def _at(arrays: Arrays, rows: slice) -> Arrays:
    return {name: values[rows] for name, values in arrays.items()}


def _joined(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
