"""One step of an actor in JAX, for any number of rows: NumPy in and out, and few shapes compiled."""

from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from backtrail.coding import Coding
from backtrail.episodes import Column
from backtrail.models import Actor, ActorConfig, ModelSpec, with_weights
from backtrail.policy.scorer import Arrays
from backtrail.spec import PolicyError

_SIZES = (1, 16, 256, 4096)
_MAX_BATCH_BYTES = 1 << 24


def restored_actor(
    settings: Mapping[str, Any], weights: Mapping[str, Column], coding: Coding
) -> Actor:
    config = ActorConfig.parse(settings)
    given = config.encoder.inputs
    if given != ModelSpec.of(coding, given.frames, given.previous_action, given.previous_reward):
        raise PolicyError("its networks do not fit its features and actions, so it is damaged.")
    actor: Actor = with_weights(config.build(), weights)
    return actor


def step(actor: Actor, recurrent: bool, inputs: Any, state: Any, allowed: Any) -> tuple[Any, Any]:
    """One decision per row. A recurrent actor sees each as a sequence of length one."""
    if not recurrent:
        return actor(inputs, state, allowed)
    inputs, allowed = jax.tree.map(lambda values: values[:, None], (inputs, allowed))
    outputs, state = actor(inputs, state, allowed)
    return {name: values[:, 0] for name, values in outputs.items()}, state


@lru_cache(maxsize=64)
def _compiled(tree: Any, fixed: tuple[Any, ...], recurrent: bool) -> Callable[..., Any]:
    """Weights are arguments, so that all actors of one structure share their compiled code."""

    def run(weights: list[Any], inputs: Any, state: Any, allowed: Any) -> Any:
        remaining = iter(weights)
        leaves = [next(remaining) if leaf is None else leaf for leaf in fixed]
        return step(jax.tree.unflatten(tree, leaves), recurrent, inputs, state, allowed)

    return jax.jit(run)


class Compiled:
    """Calls an actor on batches of a few fixed sizes, so that a new number of rows is not compiled."""

    def __init__(self, actor: Actor) -> None:
        self._actor, self._recurrent = eqx.nn.inference_mode(actor), actor.config.recurrent
        self._inputs = list(actor.input_specs)

    def __call__(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        first = inputs[self._inputs[0]]
        if not isinstance(first, np.ndarray):
            return step(self._actor, self._recurrent, inputs, state, allowed)
        rows = len(first)
        size = _batch_size(rows, sum(values[:1].nbytes for values in (inputs | state).values()))
        given = {name: inputs[name] for name in self._inputs}, state, allowed
        # Dispatch is asynchronous: batches are fetched only once all of them are under way.
        pieces = [
            self._run(*jax.tree.map(partial(_batch, start=start, size=size), given))
            for start in range(0, max(rows, 1), size)
        ]
        outputs, state = jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *pieces)
        return outputs, state

    @cached_property
    def _run(self) -> Callable[..., Any]:
        leaves, tree = jax.tree.flatten(self._actor)
        weights = jax.device_put([leaf for leaf in leaves if eqx.is_array(leaf)])
        fixed = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        return partial(_compiled(tree, fixed, self._recurrent), weights)


def _batch_size(rows: int, row_bytes: int) -> int:
    """The smallest size that takes these rows in a few calls."""
    sizes = [size for size in _SIZES if size == 1 or size * row_bytes <= _MAX_BATCH_BYTES]
    return next((size for size in sizes if rows <= 4 * size), sizes[-1])


def _batch(values: Column, start: int, size: int) -> Column:
    part = values[start : start + size]
    if len(part) == size:
        return part
    return np.concatenate([part, np.zeros((size - len(part), *part.shape[1:]), part.dtype)])
