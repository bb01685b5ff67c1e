"""Tables by state, for logs in which the same few states come up again and again."""

from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column
from backtrail.episodes.hashing import mix
from backtrail.regression import AdditiveModel, Lookup, design, grow_tree

_MOST_STATES = 2000
_FEWEST_VISITS = 10
"""On average."""
_MOST_PRIOR_ROWS = 50


@dataclass(frozen=True, eq=False)
class States:
    """The distinct rows of coded features."""

    of: Column
    """The state of each observation."""
    numbers: Column
    categories: Column

    @classmethod
    def find(cls, numbers: Column, categories: Column) -> "States | None":
        """None if they are too many for a table."""
        hashes = np.zeros(len(numbers), np.uint64)
        most = min(_MOST_STATES, len(numbers) // _FEWEST_VISITS)
        for column in (*numbers.view(np.uint32).T, *categories.T):
            hashes = mix(column, hashes)
            if len(np.unique(hashes[: 5 * _MOST_STATES])) > most:
                return None
        _, first, of = np.unique(hashes, return_index=True, return_inverse=True)
        return cls(of, numbers[first], categories[first]) if 1 < len(first) <= most else None

    def __len__(self) -> int:
        return len(self.numbers)

    def sums(self, action: Column, actions: int, values: Column) -> Column:
        """Of a value for each row, by state and action."""
        cell = self.of[: len(action)] * actions + action
        return np.bincount(cell, values, len(self) * actions).reshape(len(self), actions)

    def advantages(self, action: Column, actions: int, y: Column, weight: Column) -> Column:
        """The mean of y by state and action less that by state, drawn to zero where rows are few."""
        state = self.of[: len(action)]
        total, counts = self.sums(action, actions, weight), self.sums(action, actions, weight > 0)
        sums = self.sums(action, actions, weight * y)
        means = sums / np.maximum(total, 1e-100)
        usual = sums.sum(axis=1, keepdims=True) / np.maximum(total.sum(axis=1)[:, None], 1e-100)
        cells, visited = np.count_nonzero(counts), np.count_nonzero(counts.any(axis=1))
        within = (weight > 0) @ (y - means[state, action]) ** 2 / max(counts.sum() - cells, 1)
        excess = (counts * (means - usual) ** 2).sum() - within * (cells - visited)
        between = max(excess / max(counts.sum(), 1), within / _MOST_PRIOR_ROWS)
        return np.asarray((means - usual) * counts * between / (counts * between + within + 1e-100))

    def model(self, table: Column) -> AdditiveModel:
        """A tree that gives each state its row of the table, and a new state a neighbour's."""
        codes = [np.arange(most + 1, dtype=np.float32) for most in self.categories.max(axis=0)]
        lookups = [Lookup(category, table) for category, table in enumerate(codes)]
        x = design(self.numbers, self.categories, lookups)
        nothing = AdditiveModel.constant(np.zeros(table.shape[1]), x.shape[1])
        return AdditiveModel(nothing.intercept, nothing.linear, (grow_tree(x, table),)).reading(
            lookups
        )
