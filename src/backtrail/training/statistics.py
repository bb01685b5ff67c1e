"""One pass over the logs, for all that must be known before the loop is compiled."""

from dataclasses import dataclass

import numpy as np

from backtrail.coding import Statistics
from backtrail.episodes import Column, Episodes, discounted_sums, step_discounts
from backtrail.episodes.targets import value_range
from backtrail.spec import LogSpec


@dataclass(frozen=True)
class LogStatistics:
    """Those of parts add up to that of the whole."""

    columns: Statistics
    identities: tuple[Column, ...]
    rows: int
    trainable: int
    targets: int
    after_rows: int
    longest: int
    has_future: bool
    values: tuple[float, float]
    squared_returns: float
    """The sum over rows of the squared return to go, less the one value that fits all states best."""

    @classmethod
    def of(cls, episodes: Episodes, spec: LogSpec, gamma: float) -> "LogStatistics":
        trainable = (
            np.ones(episodes.rows, bool) if episodes.trainable is None else episodes.trainable
        )
        has_target = episodes.has_target & trainable
        discounts = step_discounts(episodes, gamma)
        usual = episodes.reward.sum() / max((1 - discounts).sum(), 1e-9) if gamma < 1 else 0
        returns = discounted_sums(
            episodes.reward - usual * (1 - discounts), discounts, episodes.last_rows
        )
        return cls(
            columns=Statistics.of(episodes, spec, gamma),
            identities=(episodes.identity,),
            rows=episodes.rows,
            trainable=int(trainable.sum()),
            targets=int(has_target.sum()),
            after_rows=len(episodes.after_rows),
            longest=int(episodes.lengths.max()),
            has_future=bool(discounts[has_target].any()),
            values=value_range(episodes.reward, discounts),
            squared_returns=float((returns**2).sum()),
        )

    def __add__(self, other: "LogStatistics") -> "LogStatistics":
        return LogStatistics(
            self.columns + other.columns,
            self.identities + other.identities,
            self.rows + other.rows,
            self.trainable + other.trainable,
            self.targets + other.targets,
            self.after_rows + other.after_rows,
            max(self.longest, other.longest),
            self.has_future or other.has_future,
            (min(self.values[0], other.values[0]), max(self.values[1], other.values[1])),
            self.squared_returns + other.squared_returns,
        )

    @property
    def mean_length(self) -> float:
        return self.rows / sum(map(len, self.identities))

    def value_spread(self, reward_scale: float) -> float:
        """A power of two, so that similar logs share a compilation."""
        spread = np.sqrt(self.squared_returns / self.rows) / reward_scale
        return float(2 ** np.floor(np.log2(np.clip(spread, 1, 16))))

    @property
    def horizon(self) -> float:
        """How many steps a decision's value looks ahead, given discounts and endings."""
        ending = float(self.columns.outcomes.mean[1])
        return 1 / max(ending, 1e-3)
