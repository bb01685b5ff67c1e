"""A column of the action table that was worked out from the log's own rewards, such as a click rate.

What was known before the log can explain how actions truly differ, but not the luck in their mean
rewards. So if the means lie closer to a column's prediction than chance allows, it has seen them.
"""

from collections.abc import Iterator

import numpy as np

from backtrail.audit.finding import Finding, ignoring
from backtrail.audit.measures import critical
from backtrail.audit.sample import AuditSample
from backtrail.episodes import ActionTable, Column
from backtrail.spec import ReadOptions

_FEWEST_ACTIONS = 30
_LEAST_SHARE = 0.04
"""Of the luck. A column that has seen far more rows than the audit does explains only a share."""


def table_knows_rewards(
    sample: AuditSample, table: ActionTable, options: ReadOptions
) -> Iterator[Finding]:
    arm, reward = sample.arm[sample.observed], sample.reward[sample.observed]
    # Ranks, or the luck of a few large rewards would drown the rest.
    reward = np.searchsorted(np.sort(reward), reward) / max(len(reward), 1)
    sums = np.stack([np.bincount(arm, reward**power, len(table)) for power in range(3)])
    for feature in table.features:
        if feature.shape:
            continue
        column = table.columns[feature.name].astype(float)
        used = (sums[0] > 1) & ~np.isnan(column)
        if used.sum() < _FEWEST_ACTIONS:
            continue
        shapes = _shapes(column[used], sums[0, used], feature.kind == "category")
        if shapes is not None and _explains_luck(shapes, sums[:, used], len(table.features)):
            fix = ignoring([feature.name], options)
            message = (
                f"The action table's column {feature.name!r} seems to be worked out from this "
                "log's own rewards: it predicts each action's mean reward more closely than chance "
                "allows. A policy that uses it looks better than it is. Work it out from earlier "
                f"data only, or leave it out with {fix}."
            )
            yield Finding("after_outcome", (feature.name,), message, fix, undermines=True)


def _shapes(column: Column, rows: Column, is_category: bool) -> Column | None:
    """Indicators of a few levels. Of a number: itself and its rate per row, each with its rank."""
    levels, rank = np.unique(column, return_inverse=True)
    if is_category:
        return np.eye(len(levels))[rank] if len(levels) <= 12 else None
    rate = np.unique(column / rows, return_inverse=True)[1]
    shapes = np.column_stack([np.ones(len(column)), column, rank, column / rows, rate])
    return np.asarray(shapes / np.maximum(np.abs(shapes).max(axis=0), 1e-300))


def _explains_luck(shapes: Column, sums: Column, tests: int) -> bool:
    """`sums` are each action's count of rewards, their sum and the sum of their squares."""
    rows, means = sums[0], sums[1] / sums[0]
    within = (sums[2] - rows * means**2) / (rows - 1)
    root, noise = np.sqrt(rows), float(within.mean())
    slopes = np.linalg.lstsq(shapes * root[:, None], means * root)[0]
    # Each of these is 0 or more on average, but for the few slopes that were fitted.
    excess = rows * (means - shapes @ slopes) ** 2 - within
    deficit = -excess.sum() - shapes.shape[1] * noise
    error = max(float(np.linalg.norm(excess - excess.mean())), noise * np.sqrt(2 * len(rows)))
    # A rotation of actions among users can make means alike too, whatever the column.
    explained = rows @ (shapes @ slopes - np.average(means, weights=rows)) ** 2
    least = max(critical(tests) * error, _LEAST_SHARE * noise * len(rows))
    return bool(noise > 1e-9 * means.var() and deficit > least and explained > deficit / 2)
