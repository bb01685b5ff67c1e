"""One pass over the logs, for all that must be known before the loop is compiled."""

from dataclasses import dataclass

import numpy as np

from backtrail.coding import Statistics
from backtrail.episodes import Column, Episodes, step_discounts
from backtrail.spec import LogSpec


@dataclass(frozen=True)
class Survey:
    """Surveys of parts add up to that of the whole."""

    statistics: Statistics
    identities: tuple[Column, ...]
    rows: int
    trainable: int
    targets: int
    after_rows: int
    longest: int
    has_future: bool

    @classmethod
    def of(cls, episodes: Episodes, spec: LogSpec, gamma: float) -> "Survey":
        trainable = (
            np.ones(episodes.rows, bool) if episodes.trainable is None else episodes.trainable
        )
        has_target = episodes.has_target & trainable
        return cls(
            statistics=Statistics.of(episodes, spec, gamma),
            identities=(episodes.identity,),
            rows=episodes.rows,
            trainable=int(trainable.sum()),
            targets=int(has_target.sum()),
            after_rows=len(episodes.after_rows),
            longest=int(episodes.lengths.max()),
            has_future=bool(step_discounts(episodes, gamma)[has_target].any()),
        )

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(
            self.statistics + other.statistics,
            self.identities + other.identities,
            self.rows + other.rows,
            self.trainable + other.trainable,
            self.targets + other.targets,
            self.after_rows + other.after_rows,
            max(self.longest, other.longest),
            self.has_future or other.has_future,
        )

    @property
    def mean_length(self) -> float:
        return self.rows / sum(map(len, self.identities))

    @property
    def horizon(self) -> float:
        """How many steps a decision's value looks ahead, given discounts and endings."""
        ending = float(self.statistics.outcomes.mean[1])
        return 1 / max(ending, 1e-3)
