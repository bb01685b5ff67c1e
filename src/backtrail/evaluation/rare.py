"""Errors of a weighted sum of outcomes that are rare, such as clicks.

Resampling knows only what the sample holds, and the rows that carry the weight may hold no event by
chance. So the spread of all rows is heard too: the more, the fewer events those rows can expect.
"""

import math
from dataclasses import replace

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.intervals import NORMAL, Spread, cubes_and_fourths

_SKEWED = 2.0
_ENOUGH_EVENTS = 10
_MANY_EVENTS = 300


def allowing_for_rare_events(
    spread: Spread, weights: Column, residuals: Column, is_reward: bool
) -> Spread:
    """`spread` is that of a mean whose noise is the sum of `weights * residuals`."""
    if not 0 < spread.error < math.inf or not weights.any() or not (noise := residuals.std()):
        return spread
    centred, size = residuals - residuals.mean(), np.linalg.norm(weights)
    skew, kurtosis = (power / len(centred) for power in cubes_and_fourths(centred / noise))
    events = 1 / (cubes_and_fourths(weights / size)[1] * kurtosis)
    doubt = _ENOUGH_EVENTS / (_ENOUGH_EVENTS + events)
    if abs(skew) < _SKEWED or events > _MANY_EVENTS:
        unseen = doubt * max((noise * size) ** 2 - spread.error**2, 0)
        return replace(spread, error=math.sqrt(spread.error**2 + unseen))
    # The residuals as a Poisson count of equal jumps, with their variance and skew.
    jump, rate = noise * skew, 1 / skew**2
    counts, margins = centred / jump + rate, []
    for direction in (-1, 1):
        pull = direction * jump * weights
        along = pull > 0
        seen = max(float(pull[along] @ counts[along]), 0.0)
        # Only the bound that could make a policy look worse, never better, may assume more.
        bound = _likelihood_margin if direction > 0 and is_reward else _score_margin
        missing = bound(pull[along], seen) if along.any() else 0.0
        others = NORMAL * np.linalg.norm((weights * centred)[~along])
        margins.append(math.hypot(missing, others))
    low, high = spread.bounds(0.025)
    plain = spread.value - low, high - spread.value
    below, above = (
        own + doubt * max(rare - own, 0) for own, rare in zip(plain, margins, strict=True)
    )
    return replace(spread, least=(below, above))


def _score_margin(jumps: Column, seen: float) -> float:
    """Wilson's: how far above `seen` a mean may lie, whose variance grows with it."""
    typical = NORMAL**2 * float(jumps @ jumps / jumps.sum())
    return typical / 2 + math.sqrt(typical**2 / 4 + typical * seen)


def _likelihood_margin(jumps: Column, seen: float) -> float:
    """The same by a likelihood ratio, if events are as common on the heaviest rows as on the rest.

    It knows that a few heavy rows can raise the sum far more than they can lower it.
    """
    sizes, rows = np.unique(np.exp(np.log(jumps).round(1)), return_counts=True)
    corrected = seen + float(jumps.mean()) / 2
    tilts = np.geomspace(1e-3 / sizes.max(), 30 / jumps.mean(), 200)
    kept = np.exp(-tilts[:, None] * sizes)
    rates = corrected / np.maximum(kept @ (rows * sizes), 1e-300)
    deviances = 2 * (rates * ((1 - kept) @ rows) - tilts * corrected)
    return float(np.interp(NORMAL**2, deviances, rates) * (rows @ sizes)) - seen
