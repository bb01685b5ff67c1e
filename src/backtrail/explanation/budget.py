"""Gain against budget: the multi-arm Qini curve (Sverdrup et al. 2024).

Each point is the policy argmax of score - price * cost, at the price that spends that budget. The
policy's scores rank the rows, and held-out scores measure the gain.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.estimating import Reweighting
from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import Study
from backtrail.evaluation.target import TargetPolicy
from backtrail.policy import Policy
from backtrail.policy.baselines import Answers, FixedDistribution
from backtrail.policy.rule import best_labels
from backtrail.spec import DiscreteActions, spell

_POINTS = 11
_MOST_CELLS, _SAMPLE_CELLS = 20_000_000, 60_000


@dataclass(frozen=True, eq=False)
class Budget:
    """What is spent: the cost, or a share of the decisions."""

    name: str
    outcome: str
    is_complement: bool
    """Whether it is the share of all actions but the one in `outcome`."""
    costs: Column
    """Shape (observations, labels)."""

    @classmethod
    def of(cls, study: Study, policy: Reweighting, limits: list[str]) -> "Budget":
        """The cost if there is one; else a limited share; else all but the policy's rarest action."""
        places = np.arange(len(study.steps.observation_rows))
        shares = [limit.name for limit in map(Limit.parse, limits) if limit.label is not None]
        outcome, is_complement = "cost", False
        if "cost" in study.episodes.outcomes:
            name = "cost"
        elif shares:
            outcome, name = shares[0], f"share of {shares[0].partition(':')[2]}"
        else:
            actions = study.episodes.spec.actions
            assert policy.choices is not None and isinstance(actions, DiscreteActions)
            never_logged = np.bincount(study.episodes.action, minlength=actions.size) == 0
            label = spell(
                actions.labels[(policy.choices.by_label.mean(axis=0) + never_logged).argmin()]
            )
            outcome, name, is_complement = (
                f"share:{label}",
                f"share of actions other than {label}",
                True,
            )
        if (table := study.models.by_label(outcome)) is None:
            return cls(name, outcome, False, study.scores(outcome).predicted(places))
        table = 1 - table if is_complement else table
        return cls(name, outcome, is_complement, np.tile(table, (len(places), 1)))

    def spent(self, study: Study, policy: Reweighting) -> float:
        steps = study.steps
        if not steps.sequential and study.models.by_label(self.outcome) is not None:
            assert policy.choices is not None
            spent = (policy.choices.by_label * self.costs).sum(axis=1)[: len(steps)]
            return float(np.average(spent, weights=steps.known * steps.row_weight))
        found = study.limit(policy, Limit("", self.outcome, 1, False, 0.0)).terms.estimate().value
        return 1 - found if self.is_complement else found


def budget_curve(
    study: Study, target: TargetPolicy, comparison: Comparison, limits: list[str]
) -> dict[str, Any] | None:
    """None unless the policy scores each label from the present row alone."""
    steps, policy = study.steps, comparison.target.policy
    if comparison.withheld or not all(
        _has_scores(each, study.episodes) for each in target.policies
    ):
        return None
    if not 1 < study.episodes.spec.actions.size <= _MOST_CELLS / len(steps):
        return None
    budget = Budget.of(study, policy, limits)
    count, allowed = len(budget.costs), steps.episodes.observations_allowed()
    acting = np.zeros(len(study.episodes), int) if target.acting is None else target.acting
    stage = acting[study.episodes.episode_of_row][steps.observation_rows]
    frontiers = {}
    for number in np.unique(stage).tolist():
        own = np.flatnonzero(stage == number)
        scores = _scores(target.policies[number], study.episodes, own)
        is_open = np.ones(scores.shape, bool) if allowed is None else allowed[own]
        frontiers[number] = own, Frontier(scores, budget.costs[own], is_open)
    points: list[dict[str, Any]] = []
    for part in np.linspace(0, 1, _POINTS):
        chances = np.zeros((count, budget.costs.shape[1]), np.float32)
        for own, frontier in frontiers.values():
            chances[own] = frontier.chances(part)
        priced = study.choosing("the policy", chances)
        point = study.compare(priced, comparison.baseline.policy)
        if all(check.passed for check in point.checks):
            gain = point.difference.interval()
            signed = (-gain if study.episodes.minimise else gain).to_dict()
            points.append({"budget": budget.spent(study, priced), "difference": signed})
    if len({point["budget"] for point in points}) < 3:
        return None
    return {
        "name": budget.name,
        "is_share": budget.outcome != "cost",
        "points": sorted(points, key=lambda point: point["budget"]),
        "policy": budget.spent(study, policy),
    }


