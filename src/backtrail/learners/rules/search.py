"""The policy tree with the highest sum of scores (Athey and Wager 2021), over binned columns.

For each pair of columns, the scores are summed by pair of bins. After cumulative sums, what any tree
of depth 2 on that pair earns is a look-up, so the search is exact. Deeper trees keep the best root of
depth 2, and search again on each side.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from backtrail.episodes import Column


@dataclass(frozen=True)
class Split:
    """Rows whose bin in `column` is at most `bin` go left. None is a leaf."""

    column: int
    bin: int
    left: "Split | None" = None
    right: "Split | None" = None


@dataclass(frozen=True, eq=False)
class Search:
    bins: Column
    """Shape (columns, rows)."""
    scores: Column
    """Shape (actions, rows)."""
    fewest: int = 1
    """Rows in a leaf."""
    penalty: float = 0.0
    """What a split must add to the sum of scores."""

    def best(self, depth: int) -> Split | None:
        if not depth or not self.bins.size or self.bins.shape[1] < 2 * self.fewest:
            return None
        root = self._best_root(looking_ahead=depth > 1)
        if root is None or depth == 1:
            return root
        is_left = self.bins[root.column] <= root.bin
        left, right = (self._among(rows).best(depth - 1) for rows in (is_left, ~is_left))
        return Split(root.column, root.bin, left, right)

    def _among(self, rows: Column) -> "Search":
        return Search(self.bins[:, rows], self.scores[:, rows], self.fewest, self.penalty)

    def _best_root(self, looking_ahead: bool) -> Split | None:
        # Only differences between actions matter, so the first one's place can hold the count.
        terms = self.scores - self.scores[0]
        terms[0] = 1
        width, total = int(self.bins.max()) + 1, terms.sum(axis=1)
        # The sums left of each split, of shape (actions, columns, bins).
        left = np.stack([cumulative(own, terms, (width,)) for own in self.bins], axis=1)
        right = total[:, None, None] - left
        best_left, best_right = self._leaf(left), self._leaf(right)
        columns = range(len(self.bins)) if looking_ahead else ()
        for i, j in combinations_with_replacement(columns, 2):
            both = cumulative(self.bins[i] * width + self.bins[j], terms, (width, width))
            only_i, only_j = left[:, i, :, None] - both, left[:, j, None, :] - both
            neither = right[:, i, :, None] - only_j
            a, b, c, d = map(self._leaf, (both, only_i, only_j, neither))
            for best, column, sums in (
                (best_left, i, a + b),
                (best_right, i, c + d),
                (best_left, j, (a + c).T),
                (best_right, j, (b + d).T),
            ):
                np.maximum(best[column], sums.max(axis=1) - self._cost, out=best[column])
        sums = best_left + best_right - self._cost
        column, place = np.unravel_index(sums.argmax(), sums.shape)
        return Split(int(column), int(place)) if sums.max() > self._leaf(total) else None

    @property
    def _cost(self) -> float:
        """Rounding must not pay for a split that changes no action."""
        return self.penalty + 1e-9 * self._size

    @cached_property
    def _size(self) -> float:
        return float(np.abs(self.scores - self.scores[0]).sum())

    def _leaf(self, sums: Column) -> Column:
        """What the best action earns over the first, or -inf with too few rows."""
        return np.where(sums[0] >= self.fewest, sums[1:].max(axis=0, initial=0), -np.inf)


def cumulative(cells: Column, terms: Column, shape: tuple[int, ...]) -> Column:
    """Each term's sum over the rows at or below each cell: shape (terms, *shape)."""
    size = int(np.prod(shape))
    sums = np.stack([np.bincount(cells, each, size) for each in terms]).reshape(-1, *shape)
    for axis in range(1, sums.ndim):
        sums = sums.cumsum(axis=axis)
    return sums
