"""The checks that choose the headline estimator and guard the verdict. None looks at the gain's size."""

from dataclasses import dataclass

import numpy as np

from backtrail.evaluation.behaviour import CERTAIN, Behaviour
from backtrail.evaluation.causes import untried_region
from backtrail.evaluation.estimating import PolicyValue, Reweighting
from backtrail.evaluation.estimators import MARGINALISED, SEQUENTIAL
from backtrail.evaluation.fitted_q import feasible
from backtrail.evaluation.lags import ALL_LAGS, lagged_effects
from backtrail.evaluation.overlap import (
    ENOUGH,
    MOST_TOP_SHARE,
    effective_rows,
    evidence,
    top_share,
    weights_last,
)
from backtrail.evaluation.pooling import Pooled
from backtrail.evaluation.steps import Steps

FEWEST_USERS = 30
MOST_UNLOGGED = 0.05
MOST_UNCOVERED = 0.1
_MOST_UNMATCHED = 0.25


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    """In plain words. That of a failed check becomes a reason."""
    withholds: bool = True
    """Whether failing makes the interval itself untrustworthy."""


def _check(name: str, passed: object, good: str, bad: str) -> Check:
    return Check(name, bool(passed), good if passed else bad)


def enough_users(steps: Steps) -> Check:
    units = steps.units
    counted = f"{units:,} independent episode{'s' * (units != 1)} or user{'s' * (units != 1)}"
    if units >= FEWEST_USERS:
        return Check("episodes", True, f"The log has {counted}.")
    detail = f"Too few episodes: the log has {counted}, and a verdict needs {FEWEST_USERS}."
    return Check("episodes", False, detail, withholds=units < 10)


def explores(behaviour: Behaviour) -> Check:
    if behaviour.flaw is not None:
        return Check("exploration", False, behaviour.flaw)
    if behaviour.estimated:
        return Check("exploration", True, "Rows with like features got different actions.")
    return Check("exploration", True, "The propensities say that actions were drawn at random.")


def one_weight_each(steps: Steps) -> Check:
    episodes = steps.episodes
    assert episodes.weight is not None
    first = episodes.weight[episodes.first_rows][episodes.episode_of_row]
    return _check(
        "sampling",
        np.allclose(episodes.weight, first),
        "Episodes were sampled whole.",
        "The weights differ within episodes, so rows were dropped from them, and their totals "
        "cannot be known. --gamma 0 judges the mean per decision.",
    )


def endings(steps: Steps) -> Check:
    silence = steps.silence
    return _check(
        "endings",
        silence is None or silence.settled is not None,
        "The log is long enough to show which users left.",
        "The log is too short to show which users left: hardly any has been silent for all of "
        "--idle, and it does not yet show how soon the others come back.",
    )


def logged_actions(policy: Reweighting) -> Check:
    share, propensity = policy.unlogged, policy.models.behaviour.propensity
    if share > MOST_UNLOGGED and (pooled := policy.pooled) is not None:
        return Check("support", False, _never_logged(policy.name, pooled))
    if share <= MOST_UNLOGGED or policy.choices is None or propensity is None:
        like = "" if policy.pooled is None else ", or similar ones"
        detail = f"The logging policy could take the actions of {policy.name}{like}."
        return Check("support", True, detail)
    detail = (
        f"Little overlap: {share:.0%} of the choices of {policy.name} are actions that the logging "
        "policy never takes there."
    )
    if ((propensity >= CERTAIN) * (1 - policy.choices.chance)).mean() > share / 2:
        detail += " Its own action was forced there (propensity 1); --allowed can say so."
    return Check("support", False, f"{detail} {_untried(policy, share)}".strip())


def _never_logged(name: str, pooled: Pooled) -> str:
    if pooled.outside >= pooled.passed_over:
        return (
            f"Little overlap: {pooled.outside:.0%} of the choices of {name} are actions that were "
            "never logged, and whose features are missing or unlike those of any logged action."
        )
    return (
        f"Little overlap: {pooled.passed_over:.0%} of the choices of {name} are actions that were "
        "never logged. The logging policy left much of the action table aside, perhaps for reasons "
        "that the table does not show, so the actions that it took cannot stand in for them."
    )


def neighbours_taken(name: str, pooled: Pooled) -> Check:
    return _check(
        "neighbours",
        pooled.unmatched <= _MOST_UNMATCHED,
        f"The logging policy took actions like those of {name}, on the same kinds of row.",
        f"Little overlap: for {pooled.unmatched:.0%} of the choices of {name}, the logging policy "
        "takes not even a similar action on such rows. If only some actions were on offer at a "
        "time, --allowed can say so.",
    )


