"""Gradient steps and moving averages."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from backtrail.replay.devices import across_devices

Network = TypeVar("Network")
Extra = TypeVar("Extra")

_ADAM = optax.scale_by_adam()


class Trained(eqx.Module, Generic[Network]):
    """A network with the state of its Adam optimiser."""

    network: Network
    moments: Any

    @classmethod
    def of(cls, network: Network) -> "Trained[Network]":
        # Adam starts from zeros, and making them in NumPy compiles nothing.
        shapes = jax.eval_shape(_ADAM.init, eqx.filter(network, eqx.is_inexact_array))
        return cls(network, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes))

    def descend(
        self, loss: Callable[[Network], tuple[Array, Extra]], learning_rate: Any
    ) -> tuple["Trained[Network]", Extra]:
        """One step down a loss, which returns its value and anything else worth keeping."""
        gradients, extra = eqx.filter_grad(loss, has_aux=True)(self.network)
        directions, moments = _ADAM.update(across_devices(gradients), self.moments)
        steps = jax.tree.map(lambda direction: -learning_rate * direction, directions)
        return Trained(eqx.apply_updates(self.network, steps), moments), extra


def move_towards(slow: Network, fast: Network, rate: Any) -> Network:
    """Polyak averaging. A rate of 1 copies."""

    def move(old: Any, new: Any) -> Any:
        if not eqx.is_inexact_array(old):
            return new
        return jnp.where(rate == 1, new, old + rate * (new - old))

    moved: Network = jax.tree.map(move, slow, fast)
    return moved


def warmed_rate(rate: Any, step: Any) -> Array:
    """A rate of averaging that is higher at first, so that the random first weights are soon forgotten."""
    return jnp.maximum(rate, 10 / (step + 10))


def when(condition: Array, change: Callable[[Network], Network], state: Network) -> Network:
    """`change(state)` if the condition holds; otherwise the work is not done at all."""
    arrays, rest = eqx.partition(state, eqx.is_array)

    def changed(arrays: Any) -> Any:
        return eqx.filter(change(eqx.combine(arrays, rest)), eqx.is_array)

    result: Network = eqx.combine(jax.lax.cond(condition, changed, lambda same: same, arrays), rest)
    return result
