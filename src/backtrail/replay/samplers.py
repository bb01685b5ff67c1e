"""Which items each update learns from. A sampler is pure functions of a state that is checkpointed.

An item is a row, or a sequence for a model with memory. Items 0 to count - 1 are valid.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field, PositiveInt

from backtrail.replay.chance import random_bits, uniform
from backtrail.spec import Frozen, OptionError

Items = Int[Array, " size"]
Weights = Float[Array, " size"]
_BRANCHES = 16


class Sampler(Frozen):
    """Subclass this for a sampler of your own. Its fields are its options."""

    capacity: PositiveInt | None = None
    """Use only this many of the newest items."""

    def init(self, slots: int, count: int) -> Any:
        """The first state. Each block of a stream starts anew.

        Args:
            slots: The most items that there can be. The state's shapes may depend on this alone.
            count: The items that there are.
        """
        return ()

    def sample(
        self, state: Any, count: Int[Array, ""], size: int, step: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[Any, Items, Weights]:
        """Before an update: the new state, the items drawn, and their weights in the loss.

        It is compiled, so any chance must come from `key`.

        Args:
            state: The sampler's state.
            count: Items below this are valid.
            size: How many to draw.
            step: The number of updates so far.
            key: This update's own JAX random key.
        """
        raise NotImplementedError

    def observe(self, state: Any, items: Items, losses: Float[Array, " size"]) -> Any:
        """After the update: the new state.

        Args:
            state: The sampler's state.
            items: Those that `sample` drew.
            losses: How wrong each of them was.
        """
        return state


def check_pure(sampler: Sampler) -> None:
    """Refuse a sampler whose own chance would be drawn once, when it is compiled, and never again."""
    if type(sampler) in SAMPLERS.values():
        return

    def traced() -> str:
        def sample(state: Any, count: Array, step: Array) -> Any:
            return sampler.sample(state, count, 64, step, jax.random.key(0))

        return jax.jit(sample).lower(state, np.int32(8192), np.int32(0)).as_text()

    state = sampler.init(8192, 8192)
    if traced() != traced():
        raise OptionError(
            f"The sampler {type(sampler).__name__} draws from np.random, random or other Python "
            "state. Its `sample` is compiled once, so every batch would be the same. Draw with "
            "jax.random from its `key`, and keep anything that changes in its `state`."
        )


class Uniform(Sampler):
    """Every item is as likely as any other, and drawn with replacement."""

    def sample(
        self, state: Any, count: Int[Array, ""], size: int, step: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[Any, Items, Weights]:
        items = random_bits(key, size) % jnp.asarray(count, jnp.uint32)
        return state, items.astype(jnp.int32), jnp.ones(size)


class Priorities(NamedTuple):
    levels: tuple[Any, ...]
    """A tree of sums, each level of shape (nodes, branches); the last holds priority ** alpha."""
    largest: Any


class Prioritised(Sampler):
    """Draws in proportion to (error + epsilon) ** alpha. Schaul et al. 2016.

    Weights are (count * probability) ** -beta over the batch's largest, and beta rises to 1.
    """

    alpha: float = Field(0.6, ge=0)
    """How much errors count. 0 draws uniformly."""
    beta: float = Field(0.4, ge=0, le=1)
    """How far the weights undo the uneven draws at first. 1 undoes them fully."""
    anneal: PositiveInt = 20_000
    """The step at which beta reaches 1."""
    epsilon: float = Field(1e-3, gt=0)

    def init(self, slots: int, count: int) -> Priorities:
        level: Any = (np.arange(slots) < count).astype(np.float32)
        levels: list[Any] = []
        while not levels or len(level) > 1:
            levels.append(np.pad(level, (0, -len(level) % _BRANCHES)).reshape(-1, _BRANCHES))
            level = levels[-1].sum(axis=1)
        return Priorities(tuple(reversed(levels)), np.float32(1))

    def sample(
        self, state: Any, count: Int[Array, ""], size: int, step: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[Any, Items, Weights]:
        # A fresh draw at each level keeps float32 exact enough for any number of items.
        draws = uniform(key, (len(state.levels), size))
        items = jnp.zeros(size, jnp.int32)
        for level, draw in zip(state.levels, draws, strict=True):
            children = jnp.asarray(level)[items]
            ends = jnp.cumsum(children, axis=1)
            passed = (ends <= draw[:, None] * ends[:, -1:]).sum(axis=1)
            last_filled = jnp.where(children > 0, jnp.arange(_BRANCHES), 0).max(axis=1)
            items = items * _BRANCHES + jnp.minimum(passed, last_filled)
        priority = jnp.asarray(state.levels[-1]).reshape(-1)[items]
        beta = self.beta + (1 - self.beta) * jnp.minimum(step / self.anneal, 1)
        return state, items, (priority / priority.min()) ** -beta

    def observe(self, state: Any, items: Items, losses: Float[Array, " size"]) -> Priorities:
        return self.assign(state, items, (jnp.abs(losses) + self.epsilon) ** self.alpha)

    def assign(self, state: Priorities, items: Items, values: Float[Array, " size"]) -> Priorities:
        """Set items' shares directly: `state.largest` for new ones, and 0 for those that have left."""
        largest, levels = jnp.maximum(state.largest, values.max()), []
        for level in reversed(state.levels):
            levels.append(jnp.asarray(level).at[items // _BRANCHES, items % _BRANCHES].set(values))
            items = items // _BRANCHES
            values = levels[-1][items].sum(axis=1)
        return Priorities(tuple(reversed(levels)), largest)


SAMPLERS: dict[str, type[Sampler]] = {
    "uniform": Uniform,
    "prioritised": Prioritised,
    "prioritized": Prioritised,
}
