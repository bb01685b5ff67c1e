"""Boosted trees that are as large as the signal warrants."""

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import CodedRows
from backtrail.regression import Model, fit_boosting

_SMALL, _LARGE = 4, 16
"""Leaves in a tree."""
_MANY_ROUNDS = 30


class GrowingTrees:
    """Boosting for several targets, fold after fold. The first fold settles each one's tree size.

    Small trees find a weak signal best. Large ones are tried only if small ones keep improving.
    """

    def __init__(self, rows: CodedRows) -> None:
        self._rows = rows
        self._leaves: dict[int, int] = {}

    def __call__(
        self, target: int, chosen: Column, y: Column, weight: Column, held_out: Column
    ) -> Model:
        """Fitted on the `chosen` rows. The other arguments have an entry for every row."""
        x, y, weight, held_out = (each[chosen] for each in (self._rows.x, y, weight, held_out))

        def fit(leaves: int) -> Model:
            return fit_boosting(x, y, weight, held_out=held_out, max_leaf_nodes=leaves)

        def error(model: Model) -> float:
            return float(weight[held_out] @ (model.predict(x[held_out])[:, 0] - y[held_out]) ** 2)

        if not np.any(held_out):
            return self._rows.constant(np.zeros(1))
        model = fit(self._leaves.get(target, _SMALL))
        if target not in self._leaves:
            self._leaves[target] = _SMALL
            if model.forests and len(model.forests[0].roots) > _MANY_ROUNDS:
                larger = fit(_LARGE)
                if error(larger) < error(model):
                    model, self._leaves[target] = larger, _LARGE
        return model.reading(self._rows.lookups)
