"""An estimate as a mean of one term per episode, from which segments, limits and gates are sums."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.intervals import (
    NORMAL,
    Estimate,
    Interval,
    Spread,
    cautious,
    mean_by_user,
)
from backtrail.evaluation.steps import Steps


@dataclass(frozen=True, eq=False)
class Terms:
    """One entry per episode, or per row at gamma 0. Their weighted mean is the estimate."""

    values: Column
    weight: Column
    user: Column
    """The hash of each one's key. Terms of one user are not independent."""
    rows: Column
    """The first row of each, in the study's episodes."""
    extras: Mapping[str, Column]
    """The extra columns at those rows."""
    scale: float = 1.0
    """How much wider the verdict takes the error to be than the plain one, by user."""
    bias: tuple[float, float] = (0.0, 0.0)
    """What the verdict's interval adds below and above, for errors that do not average away."""

    @classmethod
    def of(cls, steps: Steps, values: Column) -> "Terms":
        episodes, rows = steps.episodes, steps.episodes.first_rows
        extras = {name: column[rows] for name, column in episodes.extras.items()}
        return cls(values, steps.weight, episodes.key_hash, rows, extras)

    def __neg__(self) -> "Terms":
        return replace(self, values=-self.values, bias=self.bias[::-1])

    def estimate(self, chosen: Column | slice = slice(None)) -> Estimate:
        user = np.unique(self.user[chosen], return_inverse=True)[1]
        return mean_by_user(self.values[chosen], self.weight[chosen], user)

    def spread(self, chosen: Column | slice = slice(None)) -> Spread:
        spread = cautious(self.estimate(chosen))
        return replace(spread, error=self.scale * spread.error, room=self.bias)

    def mean(self, chosen: Column | None = None) -> Interval:
        """Over all terms, or those that a mask marks."""
        if chosen is not None and not chosen.any():
            return Interval()
        return self.spread(slice(None) if chosen is None else chosen).interval()

    def matching(self, spread: Spread) -> "Terms":
        """With the scale and bias that give the whole mean about this spread."""
        plain = cautious(self.estimate())
        if not 0 < plain.error < np.inf:
            return replace(self, bias=spread.room)
        # Events that were not seen are noise too, which more of the same would average away.
        scaled = replace(plain, error=max(spread.error, plain.error, spread.least[0] / NORMAL))
        (low, high), (own_low, own_high) = spread.bounds(0.025), scaled.bounds(0.025)
        bias = max(own_low - low, 0.0), max(high - own_high, 0.0)
        return replace(self, scale=scaled.error / plain.error, bias=bias)
