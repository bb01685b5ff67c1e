"""A model's weights as named NumPy arrays. Names are the same in every framework."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np

from backtrail.episodes import Column
from backtrail.spec import PolicyError

DUMMY_VALUES = (0.05, -0.03, 0.02, 0.04, -0.01)
Tree = TypeVar("Tree")


class ParameterCounts(NamedTuple):
    trainable: int
    fixed: int


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def weights_of(tree: Any) -> dict[str, Column]:
    """Every array in the tree by its path, such as `head.mlp.linears.0.weight`.

    Args:
        tree: A JAX model, or any tree of arrays.
    """
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): np.asarray(leaf) for path, leaf in leaves if eqx.is_array(leaf)}


def with_weights(tree: Tree, weights: Mapping[str, Column]) -> Tree:
    """The tree with each array replaced by the one of its name, which must have its shape.

    Args:
        tree: A JAX model, or any tree of arrays. It is not changed.
        weights: Arrays by name, as `weights_of` gives them.
    """

    def pick(path: Any, leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        name = _name(path)
        if name not in weights or weights[name].shape != leaf.shape:
            found = f"has shape {weights[name].shape}" if name in weights else "is missing"
            raise PolicyError(f"The weight {name!r} {found}; the model needs {leaf.shape}.")
        return np.asarray(weights[name], leaf.dtype)

    replaced: Tree = jax.tree.map_with_path(pick, tree)
    return replaced


def dummy_weights(
    weights: Mapping[str, Column], values: Sequence[float] = DUMMY_VALUES
) -> dict[str, Column]:
    """Each tensor, in order of name, filled with the next of the repeating values."""
    return {
        name: np.full_like(weights[name], values[place % len(values)])
        for place, name in enumerate(sorted(weights))
    }
