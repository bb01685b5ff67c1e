"""How far a plan is from each limit, measured as the verdict will measure it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.estimating import Reweighting
from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import Study
from backtrail.learners.limits.plans import Plan, as_decider
from backtrail.learners.rows import CodedRows
from backtrail.policy import Policy
from backtrail.policy.agents import DEFAULT

_MARGIN, _MARGIN_IF_KNOWN = 2.5, 3.5
"""Standard errors by which to aim inside. Two are needed for the verdict to prove a limit, and the
rest allow for its own sample. Where the action alone sets the cost, errors are small and cheap."""


@dataclass(frozen=True, eq=False)
class Spending:
    """Each array has an entry for each limit."""

    plan: Plan
    excess: Column
    """Beyond the limit. Below 0 is inside."""
    error: Column
    margin: Column
    """How far inside it should be."""

    @property
    def worth(self) -> float:
        return sum(share * greedy.worth for share, greedy in self.plan)


@dataclass(frozen=True, eq=False)
class Meter:
    rows: CodedRows
    study: Study
    limits: Sequence[Limit]
    explore: float

    @property
    def is_linear(self) -> bool:
        """Whether a mixture spends the mean of its parts, as it does unless decisions interact."""
        return not self.study.steps.sequential

    def by_label(self, limit: Limit) -> Column | None:
        return self.study.models.by_label(limit.name)

    def __call__(self, plan: Plan) -> Spending:
        policy = self._as_judged(plan)
        excess, error, margin = np.zeros((3, len(self.limits)))
        for place, limit in enumerate(self.limits):
            judged = self.study.limit(policy, limit)
            estimate = judged.terms.estimate()
            excess[place] = limit.sign * (estimate.value - limit.bound)
            tolerance = judged.room.estimate().value + excess[place]
            error[place] = np.nan_to_num(estimate.error, posinf=0)
            is_known = self.is_linear and self.by_label(limit) is not None
            errors = _MARGIN_IF_KNOWN if is_known else _MARGIN
            margin[place] = max(errors * error[place] - tolerance, error[place])
            if self._residuals[place] is not None:
                excess[place] -= limit.sign * self._optimism(plan, self._residuals[place])
        return Spending(plan, excess, error, margin)

    def _as_judged(self, plan: Plan) -> Reweighting | Policy:
        rows = self.rows
        if rows.grid is not None:
            return Policy({DEFAULT: as_decider(plan, rows, self.explore)})
        labels = np.arange(rows.options)
        chances = sum(share * (greedy.taken[:, None] == labels) for share, greedy in plan)
        allowed = np.ones((1, rows.options)) if rows.allowed is None else rows.allowed
        even = allowed / np.maximum(allowed.sum(axis=1, keepdims=True), 1)
        chances = ((1 - self.explore) * chances + self.explore * even)[: self._observations]
        return self.study.choosing("the policy", chances)

    @property
    def _observations(self) -> int:
        return len(self.study.steps.observation_rows)

    @cached_property
    def _residuals(self) -> list[Column | None]:
        """For each limit on a noisy outcome of one step: each row's doubly robust correction."""
        found: list[Column | None] = []
        for limit in self.limits:
            is_noisy = limit.name in self.rows.episodes.outcomes and self.by_label(limit) is None
            if not is_noisy or not self.is_linear or self.rows.grid is not None:
                found.append(None)
                continue
            scores = self.study.scores(limit.name)
            surprise = scores.target - scores.predicted()[np.arange(len(scores)), scores.action]
            found.append(scores.weight / scores.weight.sum() * scores.importance * surprise)
        return found

    def _optimism(self, plan: Plan, residuals: Column | None) -> float:
        """What the estimate owes to the policy having seen these very outcomes."""
        assert residuals is not None
        action, rows = self.rows.action, slice(len(self.rows))
        extra = sum(
            share * (1.0 * (greedy.taken[rows] == action) - (greedy.held_out[rows] == action))
            for share, greedy in plan
        )
        return float((1 - self.explore) * residuals @ extra)
