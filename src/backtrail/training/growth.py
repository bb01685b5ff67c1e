"""Carrying earlier weights into a model that may have more categories or actions."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from backtrail.episodes import Column
from backtrail.models import Actor, weights_of, with_weights
from backtrail.spec import PolicyError


def carry_over(fresh: Any, earlier: Mapping[str, Column], relu: bool = True) -> Any:
    """`fresh` with the earlier weights, optimiser state included, grown to its shapes."""
    wanted = weights_of(fresh)
    if _moments(wanted) != _moments(earlier):  # Another optimiser starts afresh.
        earlier = {name: earlier[name] for name in earlier.keys() - _moments(earlier)}
        earlier |= {name: wanted[name] for name in _moments(wanted)}
    if missing := sorted(wanted.keys() ^ earlier.keys()):
        raise PolicyError(
            f"The earlier policy's model is built differently (see {missing[0]!r}). Continue "
            "with the settings that it was trained with, or train afresh."
        )
    return with_weights(
        fresh, {name: _grown(name, earlier, wanted[name].shape, relu) for name in wanted}
    )


def _moments(arrays: Mapping[str, Column]) -> set[str]:
    return {name for name in arrays if "moments" in name.split(".")}


def _grown(name: str, earlier: Mapping[str, Column], shape: tuple[int, ...], relu: bool) -> Column:
    old = earlier[name]
    if old.shape == shape:
        return old
    axis = 0 if name.endswith(".table") else -1
    added = shape[axis] - old.shape[axis]
    if ".mu." in name or ".trace." in name:
        new = np.zeros_like(old.take([0], axis))
    elif ".nu." in name:
        new = old.mean(axis, keepdims=True)
    elif axis == 0:
        new = old[:1]  # A new category starts as a copy of "unknown".
    elif name.endswith(".weight"):
        # ReLU features are never negative, so the least weights score below every known action.
        new = old.min(-1, keepdims=True) if relu else old.mean(-1, keepdims=True)
    else:
        weight = earlier[name.removesuffix("bias") + "weight"]
        reach = 0 if relu else np.abs(weight - weight.mean(-1, keepdims=True)).sum(0).max()
        new = old.min(keepdims=True) - 1 - reach
    return np.concatenate([old, np.repeat(new, max(added, 0), axis)], axis)


def with_actor(state: Any, actor: Actor, trained: Actor) -> Any:
    """A fresh state in which `actor`, and any target that starts as a copy of it, has other weights."""
    leaves = zip(jax.tree.leaves(actor), jax.tree.leaves(trained), strict=True)
    replacements = {id(old): new for old, new in leaves}
    return jax.tree.map(lambda leaf: replacements.get(id(leaf), leaf), state)
