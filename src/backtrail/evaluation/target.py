"""The target policy: the one whose value is estimated, as opposed to the one that wrote the log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from backtrail.coding import Catalogue
from backtrail.episodes import Column, Episodes
from backtrail.evaluation.tables import among_actions_of, catalogue_of
from backtrail.policy import Distribution, Policy


@dataclass(frozen=True, eq=False)
class TargetPolicy:
    """One policy, or several that each act on some of a log's episodes, as stages do."""

    name: str
    policies: Sequence[Policy]
    acting: Column | None = None
    """For each episode, the position of its policy. None if there is only one."""

    def distributions(self, episodes: Episodes) -> Iterator[tuple[Column, Distribution]]:
        """Places among the observations, in order, and what the policy does there."""
        if self.acting is None:
            yield from among_actions_of(episodes, self.policies[0]).distributions_over(episodes)
            return
        rows = np.concatenate([np.arange(episodes.rows), episodes.after_rows])
        for number in np.unique(self.acting).tolist():
            own = self.acting == number
            places = np.flatnonzero(own[episodes.episode_of_row][rows])
            policy = among_actions_of(episodes, self.policies[number])
            for part, distribution in policy.distributions_over(episodes.take(own)):
                yield places[part], distribution

    @property
    def catalogue(self) -> Catalogue | None:
        """What it knows of its actions, if it was trained with an action table."""
        catalogue = catalogue_of(self.policies[-1])
        return catalogue if catalogue and catalogue.logged.any() else None
