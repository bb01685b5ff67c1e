"""Whether a comparison pools similar actions, and how far. The choice never looks at the gain."""

import math
from dataclasses import replace

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.checks import MOST_UNLOGGED
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.estimating import PolicyValue
from backtrail.evaluation.intervals import NORMAL, effective_size
from backtrail.evaluation.overlap import ENOUGH, MOST_TOP_SHARE, top_share

_OWN_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)
_PREFERENCE = 1.5
"""How many times as wide the plain interval may be and still lead, since it assumes less."""


def leading(plain: Comparison) -> Comparison:
    """The pooled comparison if it is much the more precise, and else the plain one."""
    other = pooled(plain)
    if other is None:
        return plain
    width = _half_width(plain)
    # Over several steps, the noise of plain weights compounds beyond what one decision shows.
    preference = 1.0 if plain.models.steps.sequential else _PREFERENCE
    return plain if width < math.inf and width <= preference * _half_width(other) else other


def pooled(plain: Comparison) -> Comparison | None:
    """With the share of own rows that gives the narrowest interval, its room for bias included."""
    if plain.is_exact or not plain.judged or plain.target.policy.pooler is None:
        return None
    options = (
        replace(plain, target=_pooled(plain.target, share), baseline=_pooled(plain.baseline, share))
        for share in _OWN_SHARES
    )
    return min(options, key=lambda each: (_half_width(each), -_rows(each)))


def unpooled(comparison: Comparison) -> Comparison:
    target, baseline = (
        replace(side, policy=side.policy.plain) for side in (comparison.target, comparison.baseline)
    )
    return replace(comparison, target=target, baseline=baseline)


def _pooled(side: PolicyValue, own_share: float) -> PolicyValue:
    return replace(side, policy=side.policy.pooling(own_share))


def _weights(side: PolicyValue) -> Column:
    steps = side.values.steps
    weight = steps.known * steps.row_weight
    return np.asarray(side.policy.weights.ratio * weight / weight.sum())


def _rows(comparison: Comparison) -> float:
    return min(effective_size(_weights(side)) for side in comparison.judged)


def _half_width(comparison: Comparison) -> float:
    """For one decision, roughly. It is infinite where the checks of overlap would fail."""
    values = comparison.target.values
    noise, room = float(values.residual[values.steps.known].std()), 0.0
    for side in comparison.judged:
        weights, unlogged = _weights(side), side.policy.unlogged
        is_off = abs(weights.sum() - 1) > max(0.1, 3 * float(np.linalg.norm(weights)))
        is_thin = effective_size(weights) < ENOUGH or top_share(weights) > MOST_TOP_SHARE
        if is_thin or (side.policy.pooled is None and (is_off or unlogged > MOST_UNLOGGED)):
            return math.inf
        room += 2 * noise * unlogged + side.room_for_pooling
    difference = _weights(comparison.target) - _weights(comparison.baseline)
    slopes = (side.error_of_own_slopes for side in comparison.judged)
    return NORMAL * math.hypot(noise * float(np.linalg.norm(difference)), *slopes) + room
