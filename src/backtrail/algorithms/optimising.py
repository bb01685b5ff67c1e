"""Gradient steps and moving averages."""

from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from pydantic import Field, NonNegativeInt

from backtrail.models import Fixed
from backtrail.replay.devices import across_devices
from backtrail.spec import Frozen

Network = TypeVar("Network")
Extra = TypeVar("Extra")

# The state of each starts from zeros.
_DIRECTIONS = {
    "adam": optax.scale_by_adam(),
    "adamw": optax.scale_by_adam(),
    "lion": optax.scale_by_lion(),
    "rmsprop": optax.scale_by_rms(),
    "sgd": optax.trace(0.9),
}


class Optimiser(Frozen):
    """The keys of `--set` that say how gradients become steps, for any algorithm."""

    optimiser: Literal["adam", "adamw", "lion", "rmsprop", "sgd"] = "adam"
    """The rule that turns gradients into steps. `sgd` has a momentum of 0.9."""
    weight_decay: float | None = Field(None, ge=0)
    """Decoupled from the gradient. By default 0.01 for `adamw`, and otherwise none."""
    clip_norm: float | None = Field(None, gt=0)
    """The greatest length of one network's gradient."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """How the learning rate falls to 0 over the run, if it does."""
    warm_up: NonNegativeInt = 0
    """Updates over which the learning rate first rises from 0."""

    def directions(self, gradients: Any, moments: Any, network: Any) -> tuple[Any, Any]:
        """What each weight falls by, per unit of the learning rate, and the new moments."""
        if self.clip_norm:
            gradients, _ = optax.clip_by_global_norm(self.clip_norm).update(gradients, ())
        directions, moments = _DIRECTIONS[self.optimiser].update(gradients, moments)
        usual_decay = 0.01 if self.optimiser == "adamw" else 0
        decay = usual_decay if self.weight_decay is None else self.weight_decay

        def decayed(direction: Any, weight: Any) -> Any:
            return direction if isinstance(direction, Fixed) else direction + decay * weight

        if decay:
            weights = eqx.filter(network, eqx.is_inexact_array)
            directions = jax.tree.map(
                decayed, directions, weights, is_leaf=lambda part: isinstance(part, Fixed)
            )
        return directions, moments

    def scheduled(self, learning_rate: Any, done: Array, total: Array) -> Any:
        """The learning rate after `done` of a run's `total` updates."""
        if self.warm_up:
            learning_rate *= jnp.minimum((done + 1) / self.warm_up, 1)
        if self.schedule == "constant":
            return learning_rate
        share = jnp.minimum(done / jnp.maximum(total, 1), 1)
        left = 1 - share if self.schedule == "linear" else (1 + jnp.cos(jnp.pi * share)) / 2
        return learning_rate * left


_ADAM = Optimiser.model_construct()


class Trained(eqx.Module, Generic[Network]):
    """A network with the state of its optimiser. Training swaps in the one that the user set."""

    network: Network
    """The weights as they are now."""
    moments: Any
    """The optimiser's state."""
    optimiser: Optimiser = eqx.field(static=True, default=_ADAM)

    @classmethod
    def of(cls, network: Network, optimiser: Optimiser = _ADAM) -> "Trained[Network]":
        """A network that has not been trained yet.

        Args:
            network: Any tree of arrays, such as a built model.
            optimiser: Leave it out: training puts in the user's.
        """
        # Making the zeros in NumPy compiles nothing.
        weights = eqx.filter(network, eqx.is_inexact_array)
        shapes = jax.eval_shape(_DIRECTIONS[optimiser.optimiser].init, weights)
        moments = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return cls(network, moments, optimiser)

    def descend(
        self, loss: Callable[[Network], tuple[Array, Extra]], learning_rate: Any
    ) -> tuple["Trained[Network]", Extra]:
        """Take one gradient step. Gives the new `Trained`, and the loss's second result.

        Args:
            loss: A function from the network to a pair: the loss, and anything worth keeping.
            learning_rate: The size of the step.
        """
        gradients, extra = eqx.filter_grad(loss, has_aux=True)(self.network)
        directions, moments = self.optimiser.directions(
            across_devices(gradients), self.moments, self.network
        )
        steps = jax.tree.map(lambda direction: -learning_rate * direction, directions)
        return Trained(eqx.apply_updates(self.network, steps), moments, self.optimiser), extra


def with_optimiser(state: Any, optimiser: Optimiser) -> Any:
    """A fresh state in which every trained network has this optimiser."""

    def is_trained(part: Any) -> bool:
        return isinstance(part, Trained)

    return jax.tree.map(
        lambda part: Trained.of(part.network, optimiser) if is_trained(part) else part,
        state,
        is_leaf=is_trained,
    )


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
