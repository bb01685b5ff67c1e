"""How far actions depart from what their descriptions predict.

Two rows that took the same action share its own effect and nothing else, so the mean product of
their residuals is the variance of own effects.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.episodes import Column

_CLEAR = 3.0
_MOST_SLOPES = 4


@dataclass(frozen=True)
class Departures:
    """Deviations over the actions, in an outcome's units."""

    level: float
    clear_slopes: float
    """Of what an action's own slopes add, on the few columns where they are clearest."""
    other_slopes: float


@dataclass(frozen=True, eq=False)
class OwnEffects:
    action: Column
    weight: Column
    residual: Column
    stand_ins: Any = None
    """Sparse (labels, labels): neighbours. What an action shares with them is not its own."""

    def deviation(self, fitted_columns: int) -> float:
        """Of each action's own level, with one standard error added."""
        variance, error = self.variance()
        # A model with many columns for few actions has absorbed a share of their own effects.
        actions = len(np.unique(self.action))
        inflation = (actions + fitted_columns) / max(actions - fitted_columns, 1)
        return math.sqrt(min((max(variance, 0) + error) * inflation, self._total))

    def slopes(self, columns: Column) -> tuple[Column, Column]:
        """The variance of the actions' own slopes on each column, and the clearest few columns."""
        found = np.zeros((columns.shape[1], 2))
        for place, column in enumerate(columns.T):
            if column.std():
                found[place] = self.variance((column - column.mean()) / column.std())
        variances, errors = found.T
        clear = np.flatnonzero(variances > np.maximum(_CLEAR * errors, 0.002 * self._total))
        return variances, clear[np.argsort(-variances[clear])[:_MOST_SLOPES]]

    @property
    def _total(self) -> float:
        return float(np.average(self.residual**2, weights=self.weight))

    def variance(self, column: Column | float = 1.0) -> tuple[float, float]:
        """Of the actions' own levels, or of their slopes on a column, and its standard error."""
        products, shared = self._over_pairs(self.weight * column * self.residual)
        pairs, neighbours = self._over_pairs(self.weight * column**2)
        if pairs.sum() <= 1e-9 * self.weight.sum():
            return 0.0, math.inf
        variance = products.sum() / pairs.sum()
        own = variance - max(shared / max(neighbours, 1e-300), 0)
        return float(own), float(np.linalg.norm(products - variance * pairs) / pairs.sum())

    def _over_pairs(self, values: Column) -> tuple[Column, float]:
        """Sums of products of two rows' values: for each action, and in all between neighbours."""
        labels = 0 if self.stand_ins is None else self.stand_ins.shape[0]
        sums, squares = (np.bincount(self.action, each, labels) for each in (values, values**2))
        return sums**2 - squares, float(sums @ (self.stand_ins @ sums)) if labels else 0.0
