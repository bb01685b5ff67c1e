"""One step of an actor for any number of rows: NumPy in and out, and few shapes compiled."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import numpy as np

from backtrail.episodes import Column
from backtrail.models import Actor

Arrays = dict[str, Column]

_SIZES = (1, 16, 256, 4096)
_MAX_BATCH_BYTES = 1 << 24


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


class Forward:
    """Calls an actor on batches of a few fixed sizes, so that a new number of rows is not compiled."""

    def __init__(self, actor: Actor, recurrent: bool) -> None:
        self._source = actor, recurrent
        leaves, tree = jax.tree.flatten(eqx.nn.inference_mode(actor))
        self._weights = [jax.numpy.asarray(leaf) for leaf in leaves if eqx.is_array(leaf)]
        fixed = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        self._run = _compiled(tree, fixed, recurrent)

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's workers compile for themselves."""
        return Forward, self._source

    def __call__(
        self, inputs: Mapping[str, Column], state: Arrays, allowed: Column | None
    ) -> tuple[Arrays, Arrays]:
        rows = len(next(iter(inputs.values())))
        if rows == 1:
            outputs, state = self._run(self._weights, inputs, state, allowed)
            return _to_numpy(outputs), _to_numpy(state)
        size = _batch_size(rows, sum(values[:1].nbytes for values in inputs.values()))
        given = inputs, state, allowed
        # Dispatch is asynchronous: batches are fetched only once all of them are under way.
        pieces = [
            self._run(self._weights, *jax.tree.map(lambda v, at=start: _batch(v, at, size), given))
            for start in range(0, max(rows, 1), size)
        ]
        outputs, state = jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *pieces)
        return outputs, state


def _to_numpy(arrays: Mapping[str, Any]) -> Arrays:
    return {name: np.asarray(values) for name, values in arrays.items()}


def _batch_size(rows: int, row_bytes: int) -> int:
    """The smallest size that takes these rows in a few calls."""
    sizes = [size for size in _SIZES if size == 1 or size * row_bytes <= _MAX_BATCH_BYTES]
    return next((size for size in sizes if rows <= 4 * size), sizes[-1])


def _batch(values: Column, start: int, size: int) -> Column:
    part = values[start : start + size]
    if len(part) == size:
        return part
    return np.concatenate([part, np.zeros((size - len(part), *part.shape[1:]), part.dtype)])
