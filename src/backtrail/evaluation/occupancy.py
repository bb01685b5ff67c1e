"""The state ratio: how often a policy would meet each logged state, relative to the log.

It solves the forward recursion in closed form. For every function f in the state basis,
sum of m * ratio * (f(s) - discount * f(s')) over rows = sum of f(s0) over episodes.
"""

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.basis import Group, StateBasis
from backtrail.evaluation.design import split_prediction
from backtrail.evaluation.ridge import FREE, unroll
from backtrail.evaluation.steps import FOLDS, Steps

_SLAB = 2048
_EXACT = (Group.STRONG, Group.CLOCK, Group.CELLS, Group.STEPS)


class OccupancyFitter:
    """With `timed`, a row stands for its own step; without, for its state at any step."""

    def __init__(self, steps: Steps, basis: StateBasis, timed: bool) -> None:
        self.steps, self.basis, self.timed = steps, basis, timed
        self.mass = steps.reach * steps.stand_in if timed else steps.balance
        self.grams = np.array([self._sums(rows, self.mass) for rows in steps.fold_rows])
        first = steps.episodes.first_rows
        share = len(steps.fit_rows) / max(int(steps.known.sum()), 1)
        starts = [first[steps.fold[first] == fold] for fold in range(FOLDS)]
        self.starts = share * np.array([steps.row_weight[r] @ basis.values[r] for r in starts])

    def _sums(self, rows: Column, weight: Column, others: Column | None = None) -> Column:
        """Weighted products of the states at `others`, or else at these rows, with those at these."""
        values, root = self.basis.values, np.sqrt(weight * self.steps.row_weight)
        total = np.zeros((values.shape[1],) * 2)
        for start in range(0, len(rows), _SLAB):
            part = slice(start, start + _SLAB)
            own = values[rows[part]] * root[rows[part], None]
            theirs = own if others is None else values[others[part]] * root[rows[part], None]
            total += theirs.T @ own
        return total

    def fit(self, ratio: Column) -> Column:
        """For each row, discount included. Each fold's comes from the other folds."""
        steps, groups = self.steps, self.basis.groups
        # Normalising by the ratios' own sums keeps mass from drifting over many steps.
        flow = self.mass * np.minimum(ratio, np.sqrt(len(steps.fit_rows) + 1))
        folds = [rows[flow[rows] > 1e-12] for rows in steps.fold_rows]
        grams = np.array([self._sums(rows, flow) for rows in folds])
        onward = flow * steps.discount
        onwards = np.array([self._sums(rows, onward, steps.following[rows]) for rows in folds])
        noise = max(float((flow**2).sum() / max((self.mass * flow).sum(), 1e-300)), 1.0)
        stiffness = np.where(np.isin(groups, _EXACT), 0.5, np.bincount(groups)[groups] / 4)
        penalties = np.diag(np.where(groups == FREE, 1e-9, noise * stiffness))
        relative = np.zeros(len(steps))
        for fold in range(FOLDS):
            others = np.arange(FOLDS) != fold
            base, start = grams[others].sum(axis=0) + penalties, self.starts[others].sum(axis=0)
            visits = base @ unroll(base, onwards[others].sum(axis=0), start, steps.remaining)
            coefficients = np.linalg.solve(self.grams[others].sum(axis=0) + penalties, visits)
            rows = np.flatnonzero(steps.fold == fold)
            relative[rows] = split_prediction(self.basis.values, rows, coefficients, 1)[0]
        if self.timed and not steps.uncovered_share:
            relative[steps.episodes.first_rows] = 1
        return np.asarray(self.mass * np.clip(np.nan_to_num(relative), -1e9, 1e9))
