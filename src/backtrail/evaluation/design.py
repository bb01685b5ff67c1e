"""The design matrix of the linear models, which is never built whole."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column

_SLAB = 4096


@dataclass(frozen=True, eq=False)
class Design:
    """For some rows: the state basis, then its first `shared` columns times each of the action's."""

    states: Column
    actions: Column
    shared: int

    @property
    def width(self) -> int:
        return int(self.states.shape[1] + self.actions.shape[1] * self.shared)

    def times(self, coefficients: Column) -> Column:
        """X @ coefficients."""
        level, effects = split_prediction(self.states, coefficients, self.shared)
        return np.asarray(level + (effects * self.actions).sum(axis=1))

    def sums(self, values: Column) -> Column:
        """X' @ values."""
        by_action = (self.actions * values[:, None]).T @ self.states[:, : self.shared]
        return np.concatenate([values @ self.states, by_action.ravel()])

    def cross(self, weight: Column, other: "Design") -> Column:
        """X' diag(weight) Y. Rows go by their action, since those of one label are mostly zeros."""
        total = np.zeros((self.width, other.width))
        for rows in self._groups(np.flatnonzero(weight)):
            (own_columns, own), (columns, theirs) = self._dense(rows), other._dense(rows)
            total[np.ix_(own_columns, columns)] += (own.T * weight[rows]) @ theirs
        return total

    def _groups(self, rows: Column) -> Iterator[Column]:
        """Slabs of rows whose first entry other than zero is in the same action column."""
        label = (self.actions[rows] != 0).argmax(axis=1) if self.actions.size else 0 * rows
        order = np.argsort(label, kind="stable")
        for group in np.split(rows[order], np.flatnonzero(np.diff(label[order])) + 1):
            yield from np.array_split(group, 1 + len(group) // _SLAB)

    def _dense(self, rows: Column) -> tuple[Column, Column]:
        """The columns in which these rows may hold anything, and their values."""
        states, actions = self.states[rows].astype(float), self.actions[rows]
        used, width = np.flatnonzero(actions.any(axis=0)), states.shape[1]
        products = actions[:, used, None] * states[:, None, : self.shared]
        places = width + used[:, None] * self.shared + np.arange(self.shared)
        values = np.hstack([states, products.reshape(len(rows), places.size)])
        return np.append(np.arange(width), places), values


def split_prediction(states: Column, coefficients: Column, shared: int) -> tuple[Column, Column]:
    """A model's level at each state, and what each column of the action basis adds there."""
    width = states.shape[1]
    by_action = coefficients[width:].reshape(-1, shared)
    return states @ coefficients[:width], states[:, :shared] @ by_action.T
