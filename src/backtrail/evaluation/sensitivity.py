"""How strong a cause that the log lacks must be to undo a verdict on estimated propensities.

If it multiplies the odds of an action by at most some factor, each row's outcome under the actions
not taken is worse by at most a quantile loss (Dorn, Guo and Kallus 2024).
"""

import numpy as np
from scipy.optimize import brentq

from backtrail.episodes import Column
from backtrail.evaluation.comparison import Comparison

MOST = 100.0
_STRATUM_ROWS = 200
_MOST_STRATA = 20


def hidden_cause(comparison: Comparison) -> float | None:
    """The odds factor at which the interval reaches zero. None where the bound says nothing."""
    models, steps = comparison.models, comparison.models.steps
    behaviour = models.behaviour
    if not behaviour.estimated or behaviour.propensity is None or steps.sequential:
        return None
    if comparison.verdict == "unclear":
        return 1.0
    sign = 1 if comparison.verdict == "better" else -1
    margin = min(abs(end) for end in comparison.difference.bounds(0.025))
    # A density's row stands for all other actions; a label's only for the share that did not take it.
    unseen = np.maximum(1 - behaviour.propensity, 0) if models.discrete else 1.0
    exposure = sum(
        side_sign * side.policy.weights.ratio
        for side_sign, side in ((sign, comparison.target), (-sign, comparison.baseline))
        if not side.policy.is_logger
    )
    exposure = exposure * unseen * behaviour.blank * steps.known * steps.row_weight
    values = comparison.target.values
    strata = _strata(np.flatnonzero(exposure), values.q)
    # The outcome itself, where it has few values, is bounded more tightly than its residual.
    few_values = len(np.unique(values.reward[:1000])) <= 10
    outcome = np.sign(exposure) * (values.reward if few_values else values.residual)

    def room(odds: float) -> float:
        loss = sum(_quantile_loss(outcome[rows], np.abs(exposure[rows]), odds) for rows in strata)
        return margin - (odds - 1 / odds) * loss / len(steps.episodes)

    return MOST if room(MOST) > 0 else float(brentq(room, 1, MOST, rtol=1e-3))


def _strata(rows: Column, predicted: Column) -> list[Column]:
    count = int(np.clip(len(rows) // _STRATUM_ROWS, 1, _MOST_STRATA))
    return np.array_split(rows[np.argsort(predicted[rows], kind="stable")], count)


def _quantile_loss(outcome: Column, weight: Column, odds: float) -> float:
    if not len(outcome):
        return 0.0
    level = 1 / (1 + odds)
    gap = outcome - np.quantile(outcome, level, weights=weight, method="inverted_cdf")
    return float(weight @ np.maximum(level * gap, (level - 1) * gap))