def _has_scores(policy: Policy, episodes: Episodes) -> bool:
    if len(policy.subpolicies) > 1 or policy.has_memory:
        return False
    subpolicy = policy.subpolicy_for()
    own, logged = subpolicy.coding.actions, episodes.spec.actions
    if not (isinstance(own, DiscreteActions) and isinstance(logged, DiscreteActions)):
        return False
    is_plain = any(isinstance(scorer, Answers | FixedDistribution) for scorer in subpolicy.scorers)
    return not is_plain and set(map(spell, logged.labels)) <= set(map(spell, own.labels))


def _scores(policy: Policy, episodes: Episodes, places: Column) -> Column:
    """Without the prices that it has, for the log's labels."""
    subpolicy, actions = policy.subpolicy_for(), episodes.spec.actions
    columns = {name: column[places] for name, column in episodes.observations().items()}
    coded = subpolicy.coding.encode(columns, len(places), episodes.spec.features)
    outputs = subpolicy.outputs(
        {key: coded[view.column] for key, view in subpolicy.views.items()}, {}, None
    )[0]
    parts = zip(subpolicy.rule.shares, subpolicy.places, strict=True)
    scores = sum(share * outputs[own]["scores"] for share, (own, _) in parts)
    assert isinstance(actions, DiscreteActions) and isinstance(
        subpolicy.coding.actions, DiscreteActions
    )
    labels = [spell(label) for label in subpolicy.coding.actions.labels]
    return np.asarray(scores, float)[:, [labels.index(spell(label)) for label in actions.labels]]


@dataclass(frozen=True, eq=False)
class Frontier:
    """The best choices by these scores at each spend, from the least possible to the most."""

    scores: Column
    costs: Column
    allowed: Column

    def chances(self, part: float) -> Column:
        """That spend this part of the way from the least to the most. Ties are drawn at random."""
        some = slice(None, None, 1 + self.scores.size // _SAMPLE_CELLS)
        few = Frontier(self.scores[some], self.costs[some], self.allowed[some])
        # The price is the tangent of an angle, so that bisection covers all prices of either sign.
        dear, cheap = -np.pi / 2 + 1e-6, np.pi / 2 - 1e-6
        target = (1 - part) * few._spend(cheap) + part * few._spend(dear)
        for _ in range(24):
            middle = (dear + cheap) / 2
            dear, cheap = (middle, cheap) if few._spend(middle) > target else (dear, middle)
        more, less = few._spend(dear), few._spend(cheap)
        share = np.clip((target - less) / (more - less), 0, 1) if more > less else 0.0
        labels = np.arange(self.scores.shape[1])
        taken = [self._best(angle, few._unit)[:, None] == labels for angle in (dear, cheap)]
        return np.asarray(share * taken[0] + (1 - share) * taken[1])

    @cached_property
    def _unit(self) -> float:
        """Of a price."""
        return float(
            (np.ptp(self.scores, axis=1).mean() or 1) / (np.ptp(self.costs, axis=1).mean() or 1)
        )

    def _best(self, angle: float, unit: float) -> Column:
        priced = self.scores - unit * np.tan(angle) * self.costs
        return best_labels(priced, self.allowed)

    def _spend(self, angle: float) -> float:
        return float(self.costs[np.arange(len(self.costs)), self._best(angle, self._unit)].mean())
