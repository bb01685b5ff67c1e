"""How far a plan is from each limit, measured as the verdict will measure it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.estimating import Reweighting
from backtrail.evaluation.intervals import Estimate, mean_by_user
from backtrail.evaluation.limits import SHARE_TOLERANCE, Limit
from backtrail.evaluation.study import Study
from backtrail.learners.limits.plans import Plan, as_subpolicy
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

    def is_known(self, limit: Limit) -> bool:
        """Whether the actions alone settle what is spent, so that no outcome need be estimated."""
        return self.is_linear and self.by_label(limit) is not None

    def __call__(self, plan: Plan) -> Spending:
        policy = self._as_judged(plan)
        excess, error, margin = np.zeros((3, len(self.limits)))
        for place, limit in enumerate(self.limits):
            estimate, tolerance = self._limited(policy, limit)
            excess[place] = limit.sign * (estimate.value - limit.bound)
            excess[place] -= 3e-7 * abs(limit.bound)  # Chances are rounded to 32 bits.
            if (residuals := self._residuals[place]) is not None:
                excess[place] -= limit.sign * self._optimism(plan, residuals)
            error[place] = np.nan_to_num(estimate.error, posinf=0)
            errors = _MARGIN_IF_KNOWN if self.is_known(limit) else _MARGIN
            margin[place] = max(errors * error[place] - tolerance, error[place])
        return Spending(plan, excess, error, margin)

    def value(self, plan: Plan) -> float:
        """Its estimated reward."""
        return self.study.values(self._as_judged(plan)).estimate().value

    def _limited(self, policy: Reweighting | Policy, limit: Limit) -> tuple[Estimate, float]:
        """The quantity that is held against the limit's bound, and how far it may pass that."""
        steps, level = self.study.steps, limit.bound
        if isinstance(policy, Reweighting) and self.is_known(limit) and steps.known.all():
            # The verdict's own figure, without the checks that take most of its time.
            table = self.by_label(limit)
            assert policy.choices is not None and table is not None
            logged = limit.relative * table[self.rows.action]
            spent = policy.choices.by_label[: len(steps)] @ table - logged
            estimate = mean_by_user(spent, steps.row_weight, self._users)
            level += np.average(logged, weights=steps.row_weight)
        else:
            judged = self.study.limit(policy, limit)
            estimate = judged.terms.estimate()
            level += limit.relative * ((judged.value.estimate or 0) - estimate.value)
        return estimate, SHARE_TOLERANCE * abs(level) * (limit.label is not None)

    @cached_property
    def _users(self) -> Column:
        episodes = self.rows.episodes
        return np.unique(episodes.key_hash, return_inverse=True)[1][episodes.episode_of_row]

    def _as_judged(self, plan: Plan) -> Reweighting | Policy:
        rows = self.rows
        if rows.grid is not None or rows.has_many_options:
            return Policy({DEFAULT: as_subpolicy(plan, rows, self.explore)})
        labels = np.arange(rows.options)
        chances = sum(share * (greedy.taken[:, None] == labels) for share, greedy in plan)
        allowed = np.ones((1, rows.options)) if rows.allowed is None else rows.allowed[:]
        even = allowed / np.maximum(allowed.sum(axis=1, keepdims=True), 1)
        chances = (1 - self.explore) * chances + self.explore * even
        return self.study.choosing("the policy", chances[: len(self.study.steps.observation_rows)])

    @cached_property
    def _residuals(self) -> list[Column | None]:
        """For each limit on a noisy outcome of one step: each row's doubly robust correction."""
        found: list[Column | None] = []
        for limit in self.limits:
            is_noisy = limit.name in self.rows.episodes.outcomes and self.by_label(limit) is None
            is_few = self.rows.grid is None and not self.rows.has_many_options
            if not (is_noisy and self.is_linear and is_few):
                found.append(None)
                continue
            scores = self.study.scores(limit.name)
            surprise = scores.target - scores.predicted()[np.arange(len(scores)), scores.action]
            found.append(scores.weight / scores.weight.sum() * scores.importance * surprise)
        return found

    def _optimism(self, plan: Plan, residuals: Column) -> float:
        """What the estimate owes to the policy having seen these very outcomes."""
        action, rows = self.rows.action, slice(len(self.rows))
        extra = sum(
            share * (1.0 * (greedy.taken[rows] == action) - (greedy.held_out[rows] == action))
            for share, greedy in plan
        )
        return float((1 - self.explore) * residuals @ extra)
