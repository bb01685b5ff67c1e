"""Years of nightly runs without their files. The gate's and the watch's own code decides.

The learner takes the arm with the higher mean in the window, and a day's doubly robust terms use
those means. The checks that can only hold a decision back are left out.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
from scipy.stats import norm

from backtrail.evaluation.terms import Terms
from backtrail.pipeline.cohorts import COHORT, tallies
from backtrail.pipeline.evaluate_step import HELD_OUT_ALPHA
from backtrail.pipeline.sequence import Evidence
from backtrail.pipeline.watch import shown_loss
from benchmarks.rehearsal_project import Trial

WINDOW, STAGES, HELD_OUT = 28, 5, 0.3
PUSHING, COIN = 0.95, 0.5
"""Chances of `push`."""


def sums_by_arm(pushed: np.ndarray, reward: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(pushed, reward, 2), np.bincount(pushed, minlength=2)])


def learned(sums: np.ndarray) -> float:
    waiting, pushing = sums[0] / np.maximum(sums[1], 1)
    return PUSHING if pushing > waiting else 1 - PUSHING


def contrasts(
    pushed: np.ndarray, reward: np.ndarray, chance: float, sums: np.ndarray
) -> np.ndarray:
    """Each user's doubly robust estimate of what `push` adds."""
    means = sums[0] / np.maximum(sums[1], 1)
    weights = np.where(pushed, 1 / chance, -1 / (1 - chance))
    return means[1] - means[0] + weights * (reward - means[1 * pushed])


def with_day(evidence: Evidence, period: int, gains: np.ndarray) -> Evidence:
    users = np.arange(len(gains))
    terms = Terms(gains, np.ones(len(gains)), users, users, {COHORT: np.full(len(gains), period)})
    return evidence.revised(period, tallies(terms))


def gate_by_night(trial: Trial) -> Iterator[Evidence]:
    """The evidence for the challengers over a coin, which stays in charge."""
    window, evidence = deque(maxlen=WINDOW), Evidence(1)
    for period in range(1, len(trial.effects) + 1):
        pushed, reward = trial.day(period, COIN)
        if window:
            judged, chances = slice(None), learned(sum(window))
        else:
            size = trial.users // STAGES
            ends = range(size, trial.users, size)
            stages = [learned(sums_by_arm(pushed[:end], reward[:end])) for end in ends]
            judged, chances = slice(size, None), np.repeat(stages, size)
        window.append(sums_by_arm(pushed, reward))
        gains = (chances - COIN) * contrasts(pushed, reward, COIN, sum(window))[judged]
        yield (evidence := with_day(evidence, period, gains))


def nightly_bounds(trial: Trial, nights: int) -> list[float]:
    return [evidence.lower_bound() for evidence in islice(gate_by_night(trial), nights)]


def night_of_rollback(trial: Trial) -> int | None:
    """A policy that pushes is live from the second day on, and is compared with the coin."""
    window, evidence = deque(maxlen=WINDOW), Evidence(1)
    for period in range(2, len(trial.effects) + 1):
        pushed, reward = trial.day(period, PUSHING)
        window.append(sums_by_arm(pushed, reward))
        gains = (PUSHING - COIN) * contrasts(pushed, reward, PUSHING, sum(window))
        evidence = with_day(evidence, period, gains)
        if shown_loss(evidence, since=2):
            return period
    return None


def held_out_gate_promotes(trial: Trial) -> bool:
    """The gate of projects that hold users out: a test on the window at a fixed level."""
    trained, tested, kept = deque(maxlen=WINDOW), deque(maxlen=WINDOW), int(HELD_OUT * trial.users)
    for period in range(1, len(trial.effects) + 1):
        pushed, reward = trial.day(period, COIN)
        trained.append(sums_by_arm(pushed[kept:], reward[kept:]))
        terms = contrasts(pushed[:kept], reward[:kept], COIN, sum(trained))
        tested.append(np.array([len(terms), terms.sum(), terms @ terms]))
        count, total, squares = sum(tested)
        z = np.sign(learned(sum(trained)) - COIN) * total / np.sqrt(squares - total**2 / count)
        if z > _HELD_OUT_Z:
            return True
    return False


_HELD_OUT_Z = norm.isf(HELD_OUT_ALPHA)


def false_alarms(trial: Trial, seeds: Iterable[int]) -> list[int]:
    """Years with a promotion, with a rollback, and with a promotion by the held-out gate."""
    years = [replace(trial, seed=seed) for seed in seeds]
    return [
        sum(any(evidence.shows_more_than(0) for evidence in gate_by_night(year)) for year in years),
        sum(night_of_rollback(year) is not None for year in years),
        sum(map(held_out_gate_promotes, years)),
    ]
