"""Weights for a sum of models, from their predictions on rows that they were not fitted on."""

import numpy as np

from backtrail.episodes import Column


def stacking_weights(predictions: Column, y: Column, weights: Column | None = None) -> Column:
    """The weights, at least 0 and summing to 1, with the least squared error.

    `predictions` has shape (rows, models).
    """
    from scipy.optimize import nnls

    errors = predictions - y[:, None]
    gram = errors.T @ (errors if weights is None else errors * weights[:, None])
    models = len(gram)
    values, vectors = np.linalg.eigh(gram / max(np.trace(gram), 1e-300) + 1e-12 * np.eye(models))
    root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T
    # Minimising |root w|^2 + (sum(w) - 1)^2 gives a multiple of the best weights on the simplex.
    found, _ = nnls(np.vstack([root, np.ones(models)]), np.append(np.zeros(models), 1))
    return np.asarray(found / found.sum())
