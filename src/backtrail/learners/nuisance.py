"""What is usual in a state, whatever the action: the part of an outcome that no policy chooses."""

from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import FOLDS, CodedRows
from backtrail.regression import AdditiveModel, fit_boosting, fit_ridge, weighted_sum

_MOST_ROWS = 300_000
_QUICK: dict[str, Any] = {"learning_rate": 0.25, "max_iter": 80, "n_iter_no_change": 5}


def regress(
    x: Column, y: Column, weight: Column, held_out: Column, boost: bool = True
) -> AdditiveModel:
    """Ridge, and then trees for what it leaves. The held-out rows only say when to stop."""
    ridge = fit_ridge(x, y, weight * ~held_out)
    if not boost or not held_out.any():
        return ridge
    trees = fit_boosting(x, y - ridge.predict(x)[:, 0], weight, held_out=held_out, **_QUICK)
    return weighted_sum([(1, ridge), (1, trees)])


def cross_fit(rows: CodedRows, x: Column, y: Column, weight: Column, boost: bool = True) -> Column:
    """Each row's prediction of y by a model that did not see its user."""
    predicted, some = np.zeros(len(rows)), slice(None, None, 1 + len(rows) // _MOST_ROWS)
    for fold in range(FOLDS):
        held_out = rows.fold == fold
        model = regress(x[some], y[some], weight[some], held_out[some], boost)
        predicted[held_out] = model.predict(x[held_out])[:, 0]
    return predicted
