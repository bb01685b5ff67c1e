"""The statistics that the audit's tests share."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from backtrail.audit.sample import Variable
from backtrail.episodes import Column
from backtrail.episodes.hashing import mix
from backtrail.regression import fit_ridge

ALARM_RATE = 0.003
"""How often each family of tests may cry wolf on a clean log. There are about ten families."""
_MOST_INPUTS = 300


def critical(tests: int) -> float:
    """The z that the largest of this many one-sided tests must pass (Bonferroni)."""
    return -NormalDist().inv_cdf(ALARM_RATE / max(tests, 1))


def ratio(above: Column | float, below: Column | float) -> Column:
    """0 where there is nothing to divide by."""
    return np.asarray(np.divide(above, np.where(np.asarray(below) > 0, below, np.inf)))


def z_by_user(terms: Column, user: Column) -> float:
    """How far the sum of the terms lies above zero, in standard errors.

    It is the smaller of the figures by row and by user, so that neither a few long episodes nor
    rows that move together can make it large.
    """
    by_row = float(ratio(terms.sum(), np.sqrt(terms @ terms)))
    deviations = np.bincount(user, terms - terms.mean())
    error = np.sqrt(deviations @ deviations)
    return min(by_row, float(terms.sum() / error)) if error > 1e-9 * abs(terms.sum()) else by_row


def group_means(groups: Column, values: Column, weights: Column | None = None) -> Column:
    """For each row, the mean of the values in its group."""
    sums = np.bincount(groups, values if weights is None else values * weights)
    return np.asarray(ratio(sums, np.bincount(groups, weights))[groups])


def explained(groups: Column, values: Column) -> float:
    """The share of the values' variance that their groups explain, beyond what chance would."""
    count, centred = np.count_nonzero(np.bincount(groups)), values - values.mean()
    if count > len(values) / 3 or not np.ptp(values):
        return 0.0
    left = values - group_means(groups, values)
    return float(1 - ratio(left @ left / (len(values) - count), centred.var(ddof=1)))


def correlation(first: Column, second: Column) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(ratio(first @ second, np.sqrt(first @ first) * np.sqrt(second @ second)))


def filled(variable: Variable) -> Column:
    """Its values, with 0 for the missing ones."""
    return np.where(variable.present, variable.values, 0.0)


def inputs(variables: Sequence[Variable], rows: int) -> Column:
    """A matrix for regressions: numbers winsorised and standardised, and indicators of levels."""
    columns: list[Column] = [np.zeros(rows)]
    for variable in variables:
        if len(columns) > _MOST_INPUTS:
            break
        if variable.kind == "category":
            columns += [variable.levels == level for level in np.unique(variable.levels)]
        elif variable.present.any():
            present = variable.values[variable.present]
            scaled = ratio(variable.values - present.mean(), present.std())
            columns.append(np.clip(np.where(variable.present, scaled, 0), -4, 4))
            columns += [] if len(present) == rows else [variable.present]
    return np.array(columns, np.float32).T


def half(user: Column) -> Column:
    return np.asarray(mix(user, 0xF01D) % np.uint64(2) == 0)


def cross_fitted(x: Column, targets: Column, user: Column) -> Column:
    """Each row's targets as predicted by ridge regression on the other half of the users.

    Each half's predictions average zero, so that they say nothing of the half that a row is in.
    """
    targets = targets.reshape(len(x), -1)
    predicted, first = np.zeros(targets.shape), half(user)
    for held_out in (first, ~first) if 10 <= first.sum() <= len(x) - 10 else ():
        values = fit_ridge(x[~held_out], targets[~held_out]).predict(x[held_out])
        predicted[held_out] = values - values.mean(axis=0)
    return predicted


def commonest_arms(arm: Column, most: int) -> Column:
    counts = np.bincount(arm)
    return np.argsort(-counts, kind="stable")[: min(most, int(np.count_nonzero(counts)))]
