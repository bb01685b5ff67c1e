"""A regression turned into look-up tables, which score rows many times faster than walking its trees.

Each leaf of a tree is one bit, from left to right. A split that sends a row right rules out the leaves
on its left, and the row ends in the first leaf that no split rules out (QuickScorer; Lucchese et al.
2015). What a feature rules out depends only on its bin, so that is one table row for all trees.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.regression import AdditiveModel, Forest, design

_MOST_LEAVES, _MOST_TERMS = 64, 8
_MOST_ENTRIES = 1 << 24
"""Of a table. Past this, the model is used as it is."""
_SLAB = 1 << 16
"""Pairs of a row and a tree that are scored together, so that they stay in cache."""


class Tabulated:
    """Gives what `model(numbers, categories)` gives, summed in the precision of `dtype`."""

    def __init__(self, model: AdditiveModel, dtype: Any = float) -> None:
        self._model, self._intercept = model, model.intercept.astype(dtype)
        self._linear = model.linear[: model.numbers].astype(dtype)
        self._has_linear = bool(self._linear.any())
        # Every code past the longest look-up is alike, so one stands for them all.
        sizes: dict[int, int] = defaultdict(int)
        for lookup in model.lookups:
            sizes[lookup.category] = max(sizes[lookup.category], len(lookup.table) + 1)
        trees = sum(len(forest.roots) * len(forest.loadings) for forest in model.forests)
        self._fits = sum(sizes.values()) * (model.outputs + trees) <= _MOST_ENTRIES
        if not self._fits:
            return
        self._by_code = {
            column: np.pad(
                own.table, (0, sizes[own.category] - len(own.table)), constant_values=own.table[0]
            )
            for column, own in enumerate(model.lookups, model.numbers)
        }
        self._effects: dict[int, Column] = {}
        for column, lookup in enumerate(model.lookups, model.numbers):
            if model.linear[column].any():
                effect = np.outer(self._by_code[column], model.linear[column]).astype(dtype)
                self._effects[lookup.category] = self._effects.get(lookup.category, 0) + effect
        self._walked = [forest for forest in model.forests if not _is_small(forest)]
        small = [forest for forest in model.forests if forest not in self._walked]
        self._trees = _Trees(small, model, self._by_code, dtype) if small else None

    def __call__(self, numbers: Column, categories: Column | None) -> Column:
        if not self._fits:
            return self._model(numbers, categories)
        if self._has_linear:
            scores = numbers.astype(self._linear.dtype, copy=False) @ self._linear
            scores += self._intercept
        else:
            scores = np.repeat(self._intercept[None], len(numbers), axis=0)
        for category, effects in self._effects.items():
            assert categories is not None
            scores += effects.take(categories[:, category], axis=0, mode="clip")
        if self._trees is not None:
            scores += self._trees(numbers, categories)
        if self._walked:
            x = design(numbers, categories, self._model.lookups)
            scores += sum(forest(x) for forest in self._walked)
        return np.asarray(scores)


def _is_small(forest: Forest) -> bool:
    if not (len(forest.roots) and 0 < len(forest.loadings) <= _MOST_TERMS):
        return False
    return all(len(_leaves(forest, root)) <= _MOST_LEAVES for root in forest.roots)


def _leaves(forest: Forest, node: int) -> list[int]:
    """Those below a node, from left to right."""
    leaves, waiting = [], [node]
    while waiting:
        if forest.is_leaf[node := waiting.pop()]:
            leaves.append(node)
        else:
            waiting += [forest.right[node], forest.left[node]]
    return leaves


def _splits(forest: Forest, node: int, first: int = 0) -> Iterator[tuple[int, float, int]]:
    """Each split's column and threshold, and the bits of the leaves on its left."""
    if not forest.is_leaf[node]:
        count = len(_leaves(forest, forest.left[node]))
        yield int(forest.column[node]), float(forest.threshold[node]), ((1 << count) - 1) << first
        yield from _splits(forest, forest.left[node], first)
        yield from _splits(forest, forest.right[node], first + count)


