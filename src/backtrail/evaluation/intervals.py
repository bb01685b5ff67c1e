"""Intervals from resampling whole users, paired between the two sides of a comparison."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri, stdtrit

from backtrail.episodes import Column
from backtrail.evaluation.steps import Steps

DRAWS = 1000
NORMAL = float(ndtri(0.975))
_MOST_NARROWING = 0.15
_GROUPS = 1000
_GROUP_CELLS = 1_000_000


@dataclass(frozen=True)
class Interval:
    """An estimate and its 95% interval. None stands for what the log cannot support.

    Attributes:
        estimate: The best single guess.
        low: The lower end of the interval.
        high: The upper end.
    """

    estimate: float | None = None
    low: float | None = None
    high: float | None = None

    def to_dict(self) -> dict[str, float | None]:
        """The three numbers by name."""
        return {"estimate": self.estimate, "low": self.low, "high": self.high}

    def __neg__(self) -> "Interval":
        return Interval(*(None if x is None else -x for x in (self.estimate, self.high, self.low)))

    def within(self, least: float, most: float) -> "Interval":
        """Cut to what is possible."""
        ends = (self.estimate, self.low, self.high)
        return Interval(*(None if x is None else min(max(x, least), most) for x in ends))

    def __str__(self) -> str:
        if self.estimate is None:
            return "no estimate"
        if self.low is None or self.high is None:
            return f"{figure(self.estimate)} (no interval)"
        if self.high - self.low < 1e-7 * abs(self.estimate):
            return f"{self.estimate:.6g} ({self.low:.6g} to {self.high:.6g})"
        width = max((self.high - self.low) / 2, abs(self.estimate) * 5e-5)
        estimate, low, high = (figure(x, width) for x in (self.estimate, self.low, self.high))
        return f"{estimate} ({low} to {high})"


def figure(value: float, precision: float = 0.0) -> str:
    """A number with the digits that matter, given how precisely it is known."""
    size = precision if precision > 1e-7 * abs(value) else abs(value) / 10
    if not 1e-9 < size < 1e12:
        return f"{value:.3g}"
    return f"{value:z,.{max(0, 1 - math.floor(math.log10(size)))}f}"


@dataclass(frozen=True)
class Spread:
    """What is known of an estimate's error, from which a bound follows at any level."""

    value: float
    error: float
    degrees: float
    skew: float = 0.0
    least: tuple[float, float] = (0.0, 0.0)
    """The least margins of the 95% interval, below and above, for events that were not seen."""
    room: tuple[float, float] = (0.0, 0.0)
    """For bias, added below and above."""
    rival: "Spread | None" = None
    """Another account of the same quantity, which the bounds must allow for too."""

    def bounds(self, alpha: float) -> tuple[float, float]:
        """Each is wrong with a chance of `alpha`."""
        quantile = float(stdtrit(self.degrees, 1 - alpha))
        normal = -float(ndtri(alpha))
        # The Cornish-Fisher term widens the long tail's side in full, and narrows the other a little.
        stretch = self.skew * (2 * normal**2 + 1) / 6
        below, above = (quantile + max(x, x / 2, -_MOST_NARROWING) for x in (-stretch, stretch))
        growth = max(normal / NORMAL, 0) ** 1.5
        low = self.value - max(below * self.error, growth * self.least[0])
        high = self.value + max(above * self.error, growth * self.least[1])
        if self.rival is not None:
            other = self.rival.bounds(alpha)
            low, high = min(low, other[0]), max(high, other[1])
        return low - self.room[0], high + self.room[1]

    def widened(self, below: float, above: float) -> "Spread":
        return replace(self, room=(self.room[0] + below, self.room[1] + above))

    def interval(self) -> Interval:
        low, high = self.bounds(0.025)
        return (
            Interval(self.value, low, high) if math.isfinite(high - low) else Interval(self.value)
        )


