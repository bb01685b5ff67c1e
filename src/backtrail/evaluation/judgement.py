"""All that is found about one policy on one log, before it is put into words."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtrail.evaluation.alternatives import Alternatives, alternatives_to
from backtrail.evaluation.checks import FEWEST_USERS
from backtrail.evaluation.comparison import Comparison, Verdict
from backtrail.evaluation.intervals import Interval
from backtrail.evaluation.limits import JudgedLimit, Limit
from backtrail.evaluation.pooled_choice import pooled, unpooled
from backtrail.evaluation.sensitivity import hidden_cause
from backtrail.evaluation.study import Judged, Study

_LATEST_SHARES = (0.7, 0.45, 0.2)


@dataclass(frozen=True, eq=False)
class Judgement:
    study: Study
    comparison: Comparison
    """Of the reward."""
    limits: Sequence[JudgedLimit] = ()

    @classmethod
    def of(
        cls, study: Study, comparison: Comparison, limits: Sequence[Limit], logged: Judged
    ) -> "Judgement":
        policy = comparison.target.policy
        return cls(study, comparison, [study.limit(policy, limit, logged) for limit in limits])

    @property
    def verdict(self) -> Verdict:
        kept = all(each.holds for each in self.limits)
        if self.comparison.verdict == "better" and (not kept or self.reversal is not None):
            return "unclear"
        return self.comparison.verdict

    @cached_property
    def reversal(self) -> tuple[float, Interval] | None:
        """The latest share of the log, and the gain there, if a gain has clearly turned into a loss."""
        time, steps = self.study.episodes.time, self.study.steps
        if time is None or self.comparison.verdict != "better":
            return None
        if steps.per_decision and time.dtype.kind != "M":
            return None  # Such numbers may only count a user's rows.
        terms = self.comparison.terms
        for share in _LATEST_SHARES:
            when = time[terms.rows]
            latest = when > np.sort(when)[int((1 - share) * len(when))]
            if latest.sum() >= FEWEST_USERS and terms.spread(latest).bounds(0.005)[1] < 0:
                return float(latest.mean()), terms.mean(latest)
        return None

    @cached_property
    def plain(self) -> Comparison:
        """The comparison without pooling."""
        return unpooled(self.comparison) if self.comparison.is_pooled else self.comparison

    @cached_property
    def pooled(self) -> Comparison | None:
        return self.comparison if self.comparison.is_pooled else pooled(self.comparison)

    @cached_property
    def alternatives(self) -> Alternatives:
        if self.comparison.withheld:
            return Alternatives([])
        return alternatives_to(self.study, self.comparison.target.policy)

    @cached_property
    def outcomes(self) -> dict[str, Comparison]:
        sides = self.comparison.target.policy, self.comparison.baseline.policy
        return {name: self.study.compare(*sides, name) for name in self.study.episodes.outcomes}

    @cached_property
    def hidden_cause(self) -> float | None:
        return hidden_cause(self.comparison)

    def signed(self, interval: Interval) -> Interval:
        """An interval of the reward, in the user's own sign."""
        return -interval if self.study.episodes.minimise else interval
