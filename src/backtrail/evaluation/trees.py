"""Boosted trees, cross-fitted, for what the linear models miss; and a quick test of whether they do."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import chdtrc, ndtri

from backtrail.episodes import Column
from backtrail.evaluation.steps import FOLDS, Steps
from backtrail.regression import AdditiveModel, fit_boosting

_ROWS = 30_000
_FEWEST_ROWS = 300
_SCREENED = 48
_BINS = 32
_FALSE_ALARM = 0.01
_PRODUCTS = 4
SETTINGS: dict[str, Any] = {"learning_rate": 0.3, "max_iter": 80, "n_iter_no_change": 5}


@dataclass(frozen=True)
class Screen:
    """What a residual still depends on, beyond chance."""

    explained: float = 0.0
    """The share of its variance that the patterns found account for, roughly."""
    pairs: tuple[tuple[int, int], ...] = ()
    """The columns whose products matter most. Trees alone are slow to find a pure interaction."""


def tree_rows(steps: Steps, weight: Column) -> Column:
    """The rows that trees are grown on. None, if there are too few."""
    rows = steps.fit_rows[weight[steps.fit_rows] > 0]
    if len(rows) < _FEWEST_ROWS:
        return rows[:0]
    chosen = np.random.default_rng([steps.seed, 9]).permutation(len(rows))[:_ROWS]
    return np.asarray(rows[np.sort(chosen)])


def screen(x: Column, residual: Column) -> Screen:
    """Score tests of every product of two columns, and of any shape in one column."""
    x = x[:, :_SCREENED]
    if not x.size or not residual.std():
        return Screen()
    residual = ((residual - residual.mean()) / residual.std()).astype(np.float32)
    centred = np.clip(x - x.mean(axis=0), -2, 2)
    sums = (centred.T * residual) @ centred
    squares = (centred**2).T * residual**2 @ centred**2
    surprises = np.triu(np.abs(sums) / np.sqrt(np.maximum(squares, 1e-12)), 1)
    limit = -ndtri(_FALSE_ALARM / surprises.size)
    strongest = np.argsort(-surprises, axis=None)[:_PRODUCTS]
    found = [np.unravel_index(place, surprises.shape) for place in strongest]
    pairs = tuple((int(i), int(j)) for i, j in found if surprises[i, j] > limit)
    excess = float((surprises[surprises > limit] ** 2).sum())
    for column in x.T:
        statistic, bins = _binned(column, residual)
        if chdtrc(bins, statistic) < _FALSE_ALARM / x.shape[1]:
            excess += statistic - bins
    return Screen(excess / len(x), pairs)


def _binned(column: Column, residual: Column) -> tuple[float, int]:
    """The chi-squared statistic of the residual's means in quantile bins, and their count."""
    edges = np.unique(np.quantile(column[:2000], np.arange(1, _BINS) / _BINS))
    place = np.searchsorted(edges, column)
    counts, sums = np.bincount(place), np.bincount(place, residual)
    # The pooled variance is a floor, since a bin may hold none of a rare outcome by chance.
    variances = np.maximum(np.bincount(place, residual**2), np.maximum(counts, 1))
    return float((sums**2 / variances).sum()), len(edges) + 1


@dataclass(frozen=True, eq=False)
class FoldTrees:
    """For each fold, trees that were grown on the other folds."""

    models: tuple[AdditiveModel, ...]
    pairs: tuple[tuple[int, int], ...]
    columns: Column
    """Those of the inputs and their products that the trees read."""

    def predict(self, x: Column, fold: Column) -> Column:
        """Shape (rows, outputs)."""
        x = with_products(x, self.pairs)[:, self.columns]
        outputs = np.empty((len(x), self.models[0].outputs))
        for number, model in enumerate(self.models):
            outputs[fold == number] = model.predict(x[fold == number])
        return outputs


def boost(
    x: Column,
    target: Column,
    linear: Column,
    weight: Column,
    fold: Column,
    least_gain: float,
    seed: int,
) -> tuple[FoldTrees | None, float]:
    """Trees, and the share of the `linear` predictions that is to be added to theirs.

    There are none unless the screen finds a pattern, and they explain `least_gain` of the variance
    that is left. Where the truth is steps, trees do better alone than after a smooth model.
    """
    found = screen(x, (target - linear) * weight)
    if found.explained <= least_gain / 2:
        return None, 1.0
    x, first = with_products(x, found.pairs), fold == 0

    def fit(share: float, inputs: Column, held_out: Column) -> AdditiveModel:
        rest = target - share * linear
        return fit_boosting(inputs, rest, weight, held_out=held_out, seed=seed, **SETTINGS)

    def loss(share: float, added: Column | float) -> float:
        return float(weight[first] @ (target[first] - share * linear[first] - added) ** 2)

    trials = {share: fit(share, x, first) for share in (1.0, 0.0)}
    losses = {share: loss(share, model.predict(x[first])[:, 0]) for share, model in trials.items()}
    share = min(losses, key=losses.__getitem__)
    if losses[share] >= (1 - least_gain) * loss(1.0, 0.0):
        return None, 1.0
    trees = cross_fit(partial(fit, share), trials[share], x, fold, found.pairs)
    return trees, 1.0 if trees is None else share


def cross_fit(
    fit: Callable[[Column, Column], AdditiveModel],
    trial: AdditiveModel,
    x: Column,
    fold: Column,
    pairs: tuple[tuple[int, int], ...],
) -> FoldTrees | None:
    """`fit` takes inputs and a mask of held-out rows. It gets only the columns that `trial` split on.

    Each fold decides when its own trees stop, which is one number, so next to nothing leaks.
    """
    columns = np.unique([c for each in trial.forests for c in each.column[~each.is_leaf]])
    if not len(columns):
        return None
    models = tuple(fit(x[:, columns], fold == number) for number in range(FOLDS))
    return FoldTrees(models, pairs, columns)


def with_products(x: Column, pairs: tuple[tuple[int, int], ...]) -> Column:
    return np.column_stack([x, *(x[:, i] * x[:, j] for i, j in pairs)])
