"""A few columns that stand for each label, where there are too many labels for a column each."""

from dataclasses import dataclass

import numpy as np

from backtrail.episodes import ActionTable, Column, Episodes, EpisodeSource
from backtrail.evaluation.columns import feature_columns
from backtrail.spec import DiscreteActions

_FEW, _FEW_WITH_TABLE = 128, 32
_MOST_COLUMNS = 64
_COMMONEST, _FEWEST_ROWS = 32, 100
_GROUPS = 16


def has_many_labels(logs: EpisodeSource | Episodes) -> bool:
    actions, table = logs.spec.actions, getattr(logs, "action_table", None)
    few = _FEW_WITH_TABLE if table is not None and table.features else _FEW
    return isinstance(actions, DiscreteActions) and actions.size > few


@dataclass(frozen=True, eq=False)
class Descriptions:
    values: Column
    """(labels, columns): the action table's features, or else indicators of the commonest labels."""
    counts: Column
    """How many rows took each label."""
    table: ActionTable | None
    """None if there is none, or if it does not tell the logged actions apart."""

    @classmethod
    def of(cls, episodes: Episodes) -> "Descriptions":
        counts = np.bincount(episodes.action, minlength=episodes.spec.actions.size)
        table = episodes.action_table
        if table is not None and (values := _described(table, np.flatnonzero(counts))).size:
            return cls(values, counts, table)
        commonest = np.argsort(-counts, kind="stable")[:_COMMONEST]
        commonest = commonest[: max(int(np.sum(counts[commonest] >= _FEWEST_ROWS)), 1)]
        return cls((np.arange(len(counts))[:, None] == commonest) * np.float32(1), counts, None)

    def groups(self, seed: int) -> Column:
        """Each label's group: a cluster of descriptions, or a band of labels about as common."""
        if self.table is None:
            order = np.argsort(-self.counts, kind="stable")
            before = np.cumsum(self.counts[order]) - self.counts[order]
            group = np.minimum(before * _GROUPS // self.counts.sum(), _GROUPS - 1)[
                np.argsort(order)
            ]
        else:
            group = _k_means(self.values, np.flatnonzero(self.counts), seed)
        return np.unique(group, return_inverse=True)[1]


def squared_distances(points: Column, others: Column) -> Column:
    squares = (points**2).sum(axis=1)[:, None] + (others**2).sum(axis=1)
    return np.asarray(squares - 2 * points @ others.T)


def _k_means(points: Column, fitted: Column, seed: int) -> Column:
    centres = points[np.random.default_rng([seed, 11]).permutation(fitted)[:_GROUPS]]
    for _ in range(8):
        nearest = squared_distances(points[fitted], centres).argmin(axis=1)
        centres = np.stack([points[fitted[nearest == k]].mean(axis=0) for k in np.unique(nearest)])
    return np.asarray(squared_distances(points, centres).argmin(axis=1))


def _described(table: ActionTable, logged: Column) -> Column:
    """Standardised over the `logged` labels. A wide table gives its principal components."""
    columns, squares = [], []
    for feature in table.features:
        for column, is_smooth in feature_columns(feature, table.columns[feature.name], logged):
            columns.append(column.astype(np.float32))
            if is_smooth and not feature.shape:
                squares.append(np.minimum(columns[-1] ** 2, 9) / 2)
    if not columns:
        return np.zeros((len(table), 0), np.float32)
    most = int(np.clip(len(logged) // 4, 4, _MOST_COLUMNS))
    values: Column = np.stack(columns + squares[: max(most - len(columns), 0)], axis=1)
    values -= values[logged].mean(axis=0)
    if values.shape[1] > most:
        sample = values[logged[:: 1 + len(logged) // 2000]]
        values = values @ np.linalg.svd(sample, full_matrices=False)[2][:most].T
    return values
