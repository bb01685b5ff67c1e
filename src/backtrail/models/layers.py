"""Building blocks in JAX. They take any leading axes, and draw first weights in NumPy, which
spares a compilation for each shape."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from backtrail.models.configs import Layers
from backtrail.models.products import product

Generator = np.random.Generator
LAYER_NORM_EPSILON = 1e-5
_ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh, "silu": jax.nn.silu, "elu": jax.nn.elu}
_LARGEST_ONE_HOT = 64


def weight(values: np.ndarray) -> Array:
    return values.astype(np.float32)  # type: ignore[return-value]


def uniform_weight(shape: tuple[int, ...], fan_in: int, rng: Generator) -> Array:
    return weight(rng.uniform(-1, 1, shape) / np.sqrt(max(fan_in, 1)))


class Fixed(eqx.Module):
    """Wraps weights that training must leave alone, such as a pretrained network's."""

    held: object
    """The weights: any tree of arrays."""

    @property
    def value(self) -> object:
        """The weights for use in a model, with no gradient passing to them."""
        arrays, rest = eqx.partition(self.held, eqx.is_array)
        return eqx.combine(jax.lax.stop_gradient(arrays), rest)


class Linear(eqx.Module):
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, rng: Generator) -> None:
        self.weight = uniform_weight((inputs, outputs), inputs, rng)
        self.bias = uniform_weight((outputs,), inputs, rng)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return product(x, self.weight) + self.bias


class LayerNorm(eqx.Module):
    weight: Float[Array, " width"]
    bias: Float[Array, " width"]

    def __init__(self, width: int) -> None:
        self.weight, self.bias = weight(np.ones(width)), weight(np.zeros(width))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        centred = x - x.mean(-1, keepdims=True)
        variance = (centred * centred).mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + LAYER_NORM_EPSILON) * self.weight + self.bias


class MLP(eqx.Module):
    """Hidden layers only. Dropout applies when a key is given."""

    linears: tuple[Linear, ...]
    norms: tuple[LayerNorm, ...]
    layers: Layers = eqx.field(static=True)

    def __init__(self, inputs: int, layers: Layers, rng: Generator) -> None:
        widths = zip((inputs, *layers.hidden), layers.hidden, strict=False)
        self.linears = tuple(Linear(before, after, rng) for before, after in widths)
        self.norms = tuple(map(LayerNorm, layers.hidden)) if layers.layer_norm else ()
        self.layers = layers

    def __call__(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        for place, linear in enumerate(self.linears):
            x = self.norms[place](linear(x)) if self.norms else linear(x)
            x = _ACTIVATIONS[self.layers.activation](x)
            if self.layers.dropout and key is not None:
                keep = 1 - self.layers.dropout
                x = x * jax.random.bernoulli(jax.random.fold_in(key, place), keep, x.shape) / keep
        return x


class Embedding(eqx.Module):
    table: Float[Array, "codes size"]

    def __init__(self, codes: int, size: int, rng: Generator) -> None:
        table = rng.normal(0, 0.5, (codes, size))
        table[0] = 0
        self.table = weight(table)

    def __call__(self, codes: Int[Array, "..."]) -> Float[Array, "... size"]:
        # A lookup's gradient is a scatter, which is slower than a small product.
        if len(self.table) <= _LARGEST_ONE_HOT:
            return jnp.matmul(jax.nn.one_hot(codes, len(self.table), dtype=np.float32), self.table)
        return jnp.take(self.table, codes, axis=0, mode="clip")


class Convolution(eqx.Module):
    weight: Float[Array, "height width inputs outputs"]
    bias: Float[Array, " outputs"]
    stride: int = eqx.field(static=True)

    def __init__(self, shape: tuple[int, int, int, int], stride: int, rng: Generator) -> None:
        fan_in = shape[0] * shape[1] * shape[2]
        # Wider than a linear layer's start, or the signal fades over several ReLU layers.
        self.weight = uniform_weight(shape, max(fan_in // 6, 1), rng)
        self.bias = uniform_weight(shape[3:], fan_in, rng)
        self.stride = stride

    def __call__(
        self, x: Float[Array, "batch h w inputs"], padding: tuple[int, ...] = (0, 0)
    ) -> Float[Array, "batch h2 w2 outputs"]:
        """`padding` is the rows of zeros to add below, and the columns to the right."""
        strides, edges = (self.stride, self.stride), [(0, after) for after in padding]
        convolved = jax.lax.conv_general_dilated(
            x, self.weight, strides, edges, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return convolved + self.bias