def _untried(policy: Reweighting, missing: float) -> str:
    """Where the log lacks the policy's actions, if one region holds most of that `missing` share."""
    if policy.choices is None or not policy.models.discrete or missing <= 0:
        return ""
    region = untried_region(policy.models.steps.episodes, policy.choices.chance)
    if region is None or region[0] < missing / 2:
        return ""
    return f"The log never has its action where {region[1]} ({region[0]:.0%} of the rows)."


def observed(side: PolicyValue) -> Check:
    """Weights for being observed average 1, unless some kinds of row never are."""
    policy, steps = side.policy, side.values.steps
    importance = policy.models.outcome(side.outcome).importance
    assert importance is not None
    weights = np.abs(policy.row_weights(MARGINALISED)) * steps.known
    shortfall = policy.models.resampler.mean(steps.by_episode(weights * (1 - importance)))
    share = shortfall.value * len(steps.episodes) / max(weights @ steps.row_weight, 1e-300)
    return _check(
        "observed",
        share < 0.1 or shortfall.surprise() < 3,
        "Rows whose outcome is unknown resemble others whose outcome is known.",
        f"For about {share:.0%} of the decisions of {policy.name}, the outcome is unknown on all "
        "rows like them. If an empty cell means that nothing happened, give --missing-reward zero.",
    )


def overlap(side: PolicyValue, estimator: str) -> Check:
    size, steps = effective_rows(side, estimator), side.values.steps
    if (
        steps.sequential
        and np.count_nonzero(side.policy.weights.ratio[steps.episodes.first_rows]) < 2
    ):
        detail = f"Little overlap: hardly any logged episode begins as {side.policy.name} would."
        return Check("overlap", False, detail)
    # Easy steps can lift the effective size while another step hangs on a handful of rows.
    if size >= ENOUGH and (share := top_share(evidence(side, estimator))) > MOST_TOP_SHARE:
        name = side.policy.name
        detail = f"Little overlap: five logged decisions carry {share:.0%} of the weight of {name}."
        return Check("overlap", False, detail)
    return _check(
        "overlap",
        size >= ENOUGH,
        f"The log is worth {size:,.0f} decisions of {side.policy.name}.",
        f"Little overlap: the log is worth only {size:,.0f} decisions of {side.policy.name} (the "
        f"effective sample size), and a verdict needs {ENOUGH}.",
    )


def weights_average_one(policy: Reweighting) -> Check:
    """Over all rows, and over those where the policy would find itself."""
    models, steps, name = policy.models, policy.models.steps, policy.name
    tolerance = 0.1 if models.behaviour.estimated or policy.smoothed else 0.03
    # Choices that the logger never makes carry no weight, and have their own check.
    lowest = 1 - policy.unlogged
    for weight in (steps.known * 1.0, np.maximum(policy.occupancy, 0) * steps.known):
        if not weight.any():
            continue
        mean = float(np.average(policy.weights.ratio, weights=weight * steps.row_weight))
        expected = min(max(mean, lowest), 1.0)
        excess = steps.by_episode(weight * (policy.weights.ratio - expected))
        if abs(mean - expected) > tolerance and models.resampler.mean(excess).surprise() > 3.5:
            if where := _untried(policy, 1 - mean):
                return Check("support", False, f"Little overlap for {name}. {where}")
            if models.behaviour.estimated or not models.discrete:
                cause = "It takes actions that the logging policy seldom or never takes there."
            else:
                cause = (
                    "Either the propensities are wrong, or it takes actions that are never logged."
                )
            detail = f"The weights of {name} average {mean:.3g} instead of 1. {cause}"
            return Check("weights", False, detail)
    return Check("weights", True, f"The weights of {name} average about 1, as they should.")


def markov(side: PolicyValue) -> Check:
    return _check(
        "markov",
        not side.memory.fails,
        "No effect of an earlier action was found that the features do not show.",
        "Earlier actions predict outcomes beyond what a row's own features do, so the features miss "
        "some effect that lasts.",
    )


