"""Decision trees as plain arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.episodes import Column

_SLAB = 2**15
"""Pairs of a row and a tree that are walked together, so that they stay in cache."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Forest:
    """The sum of some trees' leaves, which is a few terms, times `loadings`.

    A row goes to `left[node]` if its entry in `column[node]` is at most `threshold[node]`, and
    else to `right[node]`. Children come after their parent, and a leaf is both of its own children.
    """

    roots: Column
    column: Column
    threshold: Column
    """float32, as the rows are."""
    left: Column
    right: Column
    value: Column
    """Shape (nodes, terms). Only the leaves' count."""
    loadings: Column
    """Shape (terms, outputs): what each term adds to each output."""

    def __post_init__(self) -> None:
        nodes = np.arange(len(self.value))
        per_node = (self.column, self.threshold, self.left, self.right)
        indices = (self.roots, self.column, self.left, self.right)
        if (
            any(array.shape != nodes.shape for array in per_node)
            or any(array.ndim != 1 or array.dtype.kind != "i" for array in indices)
            or (self.value.ndim, self.loadings.ndim) != (2, 2)
            or self.value.shape[1] != len(self.loadings)
        ):
            raise ValueError("the arrays of a forest do not fit together")
        is_split = (self.left > nodes) & (self.right > nodes)
        reached = np.concatenate([self.roots, self.left[is_split], self.right[is_split]])
        is_leaf = (self.left == nodes) & (self.right == nodes)
        if not (is_split | is_leaf).all() or not np.array_equal(np.sort(reached), nodes):
            raise ValueError("the nodes of a forest do not form trees")

    @cached_property
    def is_leaf(self) -> Column:
        return np.asarray(self.left == np.arange(len(self.left)))

    @cached_property
    def depth(self) -> int:
        """The most splits between a root and a leaf."""
        depth, nodes = 0, self.roots
        while len(splits := nodes[~self.is_leaf[nodes]]):
            depth, nodes = depth + 1, np.concatenate([self.left[splits], self.right[splits]])
        return depth

    @cached_property
    def _children(self) -> Column:
        return np.stack([self.left, self.right], axis=1).ravel().astype(np.intp)

    def first(self, trees: int) -> "Forest":
        """Its first trees alone, if their nodes come before the others'."""
        end = self.roots[trees] if trees < len(self.roots) else None
        per_node = ("column", "threshold", "left", "right", "value")
        kept = {name: getattr(self, name)[:end] for name in per_node}
        return replace(self, roots=self.roots[:trees], **kept)

    def leaves(self, x: Column) -> Column:
        """The leaf that each row reaches in each tree: shape (rows, trees)."""
        row_starts = np.arange(len(x))[:, None] * x.shape[1]
        entries = x.ravel()
        nodes = np.tile(self.roots.astype(np.intp), (len(x), 1))
        for _ in range(self.depth):
            above = entries.take(row_starts + self.column.take(nodes)) > self.threshold.take(nodes)
            nodes = self._children.take(2 * nodes + above)
        return nodes

    def __call__(self, x: Column) -> Column:
        """Shape (rows, outputs), from float32 rows."""
        terms = np.empty((len(x), len(self.loadings)))
        step = max(_SLAB // max(len(self.roots), 1), 1)
        for start in range(0, len(x), step):
            slab = slice(start, start + step)
            terms[slab] = self.value.take(self.leaves(x[slab]), axis=0).sum(axis=1)
        return np.asarray(terms @ self.loadings)


def round_down(thresholds: Column) -> Column:
    """As float32, in such a way that float32 rows go the way that they did."""
    rounded = thresholds.astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)


def grow_tree(x: Column, y: Column, **settings: Any) -> Forest:
    """One regression tree for all columns of y. `settings` are scikit-learn's."""
    from sklearn.tree import DecisionTreeRegressor

    tree = DecisionTreeRegressor(random_state=0, **settings).fit(x, y).tree_
    is_leaf, own = tree.children_left < 0, np.arange(tree.node_count)
    return Forest(
        roots=np.zeros(1, np.int32),
        column=np.where(is_leaf, 0, tree.feature).astype(np.int32),
        threshold=round_down(tree.threshold),
        left=np.where(is_leaf, own, tree.children_left).astype(np.int32),
        right=np.where(is_leaf, own, tree.children_right).astype(np.int32),
        value=tree.value[:, :, 0].copy(),
        loadings=np.eye(y.shape[1]),
    )
