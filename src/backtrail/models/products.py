"""A layer's matrix product, with a gradient that is quick when one side of the matrix is narrow."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_WIDE = 32
_MOST_UNROLLED = 8


def product(
    x: Float[Array, "... inputs"], weight: Float[Array, "inputs outputs"]
) -> Float[Array, "... outputs"]:
    return jnp.matmul(x, weight) if min(weight.shape) >= _WIDE else _narrow_product(x, weight)


@jax.custom_vjp
def _narrow_product(x: Array, weight: Array) -> Array:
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
    # On processors, XLA is slow when it folds a narrow transpose into a product. Barriers stop it.
    apart: Callable[[Array], Array] = jax.lax.optimization_barrier
    by_weight = apart(x.T) @ slope if inputs <= outputs else apart(apart(slope.T) @ x).T
    return by_x, by_weight


_narrow_product.defvjp(_forward, _backward)