def effects_end(side: PolicyValue, effect_steps: int) -> Check:
    """The user's word stands, unless the log contradicts it."""
    near = lagged_effects(side, effect_steps)
    surprise = max(
        side.policy.models.resampler.mean(lagged_effects(side, lags) - near).surprise()
        for lags in (effect_steps + 1, 2 * effect_steps + 4, ALL_LAGS)
    )
    return _check(
        "effect_steps",
        surprise < 3.3,
        f"The log does not contradict --effect-steps {effect_steps}.",
        f"The log contradicts --effect-steps {effect_steps}: actions predict outcomes that come "
        "later than that, beyond what the features show.",
    )


def state_ratio(side: PolicyValue) -> Check:
    """A ratio cannot be negative, and on held-out rows it must balance what enters and leaves."""
    steps, occupancy, values = side.values.steps, side.policy.occupancy, side.values
    negative = -occupancy[occupancy < 0].sum() / max(np.abs(occupancy).sum(), 1e-300)
    level = values.v - values.v.mean()
    flow = level[: len(steps)] - steps.discount * level[steps.following]
    imbalance = side.policy.models.resampler.mean(
        steps.by_episode(side.policy.row_weights(MARGINALISED) * flow)
        - level[steps.episodes.first_rows]
    )
    balanced = (
        steps.remaining is not None
        or imbalance.surprise() < 4
        or abs(imbalance.value) <= 0.5 * level.std() + 1e-6 * abs(values.v.mean())
    )
    return _check(
        "state_ratio",
        negative <= 0.2 and balanced and occupancy.any(),
        f"The states that {side.policy.name} leads to are in the log.",
        f"The state ratio fails its check: {side.policy.name} leads to states that the log rarely holds.",
    )


def q_function(side: PolicyValue) -> Check:
    """Values must be possible, and held-out rows must not call for a large correction."""
    steps, values = side.values.steps, side.values
    weights = side.policy.row_weights(MARGINALISED)
    correction = side.policy.models.resampler.mean(steps.by_episode(weights * values.residual))
    noise = np.sqrt(np.abs(side.policy.occupancy) @ values.residual**2 / len(steps.episodes))
    large = abs(correction.value) > max(noise, 0.05 * abs(values.start.mean()))
    return _check(
        "q_function",
        feasible(values) and not (large and correction.surprise() > 4),
        f"The fitted values of {side.policy.name} hold up on held-out episodes.",
        f"The Q-function fails its check: the fitted values of {side.policy.name} do not hold up on "
        "held-out episodes.",
    )


def agreement(side: PolicyValue) -> Check:
    """Only where the sequential estimate is sound enough to disagree."""
    agrees = True
    if (
        SEQUENTIAL in side.estimates
        and weights_last(side.policy)
        and not side.values.steps.uncovered_share
    ):
        gap = side.estimates[MARGINALISED] - side.estimates[SEQUENTIAL]
        agrees = gap.surprise() < 3.3 or abs(gap.value) < side.estimates[MARGINALISED].error / 2
    return _check(
        "agreement",
        agrees,
        "The sequential doubly robust estimate does not contradict the marginalised one.",
        "The sequential and marginalised doubly robust estimates contradict each other.",
    )


def running_weights(side: PolicyValue) -> Check:
    return _check(
        "running_weights",
        SEQUENTIAL in side.estimates and weights_last(side.policy),
        f"Enough episodes resemble {side.policy.name} at every step.",
        f"Little overlap: too few logged episodes follow {side.policy.name} for long enough.",
    )


def tail(side: PolicyValue, estimator: str) -> Check:
    """Past the steps that the log covers, only a Markov model of familiar states may speak."""
    steps = side.values.steps
    share = steps.uncovered_share
    covered = share <= MOST_UNCOVERED
    if not covered and estimator == MARGINALISED and not side.policy.models.timed:
        covered = _strange_cuts(side) <= 0.05 and side.memory.changing < 0.01
    return _check(
        "tail",
        covered,
        "The log covers what follows the cuts in its episodes.",
        f"The result rests on a modelled tail: {share:.0%} of an episode's discounted steps lie "
        "beyond where the log's episodes are cut off, and the log does not cover them.",
    )


def _strange_cuts(side: PolicyValue) -> float:
    """The share of the policy's episodes that reach a state outside the range of all logged ones."""
    steps, x = side.values.steps, side.policy.models.ranked.values
    if not steps.known.any():
        return 1.0
    logged = x[: len(steps)][steps.known]
    outside = ((x < logged.min(axis=0) - 1e-4) | (x > logged.max(axis=0) + 1e-4)).any(axis=1)
    flow = np.abs(side.policy.row_weights(MARGINALISED)) * steps.discount
    return float(flow @ outside[steps.following] / len(steps.episodes))
