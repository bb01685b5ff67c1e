"""Effects of earlier actions that no feature shows, which the marginalised estimate leaves out.

Whole-episode weights would count them, with a variance that grows exponentially in the length. To
first order, each action's weight less 1 multiplies the later residuals instead (Farias et al. 2022).
"""

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.estimating import PolicyValue
from backtrail.evaluation.steps import Steps, fading_sums

SHORT = 8
"""Episodes of up to this many steps, on average, are short enough to test for such effects."""
ALL_LAGS = 10**9


def are_long(steps: Steps) -> bool:
    mass = steps.reach * steps.stand_in * steps.row_weight
    mean_lag = mass @ steps.episodes.step / max(mass.sum(), 1e-300)
    return bool(max(steps.mean_length, mean_lag) > SHORT + 1e-6)


def assigned_once(steps: Steps, ratio: Column) -> bool:
    """Whether each episode kept its first action, as in a test that is randomised by user."""
    episodes, later = steps.episodes, np.flatnonzero(steps.episodes.step > 0)
    kept = episodes.action[later] == episodes.action[later - 1]
    return bool(len(later) and kept.mean() > 0.99 and ratio.std() > 0.1)


def lagged_effects(value: PolicyValue, lags: int) -> Column:
    """For each episode: what its actions add to the residuals of the next `lags` steps."""
    steps, ratio = value.values.steps, value.policy.weights.ratio
    if value.policy.is_logger or not lags:
        return np.zeros(len(steps.episodes))
    mass = _mass(value)
    later = _sum_ahead(steps, mass * ratio * value.values.residual, lags)
    return steps.by_episode((ratio - 1) * (later - _foreseen(value, later, mass, lags)))


def compounded_effects(value: PolicyValue, lags: int) -> Column:
    """The same with the product of the last `lags` weights, which is exact however actions combine."""
    steps, weights = value.values.steps, value.policy.weights
    product = np.ones(len(steps))
    for lag in range(1, min(lags, int(steps.episodes.step.max())) + 1):
        product *= np.where(steps.episodes.step >= lag, np.roll(weights.ratio, lag), 1.0)
    return steps.by_episode(_mass(value) * weights.ratio * (product - 1) * value.values.residual)


def _mass(value: PolicyValue) -> Column:
    """Each row's discounted share of an episode. Logged steps also stand for a modelled tail."""
    steps = value.values.steps
    return np.asarray(steps.reach * steps.stand_in / max(1 - steps.uncovered_share, 0.05))


def _sum_ahead(steps: Steps, values: Column, lags: int) -> Column:
    episodes, total = steps.episodes, np.cumsum(values)
    last = np.minimum(np.arange(len(steps)) + lags, episodes.last_rows[episodes.episode_of_row])
    return np.asarray(total[last] - total)


def _foreseen(value: PolicyValue, later: Column, mass: Column, lags: int) -> Column:
    """What earlier residuals say of the later ones, such as a user's level. No action caused it."""
    steps, step = value.values.steps, value.values.steps.episodes.step
    ahead = (steps.by_step(_sum_ahead(steps, mass, lags)) / np.bincount(step))[step]
    residual = value.values.residual[:, None]
    total, recent = (fading_sums(steps.episodes, residual, d)[: len(steps), 0] for d in (1, 0.6))
    level = [ahead * total / (step + prior) for prior in (1, 10)]
    x = np.column_stack([*level, np.minimum(ahead, 2) * recent])
    return np.asarray(x @ np.linalg.lstsq(x, later)[0])
