"""The design matrix of the linear models, which is never built whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column

_SLAB = 2048


@dataclass(frozen=True, eq=False)
class Design:
    """For some rows: the state basis, then its first `shared` columns times each of the action's."""

    states: Column
    actions: Column
    shared: int

    @property
    def width(self) -> int:
        return int(self.states.shape[1] + self.actions.shape[1] * self.shared)

    def sums(self, values: Column) -> Column:
        """X' @ values."""
        total = np.zeros((1 + self.actions.shape[1], self.states.shape[1]))
        for start in range(0, len(values), _SLAB):
            part = slice(start, start + _SLAB)
            factors = np.column_stack([values[part], self.actions[part] * values[part, None]])
            total += factors.T @ self.states[part].astype(float)
        return np.append(total[0], total[1:, : self.shared])

    def gram(self, weight: Column) -> Column:
        """X' diag(weight) X."""
        total = np.zeros((self.width, self.width))
        for rows in self._by_label(np.flatnonzero(weight)):
            if (label := self._only_label(rows)) is None:
                scaled = self._dense(rows) * np.sqrt(weight[rows, None])
                total += scaled.T @ scaled
                continue
            scaled = self.states[rows] * np.sqrt(weight[rows, None])
            products, own = scaled.T @ scaled, self._columns_of(label)
            total[: len(products), : len(products)] += products
            total[own, : len(products)] += products[: self.shared]
            total[: len(products), own] += products[:, : self.shared]
            total[own, own] += products[: self.shared, : self.shared]
        return total

    def cross(self, weight: Column, other: Callable[[Column], Column], width: int) -> Column:
        """X' diag(weight) Y, where `other` gives some rows of Y, which is `width` wide."""
        total = np.zeros((self.width, width))
        for rows in self._by_label(np.flatnonzero(weight)):
            if (label := self._only_label(rows)) is None:
                total += (self._dense(rows).T * weight[rows]) @ other(rows)
                continue
            products = (self.states[rows] * weight[rows, None]).T @ other(rows)
            total[: len(products)] += products
            total[self._columns_of(label)] += products[: self.shared]
        return total

    def by_action(self, rows: Column) -> Column:
        """The columns after the state's own."""
        products = self.actions[rows, :, None] * self.states[rows, None, : self.shared]
        return products.reshape(len(rows), self.width - self.states.shape[1]).astype(float)

    def state_columns(self, rows: Column) -> Column:
        return self.states[rows].astype(float)

    def _dense(self, rows: Column) -> Column:
        return np.hstack([self.states[rows], self.by_action(rows)])

    def _by_label(self, rows: Column) -> Iterator[Column]:
        """Slabs of rows whose first entry other than zero is in the same action column."""
        label = (self.actions[rows] != 0).argmax(axis=1) if self.actions.size else 0 * rows
        order = np.argsort(label, kind="stable")
        for group in np.split(rows[order], np.flatnonzero(np.diff(label[order])) + 1):
            yield from np.array_split(group, 1 + len(group) // _SLAB)

    def _only_label(self, rows: Column) -> int | None:
        """The label of all these rows. Their other columns are 0, and its own repeat the state's."""
        actions = self.actions[rows]
        used = np.flatnonzero(actions.any(axis=0))
        return int(used[0]) if len(used) == 1 and (actions[:, used] == 1).all() else None

    def _columns_of(self, label: int) -> slice:
        start = self.states.shape[1] + label * self.shared
        return slice(start, start + self.shared)


def split_prediction(
    states: Column, places: Column, coefficients: Column, shared: int
) -> tuple[Column, Column]:
    """A model's level at some of the states, and what each column of the action basis adds there."""
    width = states.shape[1]
    by_action = coefficients[width:].reshape(-1, shared)
    table = np.zeros((width, 1 + len(by_action)))
    table[:, 0], table[:shared, 1:] = coefficients[:width], by_action.T
    outputs = np.empty((len(places), table.shape[1]))
    for start in range(0, len(places), _SLAB):
        part = slice(start, start + _SLAB)
        outputs[part] = states[places[part]].astype(float) @ table
    return outputs[:, 0], outputs[:, 1:]
