"""The encoders in JAX. Their configs say what each one computes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from backtrail.coding import CATEGORIES, NUMBERS
from backtrail.models import encoder_configs as configs
from backtrail.models.layers import MLP, Convolution, Embedding, Generator, Linear
from backtrail.models.model import Encoder, Model, State, Tensors, subkey
from backtrail.models.specs import PREVIOUS_ACTION, PREVIOUS_REWARD

Key = PRNGKeyArray | None
Build = Callable[[Any, Generator], Any]


def _flat(x: Array) -> Array:
    return x.reshape(len(x), math.prod(x.shape[1:]))


class EmbeddingEncoder(Encoder):
    embeddings: tuple[Embedding, ...]

    def __init__(self, config: configs.EmbeddingConfig, rng: Generator, build: Build) -> None:
        self.config = config
        self.embeddings = tuple(Embedding(n, config.size, rng) for n in config.inputs.categories)

    def encode(self, inputs: Tensors, state: State, key: Key) -> tuple[Array, State]:
        codes = inputs[CATEGORIES]
        vectors = [_flat(embed(codes[..., i])) for i, embed in enumerate(self.embeddings)]
        return jnp.concatenate(vectors, axis=-1), state


class CNNEncoder(Encoder):
    convolutions: tuple[Convolution, ...]
    output: Linear

    def __init__(self, config: configs.CNNConfig, rng: Generator, build: Build) -> None:
        self.config = config
        self.convolutions = tuple(
            Convolution((min(kernel, height), min(kernel, width), before, after), stride, rng)
            for (height, width, before), (after, kernel, stride) in zip(
                config.planes, config.filters, strict=False
            )
        )
        self.output = Linear(math.prod(config.planes[-1]), config.size, rng)

    def encode(self, inputs: Tensors, state: State, key: Key) -> tuple[Array, State]:
        height, width, channels = self.config.planes[0]
        x = jnp.asarray(inputs[self.config.input_name], jnp.float32) / 255
        if self.config.channels_first:
            x = x.reshape(len(x), channels, height, width).transpose(0, 2, 3, 1)
        else:
            frames = self.config.inputs.frames
            x = x.reshape(len(x), frames, height, width, channels // frames).transpose(
                0, 2, 3, 1, 4
            )
            x = x.reshape(len(x), height, width, channels)
        for convolution, padding in zip(self.convolutions, self.config.padding, strict=True):
            x = jax.nn.relu(convolution(x, padding))
        return jax.nn.relu(self.output(_flat(x))), state


class Combiner(Encoder):
    parts: tuple[Encoder, ...]
    action: Embedding | None

    def __init__(self, config: configs.CombinerConfig, rng: Generator, build: Build) -> None:
        self.config, spec = config, config.inputs
        self.parts = tuple(build(part, rng) for part in config.parts)
        embedded = spec.previous_action and spec.discrete
        self.action = Embedding(spec.action_size + 1, config.embedding, rng) if embedded else None

    def encode(self, inputs: Tensors, state: State, key: Key) -> tuple[Array, State]:
        pieces = [inputs[NUMBERS], *(part(inputs)[0] for part in self.parts)]
        if PREVIOUS_ACTION in inputs:
            action = inputs[PREVIOUS_ACTION]
            pieces.append(action if self.action is None else self.action(action))
        if PREVIOUS_REWARD in inputs:
            pieces.append(inputs[PREVIOUS_REWARD])
        return jnp.concatenate([_flat(piece) for piece in pieces], axis=-1), state


class MLPEncoder(Encoder):
    tokenizer: Encoder
    mlp: MLP

    def __init__(self, config: configs.MLPConfig, rng: Generator, build: Build) -> None:
        self.config = config
        self.tokenizer = build(config.tokens, rng)
        self.mlp = MLP(config.tokens.latent, config.layers, rng)

    def encode(self, inputs: Tensors, state: State, key: Key) -> tuple[Array, State]:
        return self.mlp(self.tokenizer(inputs, key=subkey(key, 100))[0], key), state


def _gru_step(from_input: Array, from_hidden: Array, state: State) -> State:
    reset_x, update_x, new_x = jnp.split(from_input, 3, axis=-1)
    reset_h, update_h, new_h = jnp.split(from_hidden, 3, axis=-1)
    new = jnp.tanh(new_x + jax.nn.sigmoid(reset_x + reset_h) * new_h)
    return {"hidden": new + jax.nn.sigmoid(update_x + update_h) * (state["hidden"] - new)}


def _lstm_step(from_input: Array, from_hidden: Array, state: State) -> State:
    enter, forget, new, leave = jnp.split(from_input + from_hidden, 4, axis=-1)
    cell = jax.nn.sigmoid(forget) * state["cell"] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return {"cell": cell, "hidden": jax.nn.sigmoid(leave) * jnp.tanh(cell)}


_CELLS = {"gru": (3, _gru_step), "lstm": (4, _lstm_step)}


class RecurrentEncoder(Encoder):
    """A GRU or an LSTM, with gates in PyTorch's order."""

    tokenizer: Encoder
    from_input: Linear
    from_hidden: Linear

    def __init__(self, config: configs.RecurrentConfig, rng: Generator, build: Build) -> None:
        self.config, gates = config, _CELLS[config.kind][0]
        self.tokenizer = build(config.tokens, rng)
        self.from_input = Linear(config.tokens.latent, gates * config.size, rng)
        self.from_hidden = Linear(config.size, gates * config.size, rng)

    def encode(self, inputs: Tensors, state: State, key: Key) -> tuple[Array, State]:
        def step(state: State, from_input: Array) -> tuple[State, Array]:
            state = _CELLS[self.config.kind][1](
                from_input, self.from_hidden(state["hidden"]), state
            )
            return state, state["hidden"]

        from_inputs = self.from_input(self.tokenizer(inputs, key=key)[0].swapaxes(0, 1))
        if len(from_inputs) == 1:  # Acting takes one step at a time, and needs no loop.
            state, latent = step(dict(state), from_inputs[0])
            return latent[:, None], state
        state, latents = jax.lax.scan(step, dict(state), from_inputs)
        return latents.swapaxes(0, 1), state


class ActorCriticEncoder(Model):
    actor: Encoder
    critic: Encoder | None

    def __init__(self, config: configs.ActorCriticConfig, rng: Generator, build: Build) -> None:
        self.config = config
        self.actor = build(config.encoder, rng)
        self.critic = None if config.shared or config.inference_only else build(config.encoder, rng)

    def __call__(
        self, inputs: Tensors, state: State | None = None, *, key: Key = None
    ) -> tuple[dict[str, Array], State]:
        if self.config.shared:
            latent, state = self.actor(inputs, state, key=key)
            return dict.fromkeys(self.config.roles, latent), state
        latents: dict[str, Array] = {}
        carried: State = {}
        for place, role in enumerate(self.config.roles):
            names = self.config.encoder.state_specs if state else ()
            own = {name: (state or {})[f"{role}.{name}"] for name in names}
            latents[role], own = getattr(self, role)(inputs, own, key=subkey(key, place))
            carried |= {f"{role}.{name}": value for name, value in own.items()}
        return latents, carried
