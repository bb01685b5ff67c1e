"""Effects of the levels of a large category, each shrunk towards zero by empirical Bayes."""

from collections.abc import Callable

import numpy as np

from backtrail.episodes import Column

_MOST_SLOPES, _SWEEPS = 12, 3
_EVIDENCE = 3.0
"""Standard errors by which levels must differ in a slope."""


def fit_random_effects(
    codes: Column,
    levels: int,
    column: Callable[[int], Column],
    columns: int,
    y: Column,
    weight: Column,
) -> dict[int, Column]:
    """y = the sum over j of effects[j][codes] * column(j), for the j in which the levels differ.

    Columns have a mean square of about 1, and are made one at a time.
    """
    evidence = np.array([_spread(codes, levels, column(j), y, weight)[1] for j in range(columns)])
    effects, left = {}, y.astype(float)
    for j in np.argsort(-evidence, kind="stable")[:_MOST_SLOPES].tolist():
        x = column(j)
        if _spread(codes, levels, x, left, weight)[1] > _EVIDENCE:
            effects[j] = shrunk_effects(codes, levels, x, left, weight)
            left -= effects[j][codes] * x
    for j in [*effects] * (_SWEEPS - 1) if len(effects) > 1 else ():
        left += effects[j][codes] * (x := column(j))
        effects[j] = shrunk_effects(codes, levels, x, left, weight)
        left -= effects[j][codes] * x
    return effects


def shrunk_effects(
    codes: Column, levels: int, x: Column, y: Column, weight: Column, least: float = 0.0
) -> Column:
    """Each level's slope of y on x. Their variance is taken to be at least `least` of y's.

    A level that lies further out than any of so many normal ones would is shrunk less.
    """
    terms = weight * x * y
    sums, sizes, squares, own_noise = (
        np.bincount(codes, each, levels)
        for each in (terms, weight * x**2, (weight * x) ** 2, terms**2)
    )
    total = weight @ y**2 / max(weight.sum(), 1e-100)
    variance = max(_spread(codes, levels, x, y, weight)[0], least * total)
    between, noise = variance * sizes**2, max(total - variance, total / 20) * squares
    usual = 2 * np.log(levels + 1) * (between + np.maximum(noise, own_noise / 2))
    between = np.maximum(between, sums**2 - usual)
    return np.asarray(sums * between / (sizes * (between + noise) + 1e-100))


def _spread(
    codes: Column, levels: int, x: Column, y: Column, weight: Column
) -> tuple[float, float]:
    """The variance of the levels' slopes, from pairs of rows in a level, and its z-score."""

    def over_pairs(terms: Column) -> Column:
        return np.bincount(codes, terms, levels) ** 2 - np.bincount(codes, terms**2, levels)

    terms, sizes = weight * x * y, weight * x**2
    share = 1 / (np.bincount(codes, sizes, levels) + 5 * sizes.mean() + 1e-100)
    excess, error = share @ over_pairs(terms), np.sqrt(2 * share**2 @ np.abs(over_pairs(terms**2)))
    return max(excess, 0) / (share @ over_pairs(sizes) + 1e-100), excess / (error + 1e-100)
