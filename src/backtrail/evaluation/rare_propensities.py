"""Estimated propensities of labels that are too rare for a model each.

A label's chance is its usual rate, times how much the row favours its group, times how much rows
of the same kind favour the label itself.
"""

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.descriptions import Descriptions
from backtrail.evaluation.own_effects import OwnEffects
from backtrail.evaluation.picks import blocks_of_rows
from backtrail.evaluation.steps import Steps

_COLUMNS, _CROSSED, _ROWS = 64, 4, 50_000
_MOST_LEFT = 0.2
"""Of a column's variance, or several's together: what a label may say that the estimate lacks."""


def rare_propensities(
    steps: Steps, descriptions: Descriptions, group: Column, chances: Column, inputs: Column
) -> Column | None:
    """`chances` are each row's of each group. None if labels follow the rows too closely."""
    episodes, columns = steps.episodes, inputs[: len(steps), :_COLUMNS]
    action, allowed = episodes.action, episodes.allowed
    members = np.eye(chances.shape[1], dtype=np.float32)[group]
    taken = np.bincount(action, steps.row_weight, len(group))
    rate = taken / (len(steps) if allowed is None else np.maximum(allowed.sum(axis=0), 1))
    usual, propensity = np.maximum(taken @ members, 1e-100), rate[action]
    rates = rate[:, None].astype(np.float32) * members
    for rows in blocks_of_rows(len(steps), members.shape[1] if allowed is None else len(group)):
        favour = chances[rows] / usual
        offered = (
            rates.sum(axis=0)
            if allowed is None
            else allowed.take(np.arange(rows.start, rows.stop), axis=0) @ rates
        )
        own = np.take_along_axis(favour, group[action[rows], None], axis=1)[:, 0]
        propensity[rows] *= own / np.maximum((favour * offered).sum(axis=1), 1e-300)
    if told := _told_by_label(steps, descriptions, columns, np.zeros(len(steps), int)):
        kind = _kinds(columns[:, sorted(told, key=told.__getitem__)[-_CROSSED:]])
        if sum(_told_by_label(steps, descriptions, columns, kind).values()) > _MOST_LEFT:
            return None
        propensity *= _leaning(steps, rate, group, kind)[kind, action]
    return np.minimum(propensity, 1.0)


def _told_by_label(
    steps: Steps, descriptions: Descriptions, columns: Column, kind: Column
) -> dict[int, float]:
    """For each column: the share of its variance within kinds that the label alone clearly tells."""
    rows = np.arange(0, len(steps), 1 + len(steps) // _ROWS)
    action, allowed, x = steps.episodes.action[rows], steps.episodes.allowed, columns[rows]
    kinds = np.eye(kind.max() + 1)[kind[rows]]
    left = x - kinds @ np.linalg.lstsq(kinds, x)[0]
    scale = np.where(left.std(axis=0) > 1e-3, left.std(axis=0), np.inf)
    if allowed is not None:  # What being on offer tells is no choice of the logging policy.
        sums = np.zeros((allowed.shape[1], 1 + x.shape[1]), np.float32)
        counted = np.column_stack([np.ones(len(rows)), left]).astype(np.float32)
        for part in blocks_of_rows(len(rows), allowed.shape[1]):
            sums += allowed[rows[part]].T @ counted[part]
        left -= sums[action, 1:] / np.maximum(sums[action, :1], 1)
    known = np.column_stack([kinds, descriptions.values[action]])
    left -= known @ np.linalg.lstsq(known.T @ known, known.T @ left)[0]
    weight, told = descriptions.counts[action] ** -0.5, {}
    for place, column in enumerate((left / scale).T):
        share, error = OwnEffects(action, weight, column).variance()
        if share > max(4 * error, 0.01):
            told[place] = share
    return told


def _kinds(columns: Column) -> Column:
    """Rows with the same quantile bin of every column are of one kind."""
    levels = np.linspace(0, 1, {1: 9, 2: 5}.get(columns.shape[1], 3))[1:-1]
    kind = np.zeros(len(columns), int)
    for column in columns.T:
        edges = np.append(np.quantile(column, levels), column.min() if _is_flag(column) else [])
        kind = kind * 10 + np.searchsorted(np.unique(edges), column)
    return np.unique(kind, return_inverse=True)[1]


def _is_flag(column: Column) -> bool:
    return bool(((column == column.min()) | (column == column.max())).all())


def _leaning(steps: Steps, rate: Column, group: Column, kind: Column) -> Column:
    """(kinds, labels): rows taken over rows expected, shrunk by empirical Bayes."""
    action, allowed = steps.episodes.action, steps.episodes.allowed
    found, expected = np.zeros((2, kind.max() + 1, len(rate)))
    for number in range(len(found)):
        rows = np.flatnonzero(kind == number)
        found[number] = np.bincount(action[rows], minlength=len(rate))
        usual = rate * (1 if allowed is None else allowed.take(rows, axis=0).sum(axis=0))
        scale = np.bincount(group, found[number]) / np.maximum(np.bincount(group, usual), 1e-300)
        expected[number] = usual * scale[group]
    excess = ((found - expected) ** 2 - found) / np.maximum(expected, 1)
    prior = (expected**2 / np.maximum(expected, 1)).sum() / max(excess.sum(), 1e-9)
    # One less than the count, since the row itself is among those found.
    return np.asarray(np.maximum(found + prior - 1, found) / (expected + prior))
