"""What an update needs when its batch is split over devices. On one device these change nothing."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

AXIS = "batch"
Tree = TypeVar("Tree")


def _is_split() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes


def across_devices(tree: Tree) -> Tree:
    """The mean over devices. It travels as one vector, since each array would be its own exchange."""
    if not _is_split():
        return tree
    flat, restore = ravel_pytree(tree)
    averaged: Tree = restore(jax.lax.pmean(flat, AXIS))
    return averaged


def own_rows(draw: Callable[[int], Array], rows: int) -> Array:
    """This device's part of `draw(rows of the whole batch)`, so that splitting changes no noise."""
    if not _is_split():
        return draw(rows)
    whole = draw(rows * jax.lax.axis_size(AXIS))
    return jax.lax.dynamic_slice_in_dim(whole, rows * jax.lax.axis_index(AXIS), rows)
