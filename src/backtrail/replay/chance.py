"""Random numbers inside the compiled loop, where `jax.random` would cost a tenth of an update."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray


def random_bits(key: PRNGKeyArray, size: int) -> Array:
    """32 bits each: MurmurHash3's finaliser over a counter."""
    first, second = jax.random.key_data(key)[:2]
    x = jnp.arange(size, dtype=jnp.uint32) * np.uint32(0x9E3779B9) + first
    x = ((x ^ (x >> 16)) * np.uint32(0x85EBCA6B)) ^ second
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return jnp.asarray(x ^ (x >> 16))


def uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Strictly between 0 and 1."""
    return ((random_bits(key, math.prod(shape)) >> 9).reshape(shape) + 0.5) / 2.0**23


def as_normal(uniform: Array) -> Array:
    """Standard normal draws from uniform ones."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)
