"""One agent's collected steps, for postprocessing in place."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from backtrail.collect.chunks import Chunks
from backtrail.episodes import Column, End, View, discounted_sums
from backtrail.spec import LogError, OptionError


class Trajectory:
    """`trajectory[name]` reads a column or view, and `trajectory[name] = values` writes a column.

    It points into the collector's buffers, and is valid until the collector's next batch.
    """

    def __init__(
        self, chunks: Chunks, views: Mapping[str, View], pieces: list[tuple[int, int, int]]
    ) -> None:
        """Each piece is a slot, with the first step in it and the one after the last."""
        self._chunks, self._views, self._pieces = chunks, views, pieces
        self._clearings = chunks.clearings
        slot, start, _ = pieces[0]
        self._handle = int(chunks.handle[slot])
        self.environment, self.episode, self.agent = chunks.ids(np.array([slot]))[0]
        self.first_step = int(chunks.first_step[slot]) + start
        self.end = End(int(chunks.ends(np.array([pieces[-1][0]]))[0]))
        self.others: dict[Any, Trajectory] = {}
        """The other agents of this episode that were handed out with it, by agent."""

    def __len__(self) -> int:
        return sum(stop - start for _, start, stop in self._pieces)

    def __repr__(self) -> str:
        return f"<Trajectory: agent {self.agent!r}, episode {self.episode!r}, {len(self)} steps>"

    def chunks(self, name: str) -> list[Column]:
        """A column or view chunk by chunk, sharing the buffers' memory. Only a stack is a copy."""
        chunks = self._valid()
        view = self._views.get(name, View(name))
        if not isinstance(view.shift, int) or view.column not in chunks.buffers.arrays:
            return [
                chunks.read(view, np.array([slot]), np.arange(start, stop))
                for slot, start, stop in self._pieces
            ]
        origin = chunks.origin + view.shift
        return [
            chunks.buffers.timeline(view.column, slot)[origin + start : origin + stop]
            for slot, start, stop in self._pieces
        ]

    def __getitem__(self, name: str) -> Column:
        """The buffer's own memory if the steps lie in one chunk, and else the chunks joined."""
        parts = self.chunks(name)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        chunks, column = self._valid(), np.asarray(values)
        if column.shape[:1] != (len(self),):
            raise LogError(f"{name!r} needs {len(self)} values, one per step, not {column.shape}.")
        buffers = chunks.buffers
        buffers.check({name: column})
        steps = self.first_step + np.arange(len(self))
        # Neighbouring chunks hold copies of some of these steps for their views.
        for slot in chunks.of_agent(self._handle):
            times = steps - chunks.first_step[slot] + chunks.origin
            inside = (times > 0) & (times < buffers.width)
            buffers.write({name: column[inside]}, buffers.places(slot, times[inside]))

    @property
    def final_observation(self) -> dict[str, Column]:
        """The observation after the last step, from which an unfinished trajectory bootstraps."""
        chunks, (slot, _, stop) = self._valid(), self._pieces[-1]
        return {
            name: chunks.buffers.timeline(name, slot)[chunks.origin + stop]
            for name in sorted(chunks.observed)
        }

    def add_returns(self, gamma: float, last_value: float | None = None) -> None:
        """Add `returns`: each step's discounted rewards to come.

        `last_value` is the value of the final observation, needed unless the episode terminated.
        """
        rewards = self["reward"].copy()
        rewards[-1] += gamma * self._bootstrap(last_value)
        self["returns"] = _discounted(rewards, gamma)

    def add_advantages(
        self, gamma: float, lambda_: float, last_value: float | None = None, value: str = "value"
    ) -> None:
        """Add `advantages` and `value_targets`, from the column `value` (Schulman et al. 2016)."""
        values = self[value].astype(float).reshape(len(self))
        following = np.append(values[1:], self._bootstrap(last_value))
        advantages = _discounted(self["reward"] + gamma * following - values, gamma * lambda_)
        self["advantages"], self["value_targets"] = advantages, advantages + values

    def _bootstrap(self, last_value: float | None) -> float:
        if self.end == End.TERMINATED:
            return 0.0
        if last_value is None:
            raise OptionError(
                f"The episode of agent {self.agent!r} is {self.end.name.lower()}, so its future "
                "still has value. Give last_value, the value of its final_observation."
            )
        return last_value

    def _valid(self) -> Chunks:
        if self._chunks.clearings != self._clearings:
            raise OptionError("This trajectory has left the collector. Use it before the batch.")
        return self._chunks


def introduce(trajectories: Iterable[Trajectory]) -> None:
    """Give each trajectory the others of its episode."""
    episodes: dict[tuple[int, Any], dict[Any, Trajectory]] = {}
    for trajectory in (trajectories := list(trajectories)):
        key = trajectory.environment, trajectory.episode
        episodes.setdefault(key, {})[trajectory.agent] = trajectory
    for trajectory in trajectories:
        trajectory.others = dict(episodes[trajectory.environment, trajectory.episode])
        del trajectory.others[trajectory.agent]


def _discounted(values: Column, discount: float) -> Column:
    return discounted_sums(values, np.full(len(values), discount), np.array([len(values) - 1]))
