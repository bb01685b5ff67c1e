"""The estimators' formulas, over ragged episodes. Weights stay in log space for as long as they can."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.intervals import Estimate, Resampler
from backtrail.evaluation.steps import Steps

PLAIN, NORMALISED = "importance_sampling", "self_normalised"
PER_DECISION, PER_DECISION_NORMALISED = "per_decision", "per_decision_self_normalised"
FITTED, SEQUENTIAL = "fitted_q", "doubly_robust"
WEIGHTED, MARGINALISED = "weighted_doubly_robust", "marginalised_doubly_robust"
POOLED = "pooled_doubly_robust"

LABELS = {
    PLAIN: "Importance sampling",
    NORMALISED: "Self-normalised importance sampling",
    PER_DECISION: "Per-decision importance sampling",
    PER_DECISION_NORMALISED: "Self-normalised per-decision sampling",
    FITTED: "Fitted Q evaluation",
    SEQUENTIAL: "Doubly robust",
    WEIGHTED: "Weighted doubly robust",
    MARGINALISED: "Marginalised doubly robust",
    POOLED: "Doubly robust, pooled over similar actions",
}


@dataclass(frozen=True, eq=False)
class Values:
    """A policy's fitted values."""

    steps: Steps
    reward: Column
    """The outcome that they are values of, and 0 on rows that are not known."""
    q: Column
    """Of each row's logged action."""
    v: Column
    """Of each observation."""
    penalties: Column | None = None
    """Those of the linear model, over several steps."""

    @classmethod
    def zero(cls, steps: Steps, reward: Column) -> "Values":
        return cls(steps, reward, np.zeros(len(steps)), np.zeros(len(steps.observation_rows)))

    @cached_property
    def start(self) -> Column:
        return np.asarray(self.v[self.steps.episodes.first_rows])

    @cached_property
    def residual(self) -> Column:
        """r + discount * V(s') - Q(s, a) on known rows, and 0 on others."""
        steps = self.steps
        target = self.reward + steps.discount * self.v[steps.following]
        return np.where(steps.known, target - self.q, 0.0)

    @cached_property
    def tail(self) -> Column:
        """What the model adds at each row where the log is cut."""
        steps = self.steps
        after = steps.leaves * steps.discount * self.v[steps.following]
        return np.asarray(after + steps.stub * self.v[: len(steps)])


@dataclass(frozen=True, eq=False)
class Weights:
    """The running products of a policy's probability ratios."""

    steps: Steps
    ratio: Column
    """Policy over logger for each known row, and 1 on others. Pooled ones may be negative."""

    @cached_property
    def logs(self) -> Column:
        with np.errstate(divide="ignore"):
            return self.steps.running_sum(np.log(np.maximum(self.ratio, 0)))

    @cached_property
    def running(self) -> Column:
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(self.logs))

    @cached_property
    def final_logs(self) -> Column:
        return np.asarray(self.logs[self.steps.episodes.last_rows])

    @cached_property
    def final_scaled(self) -> Column:
        """Each whole episode's weight, as a share of the largest."""
        return np.asarray(np.exp(self.final_logs - _finite(self.final_logs.max())))

    @cached_property
    def step_peaks(self) -> Column:
        """By step: the largest log weight, counting those that finished episodes keep."""
        episodes = self.steps.episodes
        peaks = np.full(int(episodes.lengths.max()), -np.inf)
        kept = np.full(len(peaks) + 1, -np.inf)
        np.maximum.at(peaks, episodes.step, self.logs)
        np.maximum.at(kept, episodes.lengths, self.final_logs)
        return _finite(np.maximum(peaks, np.maximum.accumulate(kept)[:-1]))

    @cached_property
    def scaled(self) -> Column:
        """Each row's weight, as a share of its step's largest."""
        return np.asarray(np.exp(self.logs - self.step_peaks[self.steps.episodes.step]))

    def normalisers(self, group: Column, groups: int) -> Column:
        """Weighted sums of `scaled` by (group, step). A finished episode keeps its last weight."""
        episodes, width = self.steps.episodes, len(self.step_peaks)
        kept = np.full(groups * (width + 1), -np.inf)
        alive = self.final_logs > -np.inf
        cells = (group * (width + 1) + episodes.lengths)[alive]
        if (episodes.lengths < width).any():
            np.logaddexp.at(kept, cells, (self.final_logs + np.log(self.steps.weight))[alive])
        kept = np.logaddexp.accumulate(kept.reshape(groups, -1)[:, :-1], axis=1)
        running = _by_group_and_step(self.steps, self.scaled, group, groups)
        return np.asarray(running + np.exp(kept - self.step_peaks))


def weighted_estimates(
    weights: Weights, values: Values, resampler: Resampler
) -> dict[str, Estimate]:
    """The importance-sampling and sequential doubly robust estimates that are defined and finite."""
    steps, group, groups = weights.steps, resampler.group, resampler.groups
    gains = steps.reach * (values.reward + values.tail)
    returns = steps.by_episode(gains)
    corrections = steps.reach * steps.stand_in * values.residual
    with np.errstate(over="ignore", invalid="ignore"):
        found = {
            PLAIN: resampler.mean(np.exp(weights.final_logs) * returns),
            PER_DECISION: resampler.mean(steps.by_episode(weights.running * gains)),
            SEQUENTIAL: resampler.mean(
                doubly_robust_terms(weights.running * steps.reach * steps.stand_in, values)
            ),
        }

    def by_group(terms: Column | float) -> Column:
        return np.bincount(group, steps.weight * terms, groups)[:, None]

    def by_step(terms: Column) -> Column:
        return _by_group_and_step(steps, weights.scaled * terms, group, groups)

    final, normalisers = weights.final_scaled, weights.normalisers(group, groups)
    if final.any():
        found[NORMALISED] = resampler.ratios(by_group(final * returns), by_group(final))
        found[PER_DECISION_NORMALISED] = resampler.ratios(by_step(gains), normalisers)
    found[WEIGHTED] = resampler.ratios(
        np.hstack([by_group(values.start), by_step(corrections)]),
        np.hstack([by_group(1.0), normalisers]),
    )
    return {name: estimate for name, estimate in found.items() if np.isfinite(estimate.value)}


def doubly_robust_terms(row_weights: Column, values: Values) -> Column:
    """V(s0) + the sum of weight * residual, for each episode.

    With running products of ratios as weights, this is the sequential estimator. With one ratio
    times the state's occupancy, it is the marginalised one (Kallus and Uehara 2020).
    """
    return np.asarray(values.start + values.steps.by_episode(row_weights * values.residual))


def _by_group_and_step(steps: Steps, values: Column, group: Column, groups: int) -> Column:
    episodes = steps.episodes
    width = int(episodes.lengths.max())
    cells = group[episodes.episode_of_row] * width + episodes.step
    return np.bincount(cells, steps.row_weight * values, groups * width).reshape(groups, width)


def _finite(logs: Column) -> Column:
    return np.where(np.isfinite(logs), logs, 0.0)
