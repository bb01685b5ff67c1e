"""From a score for each row and action to one tree, as a model that any policy can hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import CodedRows
from backtrail.learners.rules.columns import Binned, binned_categories, binned_numbers
from backtrail.learners.rules.search import Search, Split
from backtrail.regression import AdditiveModel, Forest, Lookup, design

DEEPEST = 6
_WORK = 1e8
"""Additions that one search may take. Beyond it, the least promising columns are left out."""
_FEWEST_COLUMNS, _MOST_COLUMNS, MOST_ACTIONS = 10, 60, 16


@dataclass(frozen=True, eq=False)
class Grower:
    rows: CodedRows
    depth: int

    @cached_property
    def fewest(self) -> int:
        """Rows in a leaf: 1% of them, but from 5 to 500."""
        return int(np.clip(len(self.rows) // 100, 5, 500))

    @cached_property
    def numbers(self) -> list[Binned]:
        return binned_numbers(self.rows)

    def grow(self, scores: Column, penalty: float = 0.0) -> AdditiveModel:
        """`scores` is (rows, actions). A split must add `penalty` to their mean.

        Each leaf holds the mean score of every action among its rows.
        """
        weight = self.rows.weight / self.rows.weight.mean()
        weighted = _contenders(self._as_allowed(scores)) * weight[:, None]
        columns = [
            *self.numbers,
            *binned_categories(self.rows, weighted, max(self.fewest // 5, 5)),
        ]
        columns = _promising(columns, weighted)
        bins = np.array([column.bins for column in columns], np.intp).reshape(-1, len(scores))
        search = Search(bins, np.ascontiguousarray(weighted.T), self.fewest, penalty * len(scores))
        shape = shaped(search.best(self.depth), columns, self.rows.numbers.shape[1])
        return self.filled(shape, self._as_allowed(scores))

    def _as_allowed(self, scores: Column) -> Column:
        """Where a rule's action is forbidden, the row gets another: about the best that is left."""
        if self.rows.allowed is None or self.rows.has_many_options:
            return scores
        allowed = self.rows.allowed[: len(scores)]
        instead = np.where(allowed, scores.mean(axis=0), -np.inf).argmax(axis=1)
        return np.where(allowed, scores, scores[np.arange(len(scores)), instead][:, None])

    def filled(self, tree: AdditiveModel, scores: Column) -> AdditiveModel:
        """The same splits, with the means of other scores in the leaves."""
        [forest], leaf, weight = tree.forests, leaves_of(tree, self.rows), self.rows.weight
        nodes, actions = len(forest.value), scores.shape[1]
        sums = np.stack([np.bincount(leaf, weight * each, nodes) for each in scores.T], axis=1)
        means = sums / np.maximum(np.bincount(leaf, weight, nodes), 1e-100)[:, None]
        forest = replace(forest, value=means, loadings=np.eye(actions))
        return AdditiveModel(
            np.zeros(actions), np.zeros((tree.columns, actions)), (forest,), tree.lookups
        )


def leaves_of(tree: AdditiveModel, rows: CodedRows) -> Column:
    x = design(rows.numbers[: len(rows)], rows.categories[: len(rows)], tree.lookups)
    return tree.forests[0].leaves(x)[:, 0]


def _contenders(scores: Column) -> Column:
    """Of many actions, those that are best on average, or on the most rows."""
    if scores.shape[1] <= MOST_ACTIONS:
        return scores
    wins = np.bincount(scores.argmax(axis=1), minlength=scores.shape[1])
    ranks = [np.argsort(np.argsort(-merit, kind="stable")) for merit in (scores.mean(axis=0), wins)]
    return np.asarray(scores[:, np.argsort(np.minimum(*ranks), kind="stable")[:MOST_ACTIONS]])


def _promising(columns: list[Binned], scores: Column) -> list[Binned]:
    """As many as there is time for, by how far the actions' differences vary from bin to bin."""
    most = int(np.clip(np.sqrt(2 * _WORK / scores.size), _FEWEST_COLUMNS, _MOST_COLUMNS))
    if len(columns) <= most:
        return columns
    contrasts = scores - scores.mean(axis=1, keepdims=True)
    contrasts = np.ascontiguousarray((contrasts - contrasts.mean(axis=0)).T)

    def promise(column: Binned) -> float:
        below = np.cumsum(np.bincount(column.bins))
        sums = np.cumsum([np.bincount(column.bins, each) for each in contrasts], axis=1)
        return float(((sums**2).sum(axis=0) / (below * (len(scores) - below) + 1)).max())

    return sorted(columns, key=promise, reverse=True)[:most]


def shaped(root: Split | None, columns: Sequence[Binned], numbers: int) -> AdditiveModel:
    """A tree of this shape, whose leaves hold nothing yet."""
    lookups: list[Lookup] = []
    nodes: list[tuple[int, float, int, int]] = []
    waiting = [root]
    for place, split in enumerate(waiting):
        if split is None:
            nodes.append((0, 0.0, place, place))
            continue
        binned = columns[split.column]
        if isinstance(column := binned.source, Lookup):
            lookups += [] if column in lookups else [column]
            column = numbers + lookups.index(column)
        nodes.append((column, binned.thresholds[split.bin], len(waiting), len(waiting) + 1))
        waiting += [split.left, split.right]
    asked, thresholds, left, right = zip(*nodes, strict=True)
    forest = Forest(
        roots=np.zeros(1, np.int32),
        column=np.array(asked, np.int32),
        threshold=np.array(thresholds, np.float32),
        left=np.array(left, np.int32),
        right=np.array(right, np.int32),
        value=np.zeros((len(nodes), 1)),
        loadings=np.eye(1),
    )
    return AdditiveModel(
        np.zeros(1), np.zeros((numbers + len(lookups), 1)), (forest,), tuple(lookups)
    )
