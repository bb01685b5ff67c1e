"""How long an open question will take at this traffic, and what more exploration would change."""

import math
from bisect import bisect_left

import numpy as np

from backtrail.evaluation.study import Study
from backtrail.pipeline.layout import Record
from backtrail.pipeline.sequence import Evidence, Tally

MORE_EXPLORATION = 0.1
_MOST_DAYS = 3650


def outlook(evidence: Evidence, study: Study, margin: float, days_per_period: float) -> Record:
    """`gain` is the estimate if that clears the margin, and else the most that the log allows."""
    is_estimate = evidence.mean > margin
    gain = evidence.mean if is_estimate else evidence.interval()["high"] or 0.0

    def days(variance_ratio: float) -> int | None:
        most = int(_MOST_DAYS / days_per_period)
        periods = periods_to_show(evidence, gain, margin, variance_ratio, most)
        return None if periods is None else math.ceil(periods * days_per_period)

    found: Record = {"gain": gain, "is_estimate": is_estimate, "days": days(1), "exploration": None}
    if found["days"] and (ratio := _variance_with_more_exploration(study)):
        loss = -study.compare("uniform").difference.value
        more = {"share": MORE_EXPLORATION, "days": days(ratio), "cost": MORE_EXPLORATION * loss}
        found["exploration"] = more
    return found


def periods_to_show(
    evidence: Evidence, gain: float, margin: float, variance_ratio: float, most: int
) -> int | None:
    """How many more periods like the past ones, with exactly this gain, would open the gate."""
    whole, last = evidence.whole, evidence.tallies[-1].period
    past = last - whole.period + 1

    def suffice(periods: int) -> bool:
        users, weight, _, variance, *bias = (periods / past * value for value in whole.sums)
        more = Tally(
            last + 1,
            whole.users / past,
            users,
            weight,
            gain * weight,
            variance * variance_ratio,
            *bias,
        )
        return evidence.revised(last + 1, [more]).shows_more_than(margin)

    periods = 1 + bisect_left(range(1, most + 1), True, key=suffice)
    return periods if gain > margin and periods <= most else None


def _variance_with_more_exploration(study: Study) -> float | None:
    """Noise goes with the sum, over actions, of the inverse of each one's chance."""
    episodes, chance = study.steps.episodes, study.behaviour.propensity
    if chance is None or episodes.spec.actions.kind != "discrete":
        return None
    actions = (
        episodes.spec.actions.size if episodes.allowed is None else episodes.allowed.sum(axis=1)
    )
    raised = (1 - MORE_EXPLORATION) * chance + MORE_EXPLORATION / np.maximum(actions, 1)
    return float(np.sum(1 / (chance * raised)) / np.sum(1 / chance**2))
