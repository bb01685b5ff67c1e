"""The matrix of doubly robust scores: what each action would have brought on each row.

    score[i, k] = q(x_i, k) + 1{a_i = k} * (r_i - q(x_i, k)) / b(k | x_i)

Its mean over rows, under a policy's chances, is that policy's value. Athey and Wager 2021.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.picks import blocks_of_rows


def doubly_robust_scores(
    predicted: Column, action: Column, target: Column, importance: Column
) -> Column:
    """(rows, labels). `importance` is the inverse propensity, or whatever stands in for it."""
    scores, taken = predicted.astype(float), (np.arange(len(action)), action)
    scores[taken] += importance * (target - scores[taken])
    return scores


@dataclass(frozen=True, eq=False)
class ScoreMatrix:
    """Computed a block of rows at a time, so that it need never be held whole."""

    predict: Callable[[Column], Column]
    """From places among the observations to q for each label, fitted without that user."""
    labels: int
    action: Column
    target: Column
    importance: Column
    """What multiplies each row's residual: its inverse propensity, and 0 where there is none."""
    weight: Column
    """Each row's sampling weight, and 0 where it has no target."""

    def __len__(self) -> int:
        return len(self.action)

    def predicted(self, places: Column | slice = slice(None)) -> Column:
        """q for each label. A slice is of the rows; positions may also be of final observations."""
        return self.predict(np.arange(len(self))[places] if isinstance(places, slice) else places)

    def block(self, rows: Column | slice = slice(None)) -> Column:
        """(rows, labels). An action that is not allowed has only its prediction."""
        parts = self.action[rows], self.target[rows], self.importance[rows]
        return doubly_robust_scores(self.predicted(rows), *parts)

    def blocks(self) -> Iterator[tuple[slice, Column]]:
        for rows in blocks_of_rows(len(self), self.labels):
            yield rows, self.block(rows)

    def means(self) -> Column:
        """The value of always taking each label."""
        total = sum(self.weight[rows] @ block for rows, block in self.blocks())
        return np.asarray(total / max(self.weight.sum(), 1e-300))

    def shrunk(self, strength: float) -> "ScoreMatrix":
        """Large weights pulled in (Su et al. 2020). That biases it: for learning, never a verdict."""
        return replace(
            self, importance=strength * self.importance / (self.importance**2 + strength)
        )
