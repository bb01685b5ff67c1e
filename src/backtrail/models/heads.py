"""The heads in JAX, and the actor that puts one on an encoder."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from backtrail.models import head_configs as configs
from backtrail.models.encoders import Build, Key
from backtrail.models.head_configs import FORBIDDEN, LOG_STD_RANGE
from backtrail.models.layers import MLP, Generator, Linear, weight
from backtrail.models.model import Encoder, Model, State, Tensors, subkey
from backtrail.models.specs import check_tensors

Mask = Bool[Array, "... actions"] | None


def forbid(scores: Float[Array, "... actions"], allowed: Mask) -> Float[Array, "... actions"]:
    return scores if allowed is None else jnp.where(allowed, scores, FORBIDDEN)


def _hidden(head: "ValueHead | ScoreHead | GaussianHead", latent: Array, key: Key) -> Array:
    check_tensors({"latent": latent}, head.input_specs, f"{type(head).__name__}: the input")
    return head.mlp(latent, key)


class ValueHead(Model):
    mlp: MLP
    output: Linear

    def __init__(self, config: configs.ValueHeadConfig, rng: Generator, build: Build) -> None:
        self.config = config
        self.mlp = MLP(config.latent, config.layers, rng)
        self.output = Linear(config.layers.width(config.latent), config.size, rng)

    def values(self, latent: Array, key: Key = None) -> Array:
        return self.output(_hidden(self, latent, key))

    def __call__(self, latent: Array, *, key: Key = None) -> dict[str, Array]:
        return {"values": self.values(latent, key)}


class ScoreHead(Model):
    mlp: MLP
    output: Linear
    value: Linear | None
    behaviour: ValueHead | None

    def __init__(self, config: configs.ScoreHeadConfig, rng: Generator, build: Build) -> None:
        self.config, width = config, config.layers.width(config.latent)
        self.mlp = MLP(config.latent, config.layers, rng)
        self.output = Linear(width, config.size, rng)
        self.value = Linear(width, 1, rng) if config.duelling else None
        clone = configs.ValueHeadConfig(
            latent=config.latent, layers=config.layers, size=config.size
        )
        self.behaviour = None if config.threshold is None else build(clone, rng)

    def values(self, latent: Array, key: Key = None) -> Array:
        """Every action's score, before masks and the filter."""
        hidden = _hidden(self, latent, key)
        scores = self.output(hidden)
        if self.value is None:
            return scores
        # The largest rather than the mean, so that adding a poor action moves no other's value.
        return self.value(hidden) + scores - scores.max(-1, keepdims=True)

    def __call__(self, latent: Array, allowed: Mask = None, *, key: Key = None) -> dict[str, Array]:
        scores = forbid(self.values(latent, key), allowed)
        if self.behaviour is not None and self.config.threshold:
            logits = forbid(self.behaviour.values(latent), allowed)
            floor = logits.max(-1, keepdims=True) + math.log(self.config.threshold)
            scores = forbid(scores, logits >= floor)
        return {"scores": scores}


class GaussianHead(Model):
    mlp: MLP
    output: Linear
    spread: Linear | None
    log_std: Array | None
    parts: tuple[Linear, ...]

    def __init__(self, config: configs.GaussianHeadConfig, rng: Generator, build: Build) -> None:
        self.config, width = config, config.layers.width(config.latent)
        self.mlp = MLP(config.latent, config.layers, rng)
        self.output = Linear(width, config.size, rng)
        self.spread = Linear(width, config.size, rng) if config.squashed else None
        self.log_std = None if config.squashed else weight(np.full(config.size, -1.0))
        self.parts = tuple(Linear(width, labels, rng) for labels in config.labels)

    def unsquashed(self, latent: Array, key: Key = None) -> tuple[Array, Array, list[Array]]:
        """The mean before tanh, the log of the spread, and each discrete part's logits."""
        hidden = _hidden(self, latent, key)
        mean = self.output(hidden)
        log_std = jnp.asarray(self.log_std) if self.spread is None else self.spread(hidden)
        log_std = jnp.broadcast_to(jnp.clip(log_std, *LOG_STD_RANGE), mean.shape)
        return mean, log_std, [part(hidden) for part in self.parts]

    def __call__(self, latent: Array, allowed: Mask = None, *, key: Key = None) -> dict[str, Array]:
        mean, log_std, logits = self.unsquashed(latent, key)
        mean = jnp.tanh(mean)
        if self.config.squashed:
            log_std = jnp.maximum(log_std + jnp.log(1 + 1e-6 - mean * mean), LOG_STD_RANGE[0])
        scores = {"scores": jnp.concatenate(logits, axis=-1)} if logits else {}
        return {"mean": mean, "log_std": log_std} | scores


class Actor(Model):
    """The network that acts. Call it with inputs and a state, for the head's outputs and a new
    state.

    Attributes:
        encoder: Maps the inputs to a latent.
        head: Maps the latent to scores, or to a mean and a spread.
    """

    encoder: Encoder
    head: ScoreHead | GaussianHead

    @classmethod
    def of(cls, encoder: Encoder, head: ScoreHead | GaussianHead) -> "Actor":
        """Join two built models.

        Args:
            encoder: Maps the inputs to a latent.
            head: Takes a latent of that size.
        """
        return cls(configs.ActorConfig(encoder=encoder.config, head=head.config), encoder, head)

    def __call__(
        self, inputs: Tensors, state: State | None = None, allowed: Mask = None, *, key: Key = None
    ) -> tuple[dict[str, Array], State]:
        latent, state = self.encoder(inputs, state, key=subkey(key, 0))
        return self.head(latent, allowed, key=subkey(key, 1)), state