@dataclass(frozen=True, eq=False)
class Estimate:
    """A value, and deviations whose squares sum to its variance under resampling.

    Estimates of one kind share their resamples, so their difference is paired.
    """

    value: float
    deviations: Column
    units: int

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.deviations - other.deviations, self.units)

    @cached_property
    def error(self) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            return float(np.sqrt(np.nansum(self.deviations**2))) if self.units > 1 else math.inf

    def spread(self) -> Spread:
        return Spread(self.value, self.error, max(self.units - 1, 1))

    def surprise(self) -> float:
        """How many standard errors the value lies from zero."""
        return abs(self.value) / max(self.error, 1e-300)


class Resampler:
    """Draws users with replacement, the same ones for every estimator."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        longest = int(steps.episodes.lengths.max())
        self.groups = min(steps.units, _GROUPS, max(20, _GROUP_CELLS // longest))
        order = np.random.default_rng([steps.seed, 2]).permutation(steps.units)
        self.group: Column = (order % self.groups)[steps.unit]
        """For each episode. In a large log, users are drawn in random groups, which is as valid."""

    @cached_property
    def counts(self) -> Column:
        """How often each of the draws holds each group."""
        rng = np.random.default_rng([self.steps.seed, 3])
        picks = rng.integers(0, self.groups, (DRAWS, self.groups))
        cells = picks + self.groups * np.arange(DRAWS)[:, None]
        counts = np.bincount(cells.ravel(), minlength=cells.size)
        return counts.reshape(picks.shape).astype(float)

    def mean(self, terms: Column) -> Estimate:
        """The mean of one term per episode. Its spread over all resamples needs no draws."""
        return mean_by_user(terms, self.steps.weight, self.steps.unit)

    def ratios(self, above: Column, below: Column) -> Estimate:
        """The sum over columns of `above / below`, each of shape (groups, columns) and summed first.

        Every draw has its own normalisers. A column with no weight adds nothing, and a draw in
        which the first has none is left out.
        """
        # Late steps of long episodes are discounted to nothing.
        sizes = np.abs(above).sum(axis=0) / np.maximum(below.sum(axis=0), 1e-300)
        width = 1 + int(np.flatnonzero(sizes > 1e-15 * sizes.max()).max(initial=0))
        above, below = above[:, :width], below[:, :width]

        def total(counts: Column) -> Column:
            top, bottom = counts @ above, counts @ below
            sums = (top / np.where(bottom > 0, bottom, np.inf)).sum(axis=1)
            return np.where(bottom[:, 0] > 0, sums, np.nan)

        value = float(total(np.ones((1, self.groups)))[0])
        parts = np.array_split(self.counts, 1 + min(above.shape[1] // 1000, DRAWS - 1))
        draws = np.concatenate([total(part) for part in parts])
        deviations = (draws - value) / math.sqrt(max(np.isfinite(draws).sum(), 1))
        return Estimate(value, deviations, self.steps.units)


def mean_by_user(terms: Column, weight: Column, user: Column) -> Estimate:
    """A weighted mean, with errors clustered by `user`, which counts from 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        value = float(weight @ terms / weight.sum())
        deviations = np.bincount(user, weight * (terms - value)) / weight.sum()
    users = len(deviations)
    return Estimate(value, deviations * math.sqrt(users / max(users - 1, 1)), users)


def effective_size(weights: Column) -> float:
    """How many equal weights would give as precise a mean: (sum w)^2 / sum w^2."""
    largest = np.abs(weights).max(initial=0)
    if not 0 < largest < math.inf:
        return 0.0
    scaled = weights / largest
    return float(scaled.sum() ** 2 / (scaled @ scaled))


def cautious(estimate: Estimate) -> Spread:
    """With the skew of its terms, and fewer degrees of freedom where a few of them dominate."""
    if not 0 < estimate.error < math.inf:
        return estimate.spread()
    skew, peak = cubes_and_fourths(estimate.deviations / estimate.error)
    excess = peak - skew**2 - 1 / estimate.units  # The skew has a correction of its own.
    degrees = min(estimate.units - 1, max(5.0, 2 / max(excess, 1e-12)))
    return Spread(estimate.value, estimate.error, degrees, skew)


def cubes_and_fourths(values: Column) -> tuple[float, float]:
    """The sums of those powers."""
    squares = values * values
    return float(squares @ values), float(squares @ squares)
