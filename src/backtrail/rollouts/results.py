"""What a rollout gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.rollouts.blocks import join_blocks
from backtrail.rollouts.copies import SINGLE_AGENT
from backtrail.rollouts.recording import roles_of
from backtrail.rollouts.runner import EpisodeReturn
from backtrail.spec import OptionError

if TYPE_CHECKING:
    from backtrail.logs import Logs


@dataclass(frozen=True, eq=False, repr=False)
class Rollout:
    """Returns are plain sums of rewards. As in a log, each agent's episode counts as one return."""

    _outcomes: Sequence[EpisodeReturn]
    steps: int
    """Steps of the environment."""
    record: str | None = None
    """The folder that the steps were written to, if any."""
    _blocks: Sequence[Episodes] = ()

    @cached_property
    def returns(self) -> Column:
        """In episode order, and by agent within an episode."""
        return np.array([outcome.total for outcome in self._outcomes])

    @property
    def episodes(self) -> int:
        """Episodes of the environment, including any that a limit on steps left open."""
        return len({outcome.episode for outcome in self._outcomes})

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(self.returns.mean())

    @property
    def standard_error(self) -> float | None:
        """Of the mean, with the agents of one episode taken as one draw. None for one episode."""
        count = self.episodes
        if count < 2:
            return None
        _, episode = np.unique([outcome.episode for outcome in self._outcomes], return_inverse=True)
        residuals = np.bincount(episode, self.returns - self.mean_return)
        return float(np.sqrt((residuals**2).sum() * count / (count - 1)) / len(self.returns))

    @property
    def agents(self) -> dict[str, float]:
        """Each agent's mean return, where there are several."""
        returns: dict[str, list[float]] = {}
        for outcome in self._outcomes:
            if outcome.agent != SINGLE_AGENT:
                returns.setdefault(str(outcome.agent), []).append(outcome.total)
        return {agent: float(np.mean(own)) for agent, own in returns.items()}

    def logs(self) -> "Logs":
        """The steps, ready to train on."""
        from backtrail.logs import Logs, read

        if self.record is not None:
            return read(self.record)
        if not self._blocks:
            raise OptionError("This rollout kept no steps. Run it with keep=True, or record it.")
        return Logs.from_episodes(join_blocks(self._blocks), roles_of(bool(self.agents)))

    def to_dict(self) -> dict[str, Any]:
        """The figures that `backtrail rollout --json` prints."""
        finished = [outcome.total for outcome in self._outcomes if outcome.finished]
        return {
            "episodes": self.episodes,
            "mean_return": self.mean_return,
            "standard_error": self.standard_error,
            "min_return": float(self.returns.min()),
            "max_return": float(self.returns.max()),
            "mean_length": float(np.mean([outcome.length for outcome in self._outcomes])),
            "steps": self.steps,
            "unfinished": len({o.episode for o in self._outcomes if not o.finished}),
            "mean_finished_return": float(np.mean(finished)) if finished else None,
            "agents": self.agents,
            "record": self.record,
        }

    def __repr__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.3g}"
        return f"<Rollout: mean return {self.mean_return:.6g}{error}, {self.episodes:,} episodes>"
