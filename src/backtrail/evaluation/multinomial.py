"""Models of which label a row takes: logistic regression, boosted trees, and their calibration."""

import numpy as np
from scipy.special import log_softmax

from backtrail.episodes import Column
from backtrail.evaluation.steps import Steps
from backtrail.evaluation.trees import SETTINGS, cross_fit, screen, tree_rows, with_products
from backtrail.regression import AdditiveModel, fit_classifier

_TREE_LABELS = 8


def tree_scores(steps: Steps, inputs: Column, linear: Column, possible: Column) -> Column | None:
    """Log chances from boosted trees, if they add to the `linear` ones. Rare labels share a class."""
    rows = tree_rows(steps, steps.known & (possible.sum(axis=1) > 1))
    if not len(rows):
        return None
    action, weight = steps.episodes.action[rows], steps.row_weight[rows]
    order = np.argsort(-np.bincount(action, minlength=linear.shape[1]), kind="stable")
    group = np.minimum(np.argsort(order), _TREE_LABELS - 1)
    membership = np.eye(int(group.max()) + 1)[group]
    by_group = np.log(np.maximum(linear @ membership, 1e-30))
    screens = [screen(inputs[rows], weight * ((action == k) - linear[rows, k])) for k in order[:3]]
    foreseen = np.var(linear[rows], axis=0).sum() > 0.002
    if not foreseen and not any(found.explained for found in screens):
        return None  # As in a plain randomised trial.

    def fit(x: Column, held_out: Column) -> AdditiveModel:
        classes, seed = membership.shape[1], steps.seed
        return fit_classifier(
            x, group[action], classes, weight, held_out=held_out, seed=seed, **SETTINGS
        )

    pairs = tuple(dict.fromkeys(pair for found in screens for pair in found.pairs))
    x, first = with_products(inputs[rows], pairs), steps.fold[rows] == 0
    trial, own, taken = fit(x, first), by_group[rows[first]], membership[action[first]]
    before, after = (
        weight[first] @ (taken * log_softmax(scores, axis=1)).sum(axis=1)
        for scores in (own, (own + trial.predict(x[first])) / 2)
    )
    trees = cross_fit(fit, trial, x, steps.fold[rows], pairs) if after > before else None
    if trees is None:
        return None
    change = trees.predict(inputs[: len(steps)], steps.fold) - by_group
    return np.asarray(np.log(np.maximum(linear, 1e-30)) + change[:, group], np.float32)


def chances_of(
    scores: Column, possible: Column, sharpness: float = 1, uniform: float = 0
) -> Column:
    scores = np.where(possible, scores * sharpness, -np.inf)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    even = possible / possible.sum(axis=1, keepdims=True)
    return np.asarray((1 - uniform) * odds / odds.sum(axis=1, keepdims=True) + uniform * even)


def fit_logistic(
    x: Column, taken: Column, possible: Column, penalties: Column, curvature: float
) -> Column:
    """`taken` holds each row's weight under the label that it took, and 0 under others."""
    from scipy.optimize import minimize

    # In these coordinates the loss is nearly round, so a few iterations are enough.
    whiten = np.linalg.inv(np.linalg.cholesky(curvature * x.T @ x + np.diag(penalties))).T
    shape, weight = (x.shape[1], taken.shape[1]), taken.sum(axis=1)

    def loss(flat: Column) -> tuple[float, Column]:
        solution = whiten @ flat.reshape(shape)
        chances = chances_of(x @ solution, possible)
        pull = penalties[:, None] * solution
        value = -weight @ np.log((chances * taken).sum(axis=1) / weight + 1e-300)
        slope = x.T @ (chances * weight[:, None] - taken) + pull
        return float(value + (pull * solution).sum() / 2), (whiten.T @ slope).ravel()

    options = {"maxiter": 25, "ftol": 1e-5}
    found = minimize(loss, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(whiten @ found.x.reshape(shape))


def calibrate(
    scores: Column, possible: Column, action: Column, weight: Column
) -> tuple[float, float, float]:
    """The highest log-likelihood of held-out actions, and the sharpness and uniform share it takes."""
    even, uniforms = 1 / possible.sum(axis=1), np.append(np.geomspace(1e-3, 0.9, 40), 1e-4)
    best = (-np.inf, 1.0, 1e-4)
    for sharpness in 1.15 ** np.array([-8, -4, -2, -1, 0, 1, 2, 3, 5, 8, 12, 16]):
        own = chances_of(scores, possible, sharpness)[np.arange(len(action)), action]
        fits = np.log(np.outer(1 - uniforms, own) + np.outer(uniforms, even)) @ weight
        best = max(best, (float(fits.max()), float(sharpness), float(uniforms[fits.argmax()])))
    return best
