"""All that is found about one policy on one log, before it is put into words."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from backtrail.evaluation.alternatives import Alternatives, alternatives_to
from backtrail.evaluation.comparison import Comparison, Verdict
from backtrail.evaluation.intervals import Interval
from backtrail.evaluation.limits import JudgedLimit, Limit
from backtrail.evaluation.sensitivity import hidden_cause
from backtrail.evaluation.study import Judged, Study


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
        if self.comparison.verdict == "better" and not all(each.holds for each in self.limits):
            return "unclear"
        return self.comparison.verdict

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
