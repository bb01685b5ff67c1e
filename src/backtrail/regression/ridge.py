"""Weighted ridge regression, with a penalty that the data choose."""

import numpy as np

from backtrail.episodes import Column
from backtrail.regression.model import AdditiveModel

_PENALTIES = np.logspace(-7, 4, 45)
"""Per row, for columns of variance 1."""


def fit_ridge(
    x: Column, y: Column, weights: Column | None = None, *, penalty: float | None = None
) -> AdditiveModel:
    """Regress y, of shape (rows,) or (rows, outputs), on columns of about the same scale.

    Unless a penalty is given, each output takes the one with the highest marginal likelihood.
    The intercept is never penalised. Only the weights' ratios matter.
    """
    x, y, x_mean, y_mean = centred(x, y, weights)
    variances, directions = _principal_axes(x)
    moments = directions.T @ (x.T @ y)
    penalties = _likeliest(variances, moments, y) if penalty is None else np.array([penalty])
    linear = directions @ (moments / (variances[:, None] + penalties))
    return AdditiveModel(y_mean - x_mean @ linear, linear)


def centred(x: Column, y: Column, weights: Column | None) -> tuple[Column, Column, Column, Column]:
    """x and y less their means and times the root of the weights, and then those means."""
    y = y[:, None] if y.ndim == 1 else y
    if weights is None:
        weights = np.ones(len(x))
    elif not weights.all():
        x, y, weights = x[weights > 0], y[weights > 0], weights[weights > 0]
    shares = weights / weights.sum()
    x_mean, y_mean = shares @ x, shares @ y
    x, y, root = x - x_mean, y - y_mean, np.sqrt(len(x) * shares)[:, None]
    x *= root
    return x, y * root, x_mean, y_mean


def _principal_axes(x: Column) -> tuple[Column, Column]:
    """The eigenvalues of x'x above zero, and their vectors, from the smaller of x'x and xx'."""
    is_wide = x.shape[1] > len(x)
    values, vectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    kept = values > 1e-10 * values.max(initial=1e-20)
    values, vectors = values[kept], vectors[:, kept]
    return values, x.T @ vectors / np.sqrt(values) if is_wide else vectors


def _likeliest(variances: Column, moments: Column, y: Column) -> Column:
    """For each output, the penalty that maximises the likelihood with coefficients integrated out."""
    penalties = max(len(y), 1) * _PENALTIES[:, None]
    total = (y**2).sum(axis=0)
    unexplained = np.maximum(total - 1 / (variances + penalties) @ moments**2, 1e-12 * total)
    complexity = np.log1p(variances / penalties).sum(axis=1, keepdims=True)
    deviance = (len(y) - 1) * np.log(unexplained + 1e-300) + complexity
    return np.asarray(penalties[deviance.argmin(axis=0), 0])
