"""Boosted trees that are as large as the signal warrants."""

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import FOLDS, CodedRows
from backtrail.regression import AdditiveModel, first_rounds, fit_boosting, rounds_of

_SMALL, _LARGE = 4, 16
"""Leaves in a tree."""
_MANY_ROUNDS = 30


def boost_folds(rows: CodedRows, chosen: Column, y: Column, weight: Column) -> list[AdditiveModel]:
    """For each fold, trees for y that were grown on the other folds' share of the `chosen` rows.

    Small trees find a weak signal best, so large ones are tried only if small ones keep improving.
    """
    x, y, weight, folds = (each[chosen] for each in (rows.x, y, weight, rows.fold))

    def fit(fold: int, leaves: int) -> AdditiveModel:
        return fit_boosting(x, y, weight, held_out=folds == fold, max_leaf_nodes=leaves)

    def error(model: AdditiveModel) -> float:
        return float(weight[folds == 0] @ (model.predict(x[folds == 0])[:, 0] - y[folds == 0]) ** 2)

    if len(np.unique(folds[weight > 0])) < FOLDS:
        return [rows.constant(np.zeros(1))] * FOLDS
    first, leaves = fit(0, _SMALL), _SMALL
    if rounds_of(first) > _MANY_ROUNDS and error(larger := fit(0, _LARGE)) < error(first):
        first, leaves = larger, _LARGE
    models = [first]
    for fold in range(1, FOLDS):
        if fold > 1 and not any(model.forests for model in models):
            return [rows.constant(np.zeros(1))] * FOLDS
        models.append(fit(fold, leaves))
    # Rounds that only a model's own held-out rows favour would flatter it in the stack.
    rounds = np.array([rounds_of(model) for model in models])
    others = (rounds.sum() - rounds) // (FOLDS - 1)
    return [
        first_rounds(model, most).reading(rows.lookups)
        for model, most in zip(models, others, strict=True)
    ]
