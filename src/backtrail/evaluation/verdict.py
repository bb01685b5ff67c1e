"""The rule that turns two sides into a verdict. docs/verdict.md states it in words."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from backtrail.evaluation import checks
from backtrail.evaluation.checks import Check
from backtrail.evaluation.estimators import (
    FITTED,
    LABELS,
    MARGINALISED,
    NORMALISED,
    PER_DECISION_NORMALISED,
    PLAIN,
    SEQUENTIAL,
    WEIGHTED,
)
from backtrail.evaluation.intervals import Estimate, Spread, cautious, effective_size
from backtrail.evaluation.overlap import ENOUGH, weights_last
from backtrail.evaluation.study import Side, Study

Verdict = Literal["better", "worse", "unclear"]

_MODEL_ALLOWANCE = 1.1
"""On the marginalised estimate's error: resampling cannot see the product of Q's and the ratio's."""


@dataclass(frozen=True)
class Headline:
    estimator: str
    reason: str
    checks: list[Check]
    """Those that this estimator must pass."""
    passed_over: list[Check]
    """Those that only chose between estimators."""


@dataclass(frozen=True, eq=False)
class Comparison:
    study: Study
    side: Side
    baseline: Side

    @property
    def judged(self) -> list[Side]:
        return [side for side in (self.side, self.baseline) if not side.is_logger]

    @cached_property
    def headline(self) -> Headline:
        study, sides = self.study, self.judged
        if study.behaviour.propensity is None:
            return Headline(FITTED, "Nothing else can be computed without propensities.", [], [])
        if not study.steps.sequential:
            return Headline(SEQUENTIAL, "Each episode is a single decision.", [], [])
        marginal = [
            check
            for side in sides
            for check in (
                checks.markov(side),
                checks.state_ratio(study, side),
                checks.q_function(study, side),
                checks.agreement(side),
            )
        ]
        running = [checks.running_weights(side) for side in sides]
        sound = all(check.passed for check in running)
        if all(check.passed for check in marginal):
            if sound and self._sequential_is_as_tight():
                reason = "It is as precise here as the marginalised estimate, and assumes less."
                return Headline(SEQUENTIAL, reason, running, marginal)
            if sound and any(side.memory.explained > 0.05 for side in sides):
                reason = "Users differ in ways that the features miss, which this estimate allows."
                return Headline(SEQUENTIAL, reason, running, marginal)
            reason = "The features pass as a full account of the state, so it may pool episodes."
            return Headline(MARGINALISED, reason, marginal, running)
        failed = next(check for check in marginal if not check.passed)
        reason = f"The marginalised estimate cannot be trusted. {failed.detail}"
        if sound:
            return Headline(SEQUENTIAL, reason, running, marginal)
        return Headline(WEIGHTED, reason, marginal + running, [])

    def _sequential_is_as_tight(self) -> bool:
        """By the weights alone, so that the choice owes nothing to the rewards."""
        sizes = [
            sum(float((side.row_weights(name) ** 2).sum()) for side in self.judged)
            for name in (SEQUENTIAL, MARGINALISED)
        ]
        return self.study.steps.uncovered_share < 0.01 and sizes[0] <= 1.1 * sizes[1]

    @property
    def weighting(self) -> str:
        """The estimator whose row weights lie behind the headline."""
        return MARGINALISED if self.headline.estimator == MARGINALISED else SEQUENTIAL

    @cached_property
    def checks(self) -> list[Check]:
        """All that the verdict needs."""
        study = self.study
        found = [checks.enough_users(study), checks.explores(study)]
        if study.steps.silence is not None:
            found.append(checks.endings(study))
        if study.behaviour.propensity is None:
            return found
        for side in self.judged:
            found += [
                checks.logged_actions(side),
                checks.overlap(side, self.weighting),
                checks.weights_average_one(study, side),
            ]
            if study.steps.cut:
                found.append(checks.tail(study, side, self.headline.estimator))
        return list(dict.fromkeys([*found, *self.headline.checks, self._consistency()]))

    def reliable(self, estimator: str) -> bool:
        """Whether the estimator's own interval deserves belief."""
        if estimator == FITTED or self.study.behaviour.flaw:
            return False
        if estimator == MARGINALISED and self.study.steps.sequential:
            tried = [*self.headline.checks, *self.headline.passed_over]
            return all(check.passed for check in tried if check.name != "running_weights")
        if estimator in (PLAIN, NORMALISED) and any(
            effective_size(side.weights.final_scaled) < ENOUGH for side in self.judged
        ):
            return False
        return self._weights_last and self.study.steps.uncovered_share <= checks.MOST_UNCOVERED

    @cached_property
    def _weights_last(self) -> bool:
        return all(map(weights_last, self.judged))

    def gain(self, estimator: str) -> Estimate | None:
        if estimator in self.side.estimates and estimator in self.baseline.estimates:
            return self.side.estimates[estimator] - self.baseline.estimates[estimator]
        return None

    def _consistency(self) -> Check:
        """No sound estimator may put the gain firmly on the other side of zero."""
        low, high = self.difference.bounds(0.025)
        for name in (NORMALISED, PER_DECISION_NORMALISED, SEQUENTIAL, WEIGHTED):
            if (gain := self.gain(name)) is not None and self.reliable(name):
                other_low, other_high = gain.spread().bounds(0.005)
                if low > 0 > other_high or high < 0 < other_low:
                    detail = (
                        f"The estimators contradict each other: {LABELS[name].lower()} points the "
                        f"other way from {LABELS[self.headline.estimator].lower()}."
                    )
                    return Check("consistency", False, detail)
        return Check("consistency", True, "No sound estimator points the other way.")

    @cached_property
    def value(self) -> Spread:
        return self._spread([(1, self.side)])

    @cached_property
    def base(self) -> Spread:
        return self._spread([(1, self.baseline)])

    @cached_property
    def difference(self) -> Spread:
        spread = self._spread([(1, self.side), (-1, self.baseline)])
        if self.headline.estimator != MARGINALISED:
            return spread
        # Where two sides nearly coincide their noise cancels, and their models' errors do not.
        return replace(spread, error=math.hypot(spread.error, 0.1 * self.value.error))

    def _spread(self, signed: list[tuple[int, Side]]) -> Spread:
        name, steps = self.headline.estimator, self.study.steps
        if any(name not in side.estimates for _, side in signed):
            name = FITTED
        if signed[0][1].is_logger and not steps.cut:
            return signed[0][1].estimates[SEQUENTIAL].spread()
        estimate = signed[0][1].estimates[name]
        if len(signed) > 1:
            estimate -= signed[1][1].estimates[name]
        if name not in (SEQUENTIAL, MARGINALISED):
            return estimate.spread()
        count, known = len(steps.episodes), steps.known
        weights = np.sum([sign * side.row_weights(name) for sign, side in signed], axis=0) / count
        residuals = signed[0][1].values.residual[known]
        spread = cautious(estimate, weights[known], residuals)
        spread = replace(spread, slack=max(self._slack(side) for _, side in signed))
        suspects = [(sign, side.memory) for sign, side in signed if side.memory.suspect]
        if name != MARGINALISED:
            return spread
        spread = replace(spread, error=_MODEL_ALLOWANCE * spread.error)
        if not suspects:
            return spread
        rival = replace(
            spread,
            value=spread.value + sum(sign * memory.bias for sign, memory in suspects),
            error=math.hypot(spread.error, *(memory.error for _, memory in suspects)),
        )
        return replace(spread, rival=rival)

    def _slack(self, side: Side) -> float:
        """Room for actions that only the model values, for smoothing, and for rounding."""
        steps = self.study.steps
        if not steps.known.any():
            return 0.0
        reward, residual = steps.reward[steps.known], side.values.residual[steps.known]
        decisions = np.abs(side.occupancy).sum() / len(steps.episodes)
        guessed = side.unlogged + 0.002 * side.smoothed
        rounding = 1e-9 * np.abs(reward).max() + 1e-6 * steps.sequential * abs(reward.mean())
        return float(decisions * (guessed * (reward.std() + residual.std()) + rounding))

    @property
    def problems(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def withheld(self) -> bool:
        return any(check.withholds for check in self.problems)

    @property
    def verdict(self) -> Verdict:
        low, high = self.difference.bounds(0.025)
        if self.problems or not (low > 0 or high < 0):
            return "unclear"
        return "better" if low > 0 else "worse"
