"""The causal transformer in JAX. Its config says what it computes."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from backtrail.models.encoder_configs import TransformerConfig
from backtrail.models.encoders import Build, Key
from backtrail.models.head_configs import FORBIDDEN
from backtrail.models.layers import Generator, LayerNorm, Linear
from backtrail.models.model import Encoder, State, Tensors

Tokens = Float[Array, "batch time size"]


class TransformerBlock(eqx.Module):
    """Attention and then a feed-forward layer, each after a layer norm and added to its input."""

    attention_norm: LayerNorm
    query_key_value: Linear
    attention_output: Linear
    feed_norm: LayerNorm
    widen: Linear
    narrow: Linear

    def __init__(self, size: int, rng: Generator) -> None:
        self.attention_norm, self.feed_norm = LayerNorm(size), LayerNorm(size)
        self.query_key_value = Linear(size, 3 * size, rng)
        self.attention_output = Linear(size, size, rng)
        self.widen, self.narrow = Linear(size, 2 * size, rng), Linear(2 * size, size, rng)

    def __call__(
        self, x: Tokens, keys: Tokens, values: Tokens, bias: Float[Array, "batch heads time seen"]
    ) -> tuple[Tokens, Tokens, Tokens]:
        """The new tokens, and the earlier keys and values followed by those of these steps."""
        query, key, value = jnp.split(self.query_key_value(self.attention_norm(x)), 3, axis=-1)
        keys, values = jnp.concatenate([keys, key], 1), jnp.concatenate([values, value], 1)
        heads = bias.shape[1]
        width = x.shape[-1] // heads

        def by_head(tokens: Tokens) -> Array:
            return tokens.reshape(*tokens.shape[:2], heads, width).swapaxes(1, 2)

        logits = by_head(query) @ by_head(keys).swapaxes(2, 3) / math.sqrt(width) + bias
        attended = (jax.nn.softmax(logits) @ by_head(values)).swapaxes(1, 2).reshape(x.shape)
        x = x + self.attention_output(attended)
        return x + self.narrow(jax.nn.relu(self.widen(self.feed_norm(x)))), keys, values


class TransformerEncoder(Encoder):
    tokenizer: Encoder
    embed: Linear
    blocks: tuple[TransformerBlock, ...]
    norm: LayerNorm

    def __init__(self, config: TransformerConfig, rng: Generator, build: Build) -> None:
        self.config = config
        self.tokenizer = build(config.tokens, rng)
        self.embed = Linear(config.tokens.latent, config.size, rng)
        self.blocks = tuple(TransformerBlock(config.size, rng) for _ in range(config.blocks))
        self.norm = LayerNorm(config.size)

    def encode(self, inputs: Tensors, state: State, key: Key) -> tuple[Array, State]:
        x = self.embed(self.tokenizer(inputs, key=key)[0])
        steps = x.shape[1]
        filled = jnp.concatenate([state["filled"], jnp.ones(x.shape[:2], x.dtype)], axis=1)
        bias = self.config.attention_bias(steps) + FORBIDDEN * (1 - filled[:, None, None])
        after = {"filled": filled[:, steps:]}
        for place, block in enumerate(self.blocks):
            x, keys, values = block(x, state[f"keys{place}"], state[f"values{place}"], bias)
            after |= {f"keys{place}": keys[:, steps:], f"values{place}": values[:, steps:]}
        return self.norm(x), after
