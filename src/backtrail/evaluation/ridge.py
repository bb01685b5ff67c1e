"""Ridge regression from sums of products, with penalties that the data choose."""

import numpy as np
from scipy.linalg import lapack

from backtrail.episodes import Column

FREE = 0
"""The group of the intercept, which is not penalised."""
_LEAST, _MOST = 1e-4, 1e9


def starting_penalties(groups: Column) -> Column:
    """For each column. They expect every group to explain about as much as the noise does."""
    return np.where(groups == FREE, 1e-9, np.bincount(groups)[groups] / 4 + 1.0)


def chosen_penalties(
    gram: Column, moments: Column, squares: float, rows: float, groups: Column
) -> Column:
    """One penalty per group of columns, by maximising the evidence (MacKay 1992).

    The arguments are X'X, X'Y of shape (columns, targets), the sum of Y^2, and the count of rows.
    """
    penalties, targets = starting_penalties(groups), moments.shape[1]
    for _ in range(5):
        solution, variances = _posterior(gram + np.diag(penalties), moments)
        used = np.bincount(groups, np.maximum(1 - penalties * variances, 0))
        left = squares - 2 * (solution * moments).sum() + (solution * (gram @ solution)).sum()
        noise = max(left, 1e-9 * squares, 1e-300) / max(rows - used.sum(), rows / 10, 1)
        sizes = np.bincount(groups, (solution**2).sum(axis=1))
        wanted = (used + 1e-3) * noise / np.maximum(sizes, noise * targets * 1e-15)
        penalties = np.where(groups == FREE, 1e-9, np.clip(wanted, _LEAST, _MOST)[groups])
    return penalties


def _posterior(precision: Column, moments: Column) -> tuple[Column, Column]:
    """The solution, and the diagonal of the inverse. A triangular factor takes a third of the time."""
    factor, failed = lapack.dpotrf(precision, lower=True, clean=True)
    if failed:  # Rounding has made it indefinite.
        inverse = np.linalg.inv(precision)
        return inverse @ moments, np.diag(inverse)
    root = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    return root.T @ (root @ moments), np.einsum("ij,ij->j", root, root)


def unroll(base: Column, onward: Column, source: Column, steps: int | None) -> Column:
    """Repeat x <- solve(base, source + onward @ x) from zero, for ever if `steps` is None."""
    if steps is None:
        return np.asarray(np.linalg.solve(base - onward, source))
    step, part = np.linalg.solve(base, onward), np.linalg.solve(base, source)
    total = np.zeros_like(part)
    with np.errstate(over="ignore", invalid="ignore"):
        while steps:
            if steps % 2:
                total = part + step @ total
            step, part, steps = step @ step, part + step @ part, steps // 2
    return total
