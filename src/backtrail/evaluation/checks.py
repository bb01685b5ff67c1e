"""The checks that choose the headline estimator and guard the verdict. None looks at the gain's size."""

from dataclasses import dataclass

import numpy as np

from backtrail.evaluation.estimators import MARGINALISED, SEQUENTIAL
from backtrail.evaluation.fitted_q import feasible
from backtrail.evaluation.overlap import ENOUGH, effective_rows, weights_last
from backtrail.evaluation.study import Side, Study

FEWEST_USERS = 30
MOST_UNLOGGED = 0.05
MOST_UNCOVERED = 0.1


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


def enough_users(study: Study) -> Check:
    units = study.steps.units
    counted = f"{units:,} independent episode{'s' * (units != 1)} or user{'s' * (units != 1)}"
    if units >= FEWEST_USERS:
        return Check("episodes", True, f"The log has {counted}.")
    detail = f"Too few episodes: the log has {counted}, and a verdict needs {FEWEST_USERS}."
    return Check("episodes", False, detail, withholds=units < 10)


def explores(study: Study) -> Check:
    flaw = study.behaviour.flaw
    return Check("exploration", flaw is None, flaw or "The logging policy chose at random.")


def endings(study: Study) -> Check:
    silence = study.steps.silence
    return _check(
        "endings",
        silence is None or silence.settled is not None,
        "The log is long enough to show which users left.",
        "The log is too short to show which users left: hardly any has been silent for all of "
        "--idle, and it does not yet show how soon the others come back.",
    )


def logged_actions(side: Side) -> Check:
    return _check(
        "support",
        side.unlogged <= MOST_UNLOGGED,
        f"The logging policy could take the actions of {side.name}.",
        f"Little overlap: {side.unlogged:.0%} of the choices of {side.name} are actions that the "
        "logging policy never takes there.",
    )


def overlap(side: Side, estimator: str) -> Check:
    size, weights = effective_rows(side, estimator), np.sort(np.abs(side.row_weights(estimator)))
    # Easy steps can lift the effective size while another step hangs on a handful of rows.
    if size >= ENOUGH and (share := weights[-5:].sum() / weights.sum()) > 5.01 / ENOUGH:
        detail = (
            f"Little overlap: five logged decisions carry {share:.0%} of the weight of {side.name}."
        )
        return Check("overlap", False, detail)
    return _check(
        "overlap",
        size >= ENOUGH,
        f"The log is worth {size:,.0f} decisions of {side.name}.",
        f"Little overlap: the log is worth only {size:,.0f} decisions of {side.name} (the "
        f"effective sample size), and a verdict needs {ENOUGH}.",
    )


def weights_average_one(study: Study, side: Side) -> Check:
    """Over all rows, and over those where the policy would find itself."""
    steps, ratio = study.steps, side.weights.ratio
    tolerance = 0.1 if study.behaviour.estimated or side.smoothed else 0.03
    for weight in (steps.known * 1.0, np.maximum(side.occupancy, 0) * steps.known):
        if not weight.any():
            continue
        excess = study.resampler.mean(steps.by_episode(weight * (ratio - 1)))
        mean = float(weight @ ratio / weight.sum())
        if abs(mean - 1) > tolerance and excess.surprise() > 3.5:
            detail = (
                f"The weights of {side.name} average {mean:.3g} instead of 1. Either the "
                "propensities are wrong, or it takes actions that the logging policy never does."
            )
            return Check("weights", False, detail)
    return Check("weights", True, f"The weights of {side.name} average about 1, as they should.")


def markov(side: Side) -> Check:
    return _check(
        "markov",
        not side.memory.fails,
        "Earlier rows say little about an outcome that its own row does not.",
        "Earlier rows predict outcomes beyond what a row's own features do, so the features miss "
        "some state that lasts.",
    )


def state_ratio(study: Study, side: Side) -> Check:
    """A ratio cannot be negative, and on held-out rows it must balance what enters and leaves."""
    steps, occupancy, values = study.steps, side.occupancy, side.values
    negative = -occupancy[occupancy < 0].sum() / max(np.abs(occupancy).sum(), 1e-300)
    level = values.v - values.v.mean()
    flow = level[: len(steps)] - steps.discount * level[steps.following]
    imbalance = study.resampler.mean(
        steps.by_episode(side.row_weights(MARGINALISED) * flow) - level[steps.episodes.first_rows]
    )
    balanced = (
        steps.remaining is not None
        or imbalance.surprise() < 4
        or abs(imbalance.value) <= 0.5 * level.std() + 1e-6 * abs(values.v.mean())
    )
    return _check(
        "state_ratio",
        negative <= 0.2 and balanced and occupancy.any(),
        f"The states that {side.name} leads to are in the log.",
        f"The state ratio fails its check: {side.name} leads to states that the log rarely holds.",
    )


def q_function(study: Study, side: Side) -> Check:
    """Values must be possible, and held-out rows must not call for a large correction."""
    steps, values = study.steps, side.values
    weights = side.row_weights(MARGINALISED)
    correction = study.resampler.mean(steps.by_episode(weights * values.residual))
    noise = np.sqrt(np.abs(side.occupancy) @ values.residual**2 / len(steps.episodes))
    large = abs(correction.value) > max(noise, 0.05 * abs(values.start.mean()))
    return _check(
        "q_function",
        feasible(values) and not (large and correction.surprise() > 4),
        f"The fitted values of {side.name} hold up on held-out episodes.",
        f"The Q-function fails its check: the fitted values of {side.name} do not hold up on "
        "held-out episodes.",
    )


def agreement(side: Side) -> Check:
    """Only where the sequential estimate is sound enough to disagree."""
    agrees = True
    if (
        SEQUENTIAL in side.estimates
        and weights_last(side)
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


def running_weights(side: Side) -> Check:
    return _check(
        "running_weights",
        SEQUENTIAL in side.estimates and weights_last(side),
        f"Enough episodes resemble {side.name} at every step.",
        f"Little overlap: too few logged episodes follow {side.name} for long enough.",
    )


def tail(study: Study, side: Side, estimator: str) -> Check:
    """Past the steps that the log covers, only a Markov model of familiar states may speak."""
    steps = study.steps
    share = steps.uncovered_share
    covered = share <= MOST_UNCOVERED
    if not covered and estimator == MARGINALISED and not study.timed:
        covered = _strange_cuts(study, side) <= 0.05 and side.memory.changing < 0.01
    return _check(
        "tail",
        covered,
        "The log covers what follows the cuts in its episodes.",
        f"The result rests on a modelled tail: {share:.0%} of an episode's discounted steps lie "
        "beyond where the log's episodes are cut off, and the log does not cover them.",
    )


def _strange_cuts(study: Study, side: Side) -> float:
    """The share of the policy's episodes that reach a state outside the range of all logged ones."""
    steps, x = study.steps, study.ranked.values
    if not steps.known.any():
        return 1.0
    logged = x[: len(steps)][steps.known]
    outside = ((x < logged.min(axis=0) - 1e-4) | (x > logged.max(axis=0) + 1e-4)).any(axis=1)
    flow = np.abs(side.row_weights(MARGINALISED)) * steps.discount
    return float(flow @ outside[steps.following] / len(steps.episodes))
