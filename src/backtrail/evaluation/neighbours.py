"""Which logged actions resemble an action, and which actions resemble none."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from backtrail.episodes import Column
from backtrail.evaluation.descriptions import Descriptions, squared_distances
from backtrail.evaluation.picks import blocks_of_rows
from backtrail.spec import Feature

_FAR = 1.5
"""As a multiple of the widest gap between a logged action and its nearest neighbour."""
_COMMON_NOVELTY = 0.02


@dataclass(frozen=True, eq=False)
class Neighbours:
    descriptions: Descriptions
    relevance: Column
    """What each column of the descriptions is multiplied by, for distances."""
    trust: Column
    """How much each label may count as a neighbour. It is 0 for one that was never logged."""
    count: int

    def of(self, labels: Column) -> tuple[Any, Column]:
        """A sparse (labels, labels) array of the shares of the other actions that stand in for these.

        The second result marks those among all labels that lie outside the logged descriptions.
        """
        stand_ins, gaps = self._nearest(labels)
        outside = self._beyond_range.copy()
        outside[labels] |= gaps > _FAR * self._sample[1].max() + 0.1
        return stand_ins, outside & (self.trust == 0)

    @property
    def of_logged(self) -> Any:
        """The same array for the logged labels, or a few thousand of them."""
        return self._sample[0]

    def _nearest(self, labels: Column) -> tuple[Any, Column]:
        """The stand-ins, and each label's distance to the nearest."""
        points = (self.descriptions.values * self.relevance).astype(np.float32)
        logged, count = np.flatnonzero(self.trust), self.count
        nearest, gaps = np.empty((len(labels), count), int), np.empty(len(labels))
        for part in blocks_of_rows(len(labels), len(logged)):
            distances = squared_distances(points[labels[part]], points[logged])
            distances[labels[part, None] == logged] = np.inf
            nearest[part] = logged[np.argpartition(distances, count - 1, axis=1)[:, :count]]
            gaps[part] = np.sqrt(np.maximum(distances.min(axis=1), 0))
        shares = self.trust[nearest] / self.trust[nearest].sum(axis=1, keepdims=True)
        places = np.repeat(labels, count), nearest.ravel()
        return csr_array((shares.ravel(), places), shape=(len(self.trust),) * 2), gaps

    @cached_property
    def _sample(self) -> tuple[Any, Column]:
        logged = np.flatnonzero(self.trust)
        return self._nearest(logged[:: 1 + len(logged) // 3000])

    @cached_property
    def _beyond_range(self) -> Column:
        table, logged = self.descriptions.table, self.trust > 0
        assert table is not None
        beyond = [
            _unlike(feature, table.columns[feature.name], logged) for feature in table.features
        ]
        return np.asarray(np.any(beyond, axis=0))


def _unlike(feature: Feature, column: Column, logged: Column) -> Column:
    """Whether a value is one that a further action like the logged ones would hardly have."""
    if feature.kind == "category":
        counts = np.bincount(column[logged] + 1, minlength=column.max() + 2)
        # The share of actions with a level of their own is the chance of a new one (Good 1953).
        is_closed = np.count_nonzero(counts == 1) < _COMMON_NOVELTY * np.count_nonzero(logged)
        return np.asarray((counts[column + 1] == 0) & is_closed)
    unlike = np.zeros(len(column), bool)
    for entry in column.reshape(len(column), -1).T.astype(float):
        missing = np.isnan(entry)
        unlike |= missing & ~missing[logged].any()
        if len(seen := np.sort(entry[logged & ~missing])) < 10:
            continue
        # A long tail reaches further beyond its last value than a short one does.
        least = 0.15 * (seen[-1] - seen[0])
        unlike |= entry < seen[0] - max(least, 2 * (seen[4] - seen[0]))
        unlike |= entry > seen[-1] + max(least, 2 * (seen[-1] - seen[-5]))
    return unlike
