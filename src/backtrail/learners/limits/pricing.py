"""The search for prices: one at a time by interpolation, then a linear programme over all it tried."""

from dataclasses import dataclass, field

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.limits.plans import Market
from backtrail.learners.limits.spending import Meter, Spending

_STEPS, _SWEEPS, _COLUMNS = 12, 5, 12
_NEAR_ENOUGH = 0.015
"""A policy that leaves nothing to chance may fall short of the best mixture by this share."""
_ROUNDING, _PROHIBITIVE = 1e-6, 50
_FINE = 1e4
"""For passing a limit by its whole range, as a multiple of what is at stake."""


@dataclass(frozen=True)
class Mixture:
    shares: Column
    """Of each spending that was tried."""
    prices: Column
    """What a unit more of each limit would be worth."""
    shortfall: Column


@dataclass(eq=False)
class Pricing:
    market: Market
    meter: Meter
    tried: list[Spending] = field(default_factory=list)
    """Each of one greedy policy."""

    def __post_init__(self) -> None:
        count = len(self.meter.limits)
        self.prices = np.zeros(count)
        self.caps = np.full(count, np.inf)
        """On margins, where no policy is as far inside as they ask."""

    def measure(self, prices: Column) -> Spending:
        for spending in self.tried:
            if np.array_equal(spending.plan[0][1].prices, prices):
                return spending
        self.tried.append(self.meter(((1.0, self.market.at(prices.copy())),)))
        return self.tried[-1]

    def gap(self, spending: Spending) -> Column:
        """Beyond the aim. Nothing above 0 will do."""
        return np.asarray(spending.excess + np.minimum(spending.margin, self.caps))

    def is_inside(self, spending: Spending) -> bool:
        return bool((self.gap(spending) <= _ROUNDING * self.ranges).all())

    @property
    def ranges(self) -> Column:
        """Of each limited quantity."""
        excesses = np.array([spending.excess for spending in self.tried])
        least = 1e-3 * np.abs(excesses).max(axis=0) + 1e-100
        return np.asarray(np.maximum(np.ptp(excesses, axis=0), least))

    def _is_settled(self, limit: int, spending: Spending) -> bool:
        """Inside, and either free of charge or as near the aim as is worth the search."""
        gap, price = self.gap(spending)[limit], spending.plan[0][1].prices[limit]
        near = max(0.4 * spending.error[limit], 0.002 * self.ranges[limit])
        return bool(gap <= _ROUNDING * self.ranges[limit] and (not price or gap >= -near))

    def search(self) -> Spending | None:
        """A greedy policy at which every price is right, if one is found."""
        limits = range(len(self.prices))
        for _ in range(_SWEEPS if len(limits) > 1 else 1):
            before = self.prices.copy()
            for limit in limits:
                if not self._is_settled(limit, self.measure(self.prices)):
                    self._set_price(limit)
            if all(self._is_settled(limit, self.measure(self.prices)) for limit in limits):
                return self.measure(self.prices)
            if np.array_equal(before, self.prices):
                break
        return None

    def _set_price(self, limit: int) -> None:
        """The lowest price on the list that brings this limit inside, with the others as they are."""
        listed = self.market.price_list(limit, self.prices)

        def at(place: int) -> Spending:
            self.prices[limit] = listed[place]
            return self.measure(self.prices)

        low, high = 0, len(listed) - 1
        if self._is_settled(limit, at(low)):
            return
        safest = at(high)
        if safest.margin[limit] > -0.9 * safest.excess[limit]:
            self.caps[limit] = max(-safest.excess[limit] / 2, 0)
        if safest.excess[limit] >= -_ROUNDING * self.ranges[limit]:
            # There is no room at all, so rows that gain more than any logged one must not slip by.
            self.caps[limit], self.prices[limit] = 0, _PROHIBITIVE * listed[high]
            return
        above, below = self.gap(at(low))[limit], self.gap(safest)[limit]
        for _ in range(_STEPS):
            if high - low < 2 or above <= 0 or below > 0:
                break
            place = int(np.clip(low + (high - low) * above / (above - below), low + 1, high - 1))
            if self._is_settled(limit, spending := at(place)):
                return
            # Halving the far end's gap keeps the interpolation from creeping (the Illinois rule).
            if (gap := self.gap(spending)[limit]) > 0:
                low, above, below = place, gap, below / 2
            else:
                high, above, below = place, above / 2, gap
        at(low if above <= 0 else high)

    def mixture(self, gaps: Column | None = None) -> Mixture:
        """The best mixture of all that was tried, or the one that passes the limits least."""
        from scipy.optimize import linprog

        gaps = np.array([self.gap(each) for each in self.tried]) if gaps is None else gaps
        worth = np.array([each.worth for each in self.tried])
        ranges, stake, limits = self.ranges, self.market.stake, len(self.prices)
        found = linprog(
            np.append((worth.max() - worth) / stake, np.full(limits, _FINE)),
            A_ub=np.hstack([(gaps / ranges).T, -np.eye(limits)]),
            b_ub=np.zeros(limits),
            A_eq=[np.append(np.ones(len(worth)), np.zeros(limits))],
            b_eq=[1],
        )
        shares, shortfall = np.split(found.x, [len(worth)])
        prices = -found.ineqlin.marginals * stake / ranges
        return Mixture(shares, prices, np.where(shortfall > _ROUNDING, shortfall * ranges, 0))

    def explore_mixtures(self) -> None:
        """Column generation: try the policy that the best mixture's own prices ask for."""
        nudge = 1 + 1e-3 * np.cos(1 + np.arange(len(self.prices)))  # Off the ties that they make.
        for _ in range(_COLUMNS if len(self.prices) > 1 else 0):
            count = len(self.tried)
            self.measure(np.maximum(self.mixture().prices, 0) * nudge)
            if len(self.tried) == count:
                break

    def nearly_as_good(self, mixture: Mixture, within: float = _NEAR_ENOUGH) -> Spending | None:
        """A greedy policy inside the limits that is worth about as much as the mixture."""
        worth = np.array([each.worth for each in self.tried])
        needed = mixture.shares @ worth - within * (mixture.shares @ worth - worth.min())
        inside = [each for each in self.tried if self.is_inside(each) and each.worth >= needed]
        return max(inside, key=lambda each: each.worth, default=None)

    def mixed(self) -> Spending:
        """The best mixture, measured. Where decisions interact, it is corrected by what that shows."""
        gaps, shift = np.array([self.gap(each) for each in self.tried]), 0.0
        for _ in range(1 if self.meter.is_linear else 3):
            shares = self.mixture(gaps + shift).shares
            shares = np.where(shares > 1e-7, shares, 0)
            parts = zip(shares / shares.sum(), self.tried, strict=True)
            spending = self.meter(tuple((float(s), each.plan[0][1]) for s, each in parts if s))
            shift = self.gap(spending) - shares @ gaps
        return spending

    def _neighbours(self) -> "Pricing":
        """With only the two policies next to the limit. Over several steps, others' worth misleads."""
        by_price = sorted(self.tried, key=lambda each: each.plan[0][1].prices[0])
        inside = next(
            (at for at, each in enumerate(by_price) if self.is_inside(each)), len(by_price)
        )
        near = Pricing(self.market, self.meter, by_price[max(inside - 1, 0) : inside + 1])
        near.caps = self.caps
        return near

    def solve(self) -> Spending:
        if (found := self.search()) is not None:
            return found
        self.explore_mixtures()
        if not self.meter.is_linear and len(self.prices) == 1:
            return self._neighbours().mixed()
        return self.nearly_as_good(self.mixture()) or self.mixed()
