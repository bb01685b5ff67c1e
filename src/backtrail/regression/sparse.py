"""Linear regression where only a few of many columns matter."""

import numpy as np

from backtrail.episodes import Column
from backtrail.regression.model import AdditiveModel
from backtrail.regression.ridge import centred

_EFFECTS, _SWEEPS = 8, 4
_PRIOR_SIZES = np.array([0, 3, 10, 30, 100, 1e3, 1e4, 1e6])[:, None, None]
"""Variances of an effect, as multiples of that of its estimate."""


def fit_sparse(x: Column, y: Column, weights: Column | None = None) -> AdditiveModel:
    """The posterior mean of a sum of single effects (SuSiE; Wang et al. 2020), for each output.

    Each effect belongs to one column, which is not known. One that the data do not show is zero.
    """
    x, y, x_mean, y_mean = centred(x, y, weights)
    lengths = np.sqrt(np.einsum("ij,ij->j", x, x))
    varies = lengths > 1e-6
    linear = np.zeros((x.shape[1], y.shape[1]))
    if varies.any():
        x = x[:, varies] / lengths[varies]
        linear[varies] = _sum_of_effects(x, y) / lengths[varies, None]
    return AdditiveModel(y_mean - x_mean @ linear, linear)


def _sum_of_effects(x: Column, y: Column) -> Column:
    """For columns of length 1."""
    gram = x.T @ x if len(x) > x.shape[1] else None
    left = x.T @ y  # Each column's product with what the effects leave of y.
    moments, squares = left.copy(), (y**2).sum(axis=0)
    effects = np.zeros((_EFFECTS, *left.shape))
    for _ in range(_SWEEPS):
        total = effects.sum(axis=0)
        unexplained = squares - (total * (moments + left)).sum(axis=0)
        noise = np.maximum(unexplained, 1e-9 * squares + 1e-100) / max(len(x) - 1, 1)
        for effect in effects:
            was_in_use = effect.any()
            estimates = left + (x.T @ (x @ effect) if gram is None else gram @ effect)
            effect[:] = _single_effect(estimates, noise)
            left = estimates - (x.T @ (x @ effect) if gram is None else gram @ effect)
            if not (was_in_use or effect.any()):
                break
    return np.asarray(effects.sum(axis=0))


def _single_effect(estimates: Column, noise: Column) -> Column:
    """The posterior mean if one column has an effect, of the size that explains the data best."""
    kept = _PRIOR_SIZES / (1 + _PRIOR_SIZES)
    log_factors = (kept * estimates**2 / noise - np.log1p(_PRIOR_SIZES)) / 2
    top = log_factors.max(axis=1, keepdims=True)
    factors = np.exp(log_factors - top)
    size = (top[:, 0] + np.log(factors.mean(axis=1))).argmax(axis=0)
    chances = factors[size, :, np.arange(len(size))].T
    return np.asarray(chances / chances.sum(axis=0) * kept[size, 0, 0] * estimates)
