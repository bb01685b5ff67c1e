"""The policies among which prices choose: each row takes argmax of value - sum of price * cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import CodedRows
from backtrail.learners.scorers import Values, scores_at, summed
from backtrail.learners.stack import Stack
from backtrail.policy import Component, Grid, Regression, Subpolicy
from backtrail.policy.rule import best_labels
from backtrail.regression import AdditiveModel
from backtrail.spec import ContinuousActions

_SAMPLE_CELLS, _MOST_PRICES = 200_000, 2000


def sampled(rows: CodedRows) -> slice:
    """The observations at which every option's values are held."""
    return rows.some if rows.has_many_options else slice(None)


@dataclass(frozen=True, eq=False)
class Predicted:
    """A value or a cost of every option."""

    model: Values
    at: Column
    """The model's outputs at the `sampled` observations."""
    held_out: Column
    """Likewise, but for the rows from fits that did not see their users."""

    @classmethod
    def of(cls, rows: CodedRows, fitted: AdditiveModel | Stack | Values) -> "Predicted":
        model = fitted.model if isinstance(fitted, Stack) else fitted
        model = Regression(model) if isinstance(model, AdditiveModel) else model
        at = scores_at(rows, model, sampled(rows))
        if not isinstance(fitted, Stack) or not fitted.held_out:
            return cls(model, at, at)
        return cls(model, at, np.vstack([fitted.predictions, at[len(rows) :]]))


def combined(terms: Sequence[tuple[float, Predicted]]) -> Predicted:
    return Predicted(
        summed((weight, each.model) for weight, each in terms),
        np.asarray(sum(weight * each.at for weight, each in terms)),
        np.asarray(sum(weight * each.held_out for weight, each in terms)),
    )


@dataclass(frozen=True, eq=False)
class Greedy:
    """The policy that takes the highest of values plus offsets."""

    values: Values
    offsets: Values | None
    prices: Column
    taken: Column
    """At the `sampled` observations."""
    held_out: Column
    """What it would take there, had it not learned from that user."""
    worth: float
    """The mean predicted value of what it takes."""

    @property
    def priced(self) -> Values:
        return summed((1, each) for each in filter(None, [self.values, self.offsets]))

    @property
    def tree(self) -> AdditiveModel:
        """Of a policy that is rules."""
        assert isinstance(self.values, Regression)
        return self.values.model


Plan = tuple[tuple[float, Greedy], ...]
"""Greedy policies, and the share of decisions for which each is drawn."""


def as_subpolicy(plan: Plan, rows: CodedRows, explore: float) -> Subpolicy:
    if isinstance(actions := rows.coding.actions, ContinuousActions) and rows.grid is not None:
        parts = [
            Component(Grid.over(greedy.priced, rows.grid, actions), share) for share, greedy in plan
        ]
    else:
        parts = [Component(greedy.values, share, offsets=greedy.offsets) for share, greedy in plan]
    return Subpolicy(rows.coding, tuple(parts), explore)


@dataclass(frozen=True, eq=False)
class Market:
    """Values and costs, from which any prices make a policy. More of a cost is nearer its limit."""

    rows: CodedRows
    values: Predicted
    costs: Sequence[Predicted]
    untried: Predicted
    """1 where the log never tried an option. No price may lead there."""

    def charges(self, prices: Column) -> Predicted:
        return combined([(0, self.untried), *zip(-prices, self.costs, strict=True)])

    def at(self, prices: Column) -> Greedy:
        charges = self.charges(prices)
        spread = np.ptp(self.values.at + charges.at, axis=1).max()
        offsets = combined([(1, charges), (-2 * spread * self.untried.at.any(), self.untried)])
        taken = self.best(self.values.at + offsets.at)
        held_out = self.best(self.values.held_out + offsets.held_out)
        return Greedy(self.values.model, offsets.model, prices, taken, held_out, self.worth(taken))

    def best(self, scores: Column) -> Column:
        allowed = self.rows.allowed
        return best_labels(scores, None if allowed is None else allowed[sampled(self.rows)])

    def worth(self, taken: Column) -> float:
        rows = np.arange(len(weight := self.rows.weight[sampled(self.rows)]))
        return float(np.average(self.values.at[rows, taken[rows]], weights=weight + 1e-100))

    @cached_property
    def stake(self) -> float:
        """How far the best option is usually ahead of the worst."""
        return float(np.ptp(self.values.at, axis=1).mean()) or 1.0

    def price_list(self, limit: int, prices: Column) -> Column:
        """Prices for one limit, from 0 to one at which all rows take their cheapest option.

        They lie between the prices at which rows change their choice, so none of them makes a tie.
        """
        some = slice(None, None, 1 + self.values.at.size // _SAMPLE_CELLS)
        others = [
            (p, each)
            for j, (p, each) in enumerate(zip(prices, self.costs, strict=True))
            if j != limit
        ]
        values = self.values.at[some] - sum(price * each.at[some] for price, each in others)
        costs, rows = self.costs[limit].at[some], np.arange(len(values))
        turns = []
        for anchor in (values.argmax(axis=1), costs.argmin(axis=1)):
            gain, extra = (x - x[rows, anchor][:, None] for x in (values, costs))
            turns.append(gain[gain * extra > 0] / extra[gain * extra > 0])
        edges = np.unique(np.concatenate(turns).astype(np.float32)).astype(float)
        between = (edges[1:] + edges[:-1]) / 2
        highest = 2 * edges[-1] if len(edges) else self.stake / (np.ptp(costs) or 1)
        return np.concatenate([[0], between[:: 1 + len(between) // _MOST_PRICES], [highest]])
