"""Confidence sequences over periods: bounds that hold however often one looks.

Each period starts a sequence of its own (the one-sided normal mixture of Robbins 1970, with the
estimated variance of Waudby-Smith et al. 2024), and has a share of the error. The shares of all
periods add up to 1, so neither a new rival nor a new start costs anything more, and a long past
cannot hide what the latest periods show.
"""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import lambertw, log_ndtr

from backtrail.episodes import Column

ALPHA = 0.05
"""The chance of any false promotion in a project's life, and that of any false rollback."""
FEWEST_USERS = 30
_STARTS_KEPT = 60
_TIGHTEST_AFTER = 7
"""Periods as large as a sequence's first."""
_RHO_SQUARED = float(-lambertw(-((ALPHA / 10) ** 2) / math.e, -1).real - 1) / _TIGHTEST_AFTER


class Tally(NamedTuple):
    """What one period, or several in a row, show of a gain. The gain is `total / weight`."""

    period: int
    first_users: float
    """The first period, and its users, which tune the sequence that starts there."""
    users: float
    weight: float
    total: float
    variance: float
    """Of the total."""
    bias_below: float = 0.0
    bias_above: float = 0.0
    """How far the true total may lie from this one, beyond chance."""

    @property
    def sums(self) -> tuple[float, ...]:
        """What adds up over periods."""
        return self[2:]

    def then(self, later: "Tally") -> "Tally":
        sums = map(operator.add, self.sums, later.sums)
        return Tally(self.period, self.first_users, *sums)

    def __neg__(self) -> "Tally":
        return self._replace(
            total=-self.total, bias_below=self.bias_above, bias_above=self.bias_below
        )


@dataclass(frozen=True)
class Evidence:
    """Tallies in the order of their periods. `origin` is the first period that the project judged."""

    origin: int
    tallies: tuple[Tally, ...] = ()

    @classmethod
    def load(cls, origin: int, stored: Iterable[list[Any]]) -> Self:
        return cls(origin, tuple(Tally(*values) for values in stored))

    def dump(self) -> list[list[Any]]:
        return [list(tally) for tally in self.tallies]

    def __neg__(self) -> Self:
        return replace(self, tallies=tuple(-tally for tally in self.tallies))

    def since(self, period: int) -> Self:
        return replace(self, tallies=tuple(t for t in self.tallies if t.period >= period))

    def revised(self, first: int, tallies: Iterable[Tally]) -> Self:
        """With these in place of all from period `first` on. The oldest before it are merged."""
        final, new = [t for t in self.tallies if t.period < first], list(tallies)
        while len(final) > 1 and len(final) + len(new) > _STARTS_KEPT:
            final[:2] = [final[0].then(final[1])]
        return replace(self, tallies=(*final, *new))

    @cached_property
    def whole(self) -> Tally:
        return reduce(Tally.then, self.tallies)

    @property
    def is_enough(self) -> bool:
        return sum(tally.users for tally in self.tallies) >= FEWEST_USERS

    @property
    def mean(self) -> float:
        return self.whole.total / self.whole.weight

    def shows_more_than(self, gain: float, alpha: float = ALPHA) -> bool:
        """Whether the gain was above this in the periods from some start up to now."""
        return self.is_enough and bool(
            np.logaddexp.reduce(self._weighted(gain)) >= -math.log(alpha)
        )

    def lower_bound(self, alpha: float = ALPHA) -> float | None:
        """The largest gain for which `shows_more_than` holds."""
        if not self.is_enough:
            return None
        return self._crossing(lambda gain: np.logaddexp.reduce(self._weighted(gain)), alpha)

    def strongest(self, gain: float = 0.0) -> Self:
        """The periods from the start that speaks most for a gain above this."""
        return self.since(self.tallies[int(self._weighted(gain).argmax())].period)

    def interval(self, sign: int = 1) -> dict[str, float | None]:
        """The mean gain of all these periods, with bounds that hold at all times with 95%."""
        if sign < 0:
            return (-self).interval()
        if not self.is_enough:
            return {"estimate": self.mean if self.tallies else None, "low": None, "high": None}
        return {"estimate": self.mean, "low": self._from_first(), "high": -(-self)._from_first()}

    def _from_first(self) -> float:
        return self._crossing(lambda gain: self._log_ratios(gain)[0], 0.025)

    def _crossing(self, log_ratio: Callable[[float], float], alpha: float) -> float:
        """Where a ratio that falls with the gain is 1 / alpha."""
        means, errors, _ = self._stretches
        low, high = (means - 100 * errors).min(), means.max()
        return float(
            brentq(lambda g: log_ratio(g) + math.log(alpha), low, high, xtol=errors.min() * 1e-6)
        )

    def _weighted(self, gain: float) -> Column:
        ages = np.array([tally.period - self.origin for tally in self.tallies])
        has_enough = np.cumsum([tally.users for tally in self.tallies][::-1])[::-1] >= FEWEST_USERS
        return np.where(has_enough, np.log(share_of_error(ages)) + self._log_ratios(gain), -np.inf)

    def _log_ratios(self, gain: float) -> Column:
        means, errors, times = self._stretches
        return log_mixture_ratio((means - gain) / errors, times)

    @cached_property
    def _stretches(self) -> tuple[Column, Column, Column]:
        """From each start up to now: the mean less its bias, its error, and the mixture's time."""
        sums = np.array([tally.sums for tally in self.tallies], float)
        users, weight, total, variance, bias, _ = np.cumsum(sums[::-1], axis=0)[::-1].T
        # A short stretch may hold none of the rare outcomes that make the variance.
        variance = np.maximum(variance, variance[0] * users / users[0])
        means = (total - bias) / weight
        rounding = 1e-9 * np.abs(means).max() + 1e-100
        errors = np.maximum(np.sqrt(variance) / weight, rounding)
        return means, errors, _RHO_SQUARED * users / [tally.first_users for tally in self.tallies]


def share_of_error(age: Column) -> Column:
    """For the start that comes `age` periods after the first. Over all ages, these add up to 1."""
    return np.asarray(1 / np.log(age + math.e) - 1 / np.log(age + 1 + math.e))


def log_mixture_ratio(z: Column, time: Column) -> Column:
    """The log likelihood ratio of a positive mean, drawn from a half-normal, against a mean of 0.

    `z` is the estimate over its error, and `time` the half-normal's variance over the error's.
    """
    shrunk = z * np.sqrt(time / (1 + time))
    return np.asarray(math.log(2) - np.log1p(time) / 2 + shrunk**2 / 2 + log_ndtr(shrunk))
