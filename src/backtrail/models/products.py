"""A layer's matrix product, with a gradient that is quick on processors."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_MOST_UNROLLED = 8


@jax.custom_vjp
def product(
    x: Float[Array, "... inputs"], weight: Float[Array, "inputs outputs"]
) -> Float[Array, "... outputs"]:
    return jnp.matmul(x, weight)


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return jnp.matmul(x, weight), (x, weight)


def _backward(kept: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    x, weight = kept
    inputs, outputs = weight.shape
    if 0 < outputs <= _MOST_UNROLLED:
        # As a sum, this fuses with the activation's gradient into one pass.
        terms = [slope[..., place, None] * weight[:, place] for place in range(outputs)]
        by_x = sum(terms[1:], terms[0])
    else:
        by_x = jnp.matmul(slope, weight.T)
    rows = math.prod(x.shape[:-1])
    x, slope = x.reshape(rows, inputs), slope.reshape(rows, outputs)
    return by_x, _flipped(x) @ slope if inputs <= outputs else _flipped(_flipped(slope) @ x)


def _flipped(matrix: Array) -> Array:
    """Its transpose, between barriers: XLA would fold it into a slower product or loop."""
    apart: Callable[[Array], Array] = jax.lax.optimization_barrier
    return apart(apart(matrix).T)


product.defvjp(_forward, _backward)