class _Trees:
    """A tree of several terms counts as one tree for each."""

    def __init__(
        self,
        forests: list[Forest],
        model: AdditiveModel,
        by_code: dict[int, Column],
        precision: Any,
    ) -> None:
        trees = [(f, root, t) for f in forests for root in f.roots for t in range(len(f.loadings))]
        values = [forest.value[_leaves(forest, root), term] for forest, root, term in trees]
        self._values = np.concatenate(values, dtype=precision)
        self._firsts = np.cumsum([0, *map(len, values[:-1])])
        self._loadings = np.array([forest.loadings[term] for forest, _, term in trees], precision)
        dtype = np.min_scalar_type((1 << max(map(len, values))) - 1)
        self._all = np.full(len(trees), np.iinfo(dtype).max, dtype)
        splits = [(at, *own) for at, (f, root, _) in enumerate(trees) for own in _splits(f, root)]
        edges = defaultdict(set)
        for _, column, threshold, _ in splits:
            if column < model.numbers:
                edges[column].add(threshold)
        self._edges = {column: sorted(own) for column, own in edges.items()}
        by_bin = {c: np.tile(self._all, (len(own) + 1, 1)) for c, own in self._edges.items()}
        by_category: dict[int, Column] = {}
        for tree, column, threshold, bits in splits:
            if column < model.numbers:
                first_right = bisect_left(self._edges[column], threshold) + 1
                by_bin[column][first_right:, tree] &= ~dtype.type(bits)
                continue
            if (category := model.lookups[column - model.numbers].category) not in by_category:
                by_category[category] = np.tile(self._all, (len(by_code[column]), 1))
            by_category[category][by_code[column] > threshold, tree] &= ~dtype.type(bits)
        self._last_codes = {category: len(table) - 1 for category, table in by_category.items()}
        self._tables = [*by_bin.values(), *by_category.values()]

    def __call__(self, numbers: Column, categories: Any) -> Column:
        if len(numbers) == 1:
            row, codes = numbers[0].tolist(), categories[0].tolist() if self._last_codes else ()
            own = [bisect_left(edges, row[column]) for column, edges in self._edges.items()]
            own += [min(codes[category], last) for category, last in self._last_codes.items()]
            left = self._all
            for table, at in zip(self._tables, own, strict=True):
                left = left & table[at]
            return self._scores(left)
        bins = [_bins(numbers[:, column], edges) for column, edges in self._edges.items()]
        bins += [np.minimum(categories[:, own], last) for own, last in self._last_codes.items()]
        distinct, cell = _distinct(bins, list(map(len, self._tables)), len(numbers))
        scores = np.empty((len(distinct), self._loadings.shape[1]), self._values.dtype)
        step = max(_SLAB // len(self._all), 1)
        for start in range(0, len(distinct), step):
            rows = distinct[start : start + step]
            left = np.tile(self._all, (len(rows), 1))
            for table, own_bins in zip(self._tables, bins, strict=True):
                left &= table.take(own_bins.take(rows), axis=0)
            scores[start : start + step] = self._scores(left)
        return scores.take(cell, axis=0)

    def _scores(self, left: Column) -> Column:
        """From the bits of the leaves that are left."""
        first = np.bitwise_count(~left & (left - 1))
        return np.asarray(self._values.take(self._firsts + first) @ self._loadings)


def _bins(values: Column, edges: list[float]) -> Column:
    """How many edges lie below each value. Counting beats a search until edges are many."""
    if len(edges) > 128 or len(values) < 1024:
        return np.array(edges, np.float32).searchsorted(values)
    values, bins = np.ascontiguousarray(values), np.zeros(len(values), np.uint8)
    for edge in edges:
        bins += (values > edge).view(np.uint8)
    return bins


def _distinct(bins: list[Column], sizes: list[int], rows: int) -> tuple[Column, Column]:
    """A row for each combination of bins, and each row's place among those, where that is quick."""
    if math.prod(sizes) > 64 * rows:
        return np.arange(rows), np.arange(rows)
    cell = np.zeros(rows, np.intp)
    for own, size in zip(bins, sizes, strict=True):
        cell *= size
        cell += own
    holder = np.empty(math.prod(sizes), np.int32)
    holder[cell] = np.arange(rows)
    holders = holder.take(cell)
    distinct = np.flatnonzero(holders == np.arange(rows))
    holder[cell[distinct]] = np.arange(len(distinct))
    return distinct, holder.take(cell)
