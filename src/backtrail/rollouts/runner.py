"""The loop of a rollout: turns to choosers, actions to environments, steps to a recorder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from backtrail.episodes import Column
from backtrail.policy.live import NEW
from backtrail.rollouts.chance import drift, stream_of, uniform
from backtrail.rollouts.choosers import Chooser, Situation
from backtrail.rollouts.copies import EnvironmentCopies, Turn
from backtrail.rollouts.environments import Spaces
from backtrail.rollouts.recorder import Recorder
from backtrail.spec import LogError


class EpisodeReturn(NamedTuple):
    """One agent's episode."""

    episode: int
    agent: Any
    total: float
    length: int
    finished: bool


@dataclass(frozen=True, eq=False)
class AgentGroup:
    """Agents with equal spaces and one chooser, which decide in one batch."""

    spaces: Spaces
    chooser: Chooser


@dataclass(slots=True, eq=False)
class _LiveAgent:
    """A running agent."""

    copy: int
    episode: int
    agent: Any
    stream: int
    steps: int = 0
    total: float = 0.0
    handle: int = NEW
    recorded: int = NEW
    chance: Column | None = None


class _Event(NamedTuple):
    seat: _LiveAgent
    turn: Turn
    parts: list[Column]


@dataclass(eq=False)
class Runner:
    """Episode i starts from `reset(seed=seed + i)`. `watch` is told of every change in an episode."""

    environments: EnvironmentCopies
    groups: Mapping[Any, AgentGroup]
    seed: int
    correlation: float = 0.0
    recorder: Recorder | None = None
    watch: Callable[[int], None] | None = None
    outcomes: list[EpisodeReturn] = field(default_factory=list)
    steps: int = 0
    episodes: int = 0

    def __post_init__(self) -> None:
        self._numbers = {agent: number for number, agent in enumerate(self.groups)}
        self._episode_of: dict[int, int] = {}
        self._seats: dict[int, dict[Any, _LiveAgent]] = {}
        self._events: dict[AgentGroup, list[_Event]] = {}

    def run(self, episodes: Iterable[int], steps: int | None, report: Callable[[], None]) -> None:
        """Play these episodes, but stop after `steps` steps of the environment."""
        upcoming = iter(episodes)
        for copy, episode in zip(range(self.environments.copies), upcoming, strict=False):
            self._begin(copy, episode)
        while self._seats and self.steps != steps:
            playing = list(self._seats)
            acting = [copy for copy in playing if self._seats[copy]]
            if steps is not None and self.steps + len(acting) > steps:
                playing = acting[: steps - self.steps]
            actions = self._decide(playing)
            self.steps += sum(map(bool, actions.values()))
            for copy, turns in self.environments.step(actions).items():
                self._note(copy, turns)
                if not self._seats[copy]:
                    del self._seats[copy]
                    self.episodes += 1
                    if self.steps != steps and (episode := next(upcoming, -1)) >= 0:
                        self._begin(copy, episode)
            report()
        self._stop()

    def _begin(self, copy: int, episode: int) -> None:
        self._episode_of[copy], self._seats[copy] = episode, {}
        self._note(copy, self.environments.reset(copy, self.seed + episode))

    def _note(self, copy: int, turns: Sequence[Turn]) -> None:
        seats, episode = self._seats[copy], self._episode_of[copy]
        for turn in turns:
            agent, done = turn.agent, turn.terminated or turn.truncated
            if agent not in seats:
                if done:  # It never got to act.
                    continue
                stream = stream_of(self.seed + episode, self._numbers[agent])
                seats[agent] = _LiveAgent(copy, episode, agent, stream)
            seat, group = seats.pop(agent) if done else seats[agent], self.groups[agent]
            event = _Event(seat, turn, group.spaces.observations.parts(turn.observation))
            self._events.setdefault(group, []).append(event)
        if self.watch:
            self.watch(episode)

    def _decide(self, copies: Sequence[int]) -> dict[int, dict[Any, Any]]:
        """Take in the turns that have come, and answer those of these copies."""
        actions: dict[int, dict[Any, Any]] = {copy: {} for copy in copies}
        events, self._events = self._events, {}
        for group, own in events.items():
            later = [e for e in own if e.seat.copy not in actions and not _is_last(e.turn)]
            if later:
                self._events[group] = later
                own = [e for e in own if e.seat.copy in actions or _is_last(e.turn)]
            if own and (waiting := self._take_in(group, own)):
                for seat, action in self._answer(group, *waiting):
                    actions[seat.copy][seat.agent] = action
        return actions

    def _take_in(
        self, group: AgentGroup, events: list[_Event]
    ) -> tuple[list[_LiveAgent], Situation] | None:
        """Complete the steps that led to these turns. Gives the agents that go on, if any do."""
        seats, turns, parts = zip(*events, strict=True)
        columns = group.spaces.observations.columns(parts)
        masks = group.spaces.actions.masks([turn.mask for turn in turns])
        rewards = np.array([turn.reward for turn in turns], float).reshape(len(turns))
        if not np.isfinite(rewards).all():
            wrong = int(np.isfinite(rewards).argmin())
            raise LogError(f"Episode {seats[wrong].episode} gave the reward {rewards[wrong]}.")
        for seat, reward in zip(seats, rewards.tolist(), strict=True):
            seat.total += reward
        if self.recorder:
            handles = np.array([seat.recorded for seat in seats])
            keys = [self.seed + seat.episode for seat in seats]
            handles = self.recorder.see(handles, keys, turns, columns, masks, rewards)
            for seat, handle in zip(seats, handles.tolist(), strict=True):
                seat.recorded = handle
        going = [row for row, turn in enumerate(turns) if not _is_last(turn)]
        if len(going) < len(turns):
            self._retire(group, [e.seat for e in events if _is_last(e.turn)], finished=True)
        if not going:
            return None
        waiting = [seats[row] for row in going]
        rows = slice(None) if len(going) == len(turns) else going
        return waiting, Situation(
            [turns[row] for row in going],
            {name: column[rows] for name, column in columns.items()},
            None if masks is None else masks[rows],
            rewards[rows],
            np.array([seat.handle for seat in waiting]),
            self._chance(waiting, group.chooser.chances),
        )

    def _chance(self, seats: list[_LiveAgent], count: int) -> Column:
        chance = uniform([seat.stream for seat in seats], [seat.steps for seat in seats], count)
        if self.correlation:
            start = np.full(count, np.nan)
            before = np.array([start if seat.chance is None else seat.chance for seat in seats])
            chance = drift(chance, before, self.correlation)
            for seat, own in zip(seats, chance, strict=True):
                seat.chance = own
        return chance

    def _answer(
        self, group: AgentGroup, seats: list[_LiveAgent], situation: Situation
    ) -> Iterable[tuple[_LiveAgent, Any]]:
        entries, propensity, handles = group.chooser.choose(situation)
        for seat, handle in zip(seats, handles.tolist(), strict=True):
            seat.handle = handle
            seat.steps += 1
        if self.recorder:
            # With correlated noise, an action's chance depends on noise that no log holds.
            known = np.full(len(seats), np.nan) if self.correlation else propensity
            self.recorder.act([seat.recorded for seat in seats], entries, known)
        return zip(seats, group.spaces.actions.to_environment(entries), strict=True)

    def _retire(self, group: AgentGroup, seats: Sequence[_LiveAgent], finished: bool) -> None:
        group.chooser.forget([seat.handle for seat in seats])
        self.outcomes += [
            EpisodeReturn(seat.episode, seat.agent, seat.total, seat.steps, finished)
            for seat in seats
            if seat.steps
        ]

    def _stop(self) -> None:
        """Complete the last steps, and leave open the episodes that are still running."""
        noted = {event.seat for own in self._events.values() for event in own}
        for copy, seats in self._seats.items():
            if idle := [agent for agent, seat in seats.items() if seat not in noted]:
                self._note(copy, [self.environments.interrupt(copy, agent) for agent in idle])
        for group, own in self._events.items():
            if waiting := self._take_in(group, own):
                self._retire(group, waiting[0], finished=False)
                if self.recorder:
                    self.recorder.leave([seat.recorded for seat in waiting[0]])
        self._events, self._seats = {}, {}


def _is_last(turn: Turn) -> bool:
    return bool(turn.terminated or turn.truncated)
