"""Gradient-boosted trees, stopped early. scikit-learn grows them, and they are copied to our arrays."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.episodes.hashing import mix, unit_interval
from backtrail.regression.forest import Forest, round_down
from backtrail.regression.model import AdditiveModel

_HELD_OUT = 0.2
_FEWEST_ROWS = 50
_BINS = 64
_DEFAULTS = {"learning_rate": 0.15, "max_iter": 200, "max_leaf_nodes": 8, "n_iter_no_change": 8}


def fit_boosting(
    x: Column,
    y: Column,
    weights: Column | None = None,
    *,
    users: Column | None = None,
    held_out: Column | None = None,
    seed: int = 0,
    **settings: Any,
) -> AdditiveModel:
    """Trees for the squared error of y, of shape (rows,). `x` has no missing values.

    The trees are cut where the error on held-out rows is least, which may leave a constant. Those
    rows are the mask `held_out`, or else a fifth of `users`, which are whole numbers or hashes.
    If the mask is all false, `max_iter` trees are grown. `settings` are scikit-learn's.
    """
    weights = _normalised(weights, len(y))
    counted = weights if held_out is None else weights * ~held_out
    mean = float(counted @ y / max(counted.sum(), 1e-300))
    spread = float(np.sqrt(weights @ (y - mean) ** 2 / max(len(y), 1)))
    constant = AdditiveModel.constant(np.array([mean]), x.shape[1])
    held_out = _held_out(len(y), users, seed) if held_out is None else held_out
    if spread <= 1e-12 * abs(mean) or not _can_split(x, weights, held_out):
        return constant
    from sklearn.ensemble import HistGradientBoostingRegressor

    booster = HistGradientBoostingRegressor(random_state=seed, **_settings(len(y), settings))
    model = _grow(booster, x, (y - mean) / spread, weights, held_out)
    return model.times(np.array([[spread]])).plus(mean) if model.forests else constant


def fit_classifier(
    x: Column,
    labels: Column,
    classes: int,
    weights: Column | None = None,
    *,
    users: Column | None = None,
    held_out: Column | None = None,
    seed: int = 0,
    **settings: Any,
) -> AdditiveModel:
    """As `fit_boosting`, for labels 0 to `classes` - 1. Their chances are the outputs' softmax."""
    weights = _normalised(weights, len(labels))
    counts = np.bincount(labels, weights, classes) + 0.5
    constant = AdditiveModel.constant(np.log(counts / counts.sum()), x.shape[1])
    held_out = _held_out(len(labels), users, seed) if held_out is None else held_out
    present = np.unique(labels[~held_out & (weights > 0)])
    weights = weights * np.isin(labels, present)
    if len(present) < 2 or not _can_split(x, weights, held_out):
        return constant
    from sklearn.ensemble import HistGradientBoostingClassifier

    booster = HistGradientBoostingClassifier(random_state=seed, **_settings(len(labels), settings))
    model = _grow(booster, x, labels, weights, held_out)
    if not model.forests:
        return constant
    if len(present) == 2:
        model = model.times(np.array([[-0.5, 0.5]]))
    absent = ~np.isin(np.arange(classes), present)
    return model.times(np.eye(classes)[present]).plus(np.where(absent, constant.intercept, 0))


def rounds_of(model: AdditiveModel) -> int:
    """How many trees a boosted model has for each output."""
    return len(model.forests[0].roots) if model.forests else 0


def first_rounds(model: AdditiveModel, rounds: int) -> AdditiveModel:
    """A boosted model as it was after at most so many rounds."""
    return replace(model, forests=tuple(each.first(rounds) for each in model.forests if rounds))


def _normalised(weights: Column | None, rows: int) -> Column:
    return np.ones(rows) if weights is None else weights * rows / max(weights.sum(), 1e-300)


def _held_out(rows: int, users: Column | None, seed: int) -> Column:
    hashes = mix(np.arange(rows) if users is None else users, 0xB005)
    return unit_interval(hashes, seed) < _HELD_OUT


def _can_split(x: Column, weights: Column, held_out: Column) -> bool:
    return x.shape[1] > 0 and int(np.count_nonzero(weights[~held_out])) >= _FEWEST_ROWS


def _settings(rows: int, given: dict[str, Any]) -> dict[str, Any]:
    leaf = int(np.clip(np.sqrt(rows) / 2, 10, 200))
    return _DEFAULTS | {"min_samples_leaf": leaf, "l2_regularization": 1.0} | given


def _grow(booster: Any, x: Column, y: Column, weights: Column, held_out: Column) -> AdditiveModel:
    x = np.asarray(x, np.float32)
    fitting, checking = ~held_out & (weights > 0), held_out & (weights > 0)
    is_weighted = np.ptp(weights[weights > 0]) > 1e-6 * weights.max()
    if is_weighted:
        x = _quantised(x)  # scikit-learn's weighted quantiles take longer than growing the trees.
    arguments = {"sample_weight": weights[fitting] if is_weighted else None}
    if checking.any():
        arguments |= {"X_val": x[checking], "y_val": y[checking]}
        arguments["sample_weight_val"] = weights[checking] if is_weighted else None
    booster.set_params(early_stopping=bool(checking.any()), max_bins=_BINS)
    # Its threads wait for each other at every node, which is slower than one on a busy machine.
    with _thread_pools().limit(limits=1, user_api="openmp"):
        booster.fit(x[fitting], y[fitting], **arguments)
    rounds = int(np.argmax(booster.validation_score_)) if checking.any() else booster.n_iter_
    return from_scikit_learn(booster, rounds)


def _quantised(x: Column) -> Column:
    """Each entry as the nearest of `_BINS` quantiles of its column."""
    x = np.array(x, order="F")
    for column in x.T:
        levels = np.unique(column)
        if len(levels) > _BINS:
            places = (np.arange(_BINS) + 0.5) / _BINS
            levels = np.unique(np.quantile(column, places, method="nearest"))
            column[:] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, column)]
    return x


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def from_scikit_learn(booster: Any, rounds: int) -> AdditiveModel:
    """The first `rounds` of a fitted histogram booster. Its trees are private attributes."""
    intercept = np.ravel(booster._baseline_prediction).astype(float)
    by_output = zip(*booster._predictors[:rounds], strict=True)
    forests = tuple(
        _forest([tree.nodes for tree in trees], loadings[None])
        for trees, loadings in zip(by_output, np.eye(len(intercept)), strict=False)
    )
    return AdditiveModel(intercept, np.zeros((booster.n_features_in_, len(intercept))), forests)


def _forest(trees: list[Column], loadings: Column) -> Forest:
    sizes = [len(tree) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    nodes, root_of = np.concatenate(trees), np.repeat(roots, sizes)
    is_leaf, own = nodes["is_leaf"].astype(bool), np.arange(len(nodes))
    return Forest(
        roots=roots.astype(np.int32),
        column=np.where(is_leaf, 0, nodes["feature_idx"]).astype(np.int32),
        threshold=round_down(nodes["num_threshold"]),
        left=np.where(is_leaf, own, root_of + nodes["left"]).astype(np.int32),
        right=np.where(is_leaf, own, root_of + nodes["right"]).astype(np.int32),
        value=np.where(is_leaf, nodes["value"], 0)[:, None],
        loadings=loadings,
    )
