"""Under true propensities, nothing known before a decision predicts its action better than they do.

So among any rows picked by such knowledge, the weights 1{action = k} / propensity average 1 where k
is possible and 0 where it is not. More than 1 is never right. Only that side is tested, so that
forced and forbidden actions raise no alarm.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from backtrail.audit.measures import commonest_arms, critical, ratio, z_by_user
from backtrail.audit.sample import AuditSample, Variable
from backtrail.episodes import Column

_SLACK = 1.02
"""Propensities are often rounded, as 0.33 is."""
_MOST_ARMS, _MOST_TRENDS = 100, 24
_WORTH_CHECKING = 2.5
"""A z by row below this raises no alarm, so its error by user is not worked out."""


@dataclass(frozen=True)
class Imbalance:
    """An arm that was taken more often on some rows than the propensities allow."""

    z: float
    arm: int = 0
    excess: float = 1.0
    """How many times as often."""


@dataclass(frozen=True, eq=False)
class Balance:
    sample: AuditSample
    """Every row has a chance. One that is infinite counts for no arm."""

    @classmethod
    def of(cls, sample: AuditSample) -> "Balance":
        """Over the rows that have a chance, unless the action decides which rows those are."""
        known = ~np.isnan(sample.chance)
        balance = cls(sample.take(known))
        if known.all() or balance.holds():
            return balance
        return cls(replace(sample, chance=np.where(known, sample.chance, np.inf)))

    def with_chance(self, chance: Column) -> "Balance":
        return Balance(replace(self.sample, chance=chance))

    @cached_property
    def arms(self) -> Column:
        return commonest_arms(self.sample.arm, _MOST_ARMS)

    @cached_property
    def _place(self) -> Column:
        """Each row's arm as a position in `arms`, or one past their end."""
        places = np.full(self.sample.arms, len(self.arms))
        places[self.arms] = np.arange(len(self.arms))
        return np.asarray(places[self.sample.arm])

    @cached_property
    def _inverse(self) -> Column:
        return np.asarray(1 / np.maximum(self.sample.chance, 1e-12))

    @cached_property
    def _row_terms(self) -> tuple[Column, Column, Column]:
        """What taking an arm adds to its sum of weights, and to two estimates of that sum's variance."""
        weight, inverse = self.sample.weight, self._inverse
        scale = weight**2 * inverse
        return weight * inverse, scale * (inverse - 2 * _SLACK), scale * (inverse - 1)

    def overall(self) -> Imbalance:
        return self.within(Variable("", np.zeros(len(self.sample))))

    def holds(self) -> bool:
        """Whether the chances fit the actions over all rows together."""
        return self.overall().z < critical(len(self.arms)) and self.miscalibration() < critical(2)

    def within(self, variable: Variable) -> Imbalance:
        """The worst excess at any level of the variable, or on either side of any threshold."""
        levels, weight, width = variable.levels, self.sample.weight, len(self.arms) + 1
        sets = _sets_of_levels(variable)
        count = sets.shape[1]
        taken, squares, implied = (
            sets @ np.bincount(levels * width + self._place, x, count * width).reshape(count, width)
            for x in self._row_terms
        )
        rows, row_squares = (sets @ np.bincount(levels, x, count) for x in (weight, weight**2))
        # Where a rare other action happens to be absent, only the chances show the true variance.
        variance = np.maximum(squares + _SLACK**2 * row_squares[:, None], implied).clip(0)
        z = ratio(taken - _SLACK * rows[:, None], np.sqrt(variance))[:, :-1]
        worst, place = np.unravel_index(z.argmax(), z.shape)
        if z[worst, place] < _WORTH_CHECKING:
            return Imbalance(float(z[worst, place]))
        terms = sets[worst, levels] * weight * ((self._place == place) * self._inverse - _SLACK)
        least = min(float(z[worst, place]), z_by_user(terms, self.sample.user))
        return Imbalance(least, int(self.arms[place]), float(taken[worst, place] / rows[worst]))

    @cached_property
    def chances(self) -> Column | None:
        """The chance of each of `arms` on every row, where the logged one implies them all."""
        sample = self.sample
        if sample.spec.actions.kind != "discrete" or np.isinf(sample.chance).any():
            return None
        if sample.arms == 2:
            taken = sample.arm[:, None] == self.arms
            return np.where(taken, sample.chance[:, None], 1 - sample.chance[:, None])
        allowed, rows = sample.allowed, np.arange(len(sample))
        choices = np.full(len(rows), sample.arms) if allowed is None else allowed.sum(axis=1)
        even = 1 / np.maximum(choices, 1)
        if not np.allclose(sample.chance, even, rtol=_SLACK - 1):
            return None
        if allowed is None:
            return np.broadcast_to(even[:, None], (len(rows), len(self.arms)))
        return np.stack([even * allowed[rows, np.full(len(rows), k)] for k in self.arms], axis=1)

    @cached_property
    def _surprises(self) -> tuple[Column, Column] | None:
        """Taken less expected for each row and arm, and the variance of that."""
        if (chances := self.chances) is None:
            return None
        arms = slice(_MOST_TRENDS)  # Only the commonest have the rows to show a trend.
        taken, weight = self.sample.arm[:, None] == self.arms[arms], self.sample.weight[:, None]
        chances = chances[:, arms]
        surprise = weight * (taken - chances)
        # A few rare actions must not pass for evidence, and nor must their absence.
        return surprise, np.stack([surprise**2, weight**2 * chances * (1 - chances)])

    def trend(self, values: Column) -> float:
        """The largest z of a linear trend of any arm in the values. It needs all `chances`."""
        if self._surprises is None:
            return 0.0
        surprise, variances = self._surprises
        centred = values - values.mean()
        sums = centred @ surprise
        z = ratio(np.abs(sums), np.sqrt((centred**2 @ variances).max(axis=0)))
        arm = int(z.argmax())
        if z[arm] < _WORTH_CHECKING:
            return float(z[arm])
        terms = np.sign(sums[arm]) * centred * surprise[:, arm]
        return min(float(z[arm]), z_by_user(terms, self.sample.user))

    def strength(self, variable: Variable, among: int = 1) -> float:
        """The evidence against one of several variables, as a multiple of what an alarm needs."""
        tests = len(self.arms) * len(_sets_of_levels(variable))
        strength = self.within(variable).z / critical(among * tests)
        if variable.kind != "category":
            sides = 2 if len(self.arms) == 2 else 2 * len(self.arms)
            strength = max(strength, self.trend(variable.levels) / critical(among * sides))
        return strength

    def miscalibration(self) -> float:
        """With two actions, the z of rows taking the likelier action more or less often than stated."""
        if self.sample.arms != 2 or self.chances is None or self.chances[:, 0].std() < 0.015:
            return 0.0
        return self.trend(self.chances[:, 0])


def _sets_of_levels(variable: Variable) -> Column:
    """Which levels each tested set of rows holds: shape (sets, levels)."""
    count = int(variable.levels.max()) + 1
    each = np.eye(count)
    if variable.kind == "category" or count < 4:
        return each
    above = np.triu(np.ones((count, count)))[1:-1]
    return np.vstack([each, above, (above[0] - above)[2:]])
