"""The rule that turns two policies' estimates into a verdict. docs/explanation/statistics.md states it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from backtrail.audit import Finding
from backtrail.evaluation import checks
from backtrail.evaluation.checks import Check
from backtrail.evaluation.estimating import PolicyValue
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
from backtrail.evaluation.headline import Headline, choose_headline
from backtrail.evaluation.intervals import Estimate, Interval, Spread, effective_size
from backtrail.evaluation.nuisances import Nuisances
from backtrail.evaluation.overlap import ENOUGH
from backtrail.evaluation.terms import Terms
from backtrail.evaluation.uncertainty import Contrast

Verdict = Literal["better", "worse", "unclear"]

_OF_EVERY_MEAN = ("repeat_users", "unused_weight")
"""Findings that spoil even the logger's own mean."""


@dataclass(frozen=True, eq=False)
class Comparison:
    target: PolicyValue
    baseline: PolicyValue
    effect_steps: int | None = None
    findings: Sequence[Finding] = ()

    @property
    def models(self) -> Nuisances:
        return self.target.policy.models

    @property
    def judged(self) -> list[PolicyValue]:
        return [side for side in (self.target, self.baseline) if not side.policy.is_logger]

    @property
    def is_pooled(self) -> bool:
        return any(side.policy.pooled is not None for side in self.judged)

    @property
    def is_exact(self) -> bool:
        """Whether the outcome follows from one action's label, so that it needs no overlap."""
        models = self.models
        return not models.steps.sequential and models.by_label(self.target.outcome) is not None

    @cached_property
    def headline(self) -> Headline:
        return choose_headline(self.models, self.judged, self.effect_steps)

    @cached_property
    def checks(self) -> list[Check]:
        """All that the verdict needs, with causes ahead of their symptoms."""
        models, steps = self.models, self.models.steps
        found = [Check(f.kind, False, f.message) for f in self.findings if f.undermines]
        found += [checks.enough_users(steps), checks.explores(models.behaviour)]
        if steps.silence is not None:
            found.append(checks.endings(steps))
        if steps.episodes.weight is not None and steps.sequential:
            found.append(checks.one_weight_each(steps))
        if models.behaviour.propensity is None:
            return found
        found += [checks.logged_actions(side.policy) for side in self.judged]
        # Hidden effects leave only whole-episode weights, whose poor overlap is then a symptom.
        found += [c for c in self.headline.checks if c.name in ("markov", "effect_steps")]
        for side in self.judged:
            found += [
                checks.overlap(side, self.headline.weighting),
                checks.weights_average_one(side.policy),
            ]
            if (pooled := side.policy.pooled) is not None:
                found.append(checks.neighbours_taken(side.policy.name, pooled))
            if steps.cut:
                found.append(checks.tail(side, self.headline.estimator))
        if models.outcome(self.target.outcome).importance is not None:
            found += [checks.observed(side) for side in (self.target, self.baseline)]
        return list(dict.fromkeys([*found, *self.headline.checks]))

    @cached_property
    def consistency(self) -> Check:
        """No sound estimator may put the gain firmly on the other side of zero."""
        low, high = self.difference.bounds(0.025)
        for name in (NORMALISED, PER_DECISION_NORMALISED, SEQUENTIAL, WEIGHTED):
            if self.reliable(name) and (gain := self.gain(name)) is not None:
                other_low, other_high = gain.spread().bounds(0.005)
                if low > 0 > other_high or high < 0 < other_low:
                    detail = (
                        f"The estimators contradict each other: {LABELS[name].lower()} points the "
                        f"other way from {LABELS[self.headline.estimator].lower()}."
                    )
                    return Check("consistency", False, detail)
        return Check("consistency", True, "No sound estimator points the other way.")

    def reliable(self, estimator: str) -> bool:
        """Whether the estimator's own interval deserves belief."""
        steps = self.models.steps
        if estimator == FITTED or self.models.behaviour.flaw:
            return False
        if any(finding.undermines for finding in self.findings):
            return False
        if estimator == MARGINALISED and steps.sequential:
            tried = [*self.headline.checks, *self.headline.passed_over]
            return all(check.passed for check in tried if check.name != "running_weights")
        sizes = (effective_size(side.policy.weights.final_scaled) for side in self.judged)
        if estimator in (PLAIN, NORMALISED) and min(sizes, default=math.inf) < ENOUGH:
            return False
        return self._weights_last and steps.uncovered_share <= checks.MOST_UNCOVERED

    @cached_property
    def _weights_last(self) -> bool:
        return all(checks.running_weights(side).passed for side in self.judged)

    def gain(self, estimator: str) -> Estimate | None:
        ours, theirs = (side.all_estimates.get(estimator) for side in (self.target, self.baseline))
        return None if ours is None or theirs is None else ours - theirs

    @cached_property
    def _value(self) -> Contrast:
        return Contrast(((1, self.target),), self.headline)

    @cached_property
    def _base(self) -> Contrast:
        return Contrast(((1, self.baseline),), self.headline)

    @cached_property
    def contrast(self) -> Contrast:
        return Contrast(((1, self.target), (-1, self.baseline)), self.headline)

    @property
    def value(self) -> Spread:
        return self._value.spread

    @property
    def base(self) -> Spread:
        return self._base.spread

    @cached_property
    def difference(self) -> Spread:
        spread = self.contrast.spread
        if self.headline.estimator != MARGINALISED:
            return spread
        # Where two sides nearly coincide their noise cancels, and their models' errors do not.
        noise = self.target.estimates[MARGINALISED].error
        return replace(spread, error=math.hypot(spread.error, 0.11 * noise))

    @cached_property
    def terms(self) -> Terms:
        """Of the difference."""
        return self.contrast.terms(self.difference)

    @cached_property
    def value_terms(self) -> Terms:
        return self._value.terms(self.value)

    @cached_property
    def baseline_terms(self) -> Terms:
        return self._base.terms(self.base)

    @cached_property
    def possible(self) -> tuple[float, float]:
        """What no value can pass: 0 if no outcome does, and 1 for a rate."""
        steps, seen = self.models.steps, self.models.outcome(self.target.outcome).seen
        is_rate = not steps.sequential and bool(np.isin(np.abs(seen), (0, 1)).all())
        edge = 1.0 if is_rate else math.inf
        low = 0.0 if (seen >= 0).all() else -edge
        return low, 0.0 if (seen <= 0).all() and low else edge

    def shown(self) -> tuple[Interval, Interval, Interval]:
        """The value, baseline and difference, without the intervals that cannot be trusted."""
        steps, (low, high) = self.models.steps, self.possible
        value, base = (side.interval().within(low, high) for side in (self.value, self.base))
        if not self.withheld or self.is_exact:
            least = low - (math.inf if base.high is None else base.high)
            most = high - (-math.inf if base.low is None else base.low)
            return value, base, self.difference.interval().within(least, most)
        # A guess must at least be possible.
        low, high = steps.value_range(self.target.values.reward)
        ours, theirs = (min(max(side.estimate or 0.0, low), high) for side in (value, base))
        # The logger's own returns need no overlap, so their interval stands unless a tail is in doubt.
        in_doubt = steps.uncovered_share > checks.MOST_UNCOVERED or steps.silence is not None
        in_doubt |= any(f.kind in _OF_EVERY_MEAN and f.undermines for f in self.findings)
        if in_doubt or not self.baseline.policy.is_logger:
            base = Interval(theirs)
        return Interval(ours), base, Interval(ours - theirs)

    @cached_property
    def problems(self) -> list[Check]:
        """What makes the estimate untrustworthy."""
        failed = [check for check in self.checks if not check.passed]
        low, high = self.difference.bounds(0.025)
        # Only a claim can be contradicted, and the other estimators cost time.
        if not failed and (low > 0 or high < 0) and not self.consistency.passed:
            return [self.consistency]
        return failed

    @property
    def withheld(self) -> bool:
        return any(check.withholds for check in self.problems)

    @property
    def verdict(self) -> Verdict:
        low, high = self.difference.bounds(0.025)
        if self.problems or not (low > 0 or high < 0):
            return "unclear"
        return "better" if low > 0 else "worse"
