"""The loop of a rollout: turns to controllers, actions to environments, steps to a recorder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from backtrail.episodes import Column
from backtrail.policy.live import NEW
from backtrail.rollouts.chance import drift, stream_of, uniform
from backtrail.rollouts.controllers import Controller, Waiting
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
    """Agents with equal spaces and one controller, which decide in one batch."""

    spaces: Spaces
    controller: Controller


@dataclass(slots=True, eq=False)
class _LiveAgent:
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
    live: _LiveAgent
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
        self._agents: dict[int, dict[Any, _LiveAgent]] = {}
        self._events: dict[AgentGroup, list[_Event]] = {}

    def run(self, episodes: Iterable[int], steps: int | None, report: Callable[[], None]) -> None:
        """Play these episodes, but stop after `steps` steps of the environment."""
        upcoming = iter(episodes)
        for copy, episode in zip(range(self.environments.copies), upcoming, strict=False):
            self._begin(copy, episode)
        while self._agents and self.steps != steps:
            playing = list(self._agents)
            acting = [copy for copy in playing if self._agents[copy]]
            if steps is not None and self.steps + len(acting) > steps:
                playing = acting[: steps - self.steps]
            actions = self._decide(playing)
            self.steps += sum(map(bool, actions.values()))
            for copy, turns in self.environments.step(actions).items():
                self._note(copy, turns)
                if not self._agents[copy]:
                    del self._agents[copy]
                    self.episodes += 1
                    if self.steps != steps and (episode := next(upcoming, -1)) >= 0:
                        self._begin(copy, episode)
            report()
        self._stop()

    def _begin(self, copy: int, episode: int) -> None:
        self._episode_of[copy], self._agents[copy] = episode, {}
        self._note(copy, self.environments.reset(copy, self.seed + episode))

    def _note(self, copy: int, turns: Sequence[Turn]) -> None:
        agents, episode = self._agents[copy], self._episode_of[copy]
        for turn in turns:
            agent, done = turn.agent, turn.terminated or turn.truncated
            if agent not in agents:
                if done:  # It never got to act.
                    continue
                stream = stream_of(self.seed + episode, self._numbers[agent])
                agents[agent] = _LiveAgent(copy, episode, agent, stream)
            live, group = agents.pop(agent) if done else agents[agent], self.groups[agent]
            event = _Event(live, turn, group.spaces.observations.parts(turn.observation))
            self._events.setdefault(group, []).append(event)
        if self.watch:
            self.watch(episode)

    def _decide(self, copies: Sequence[int]) -> dict[int, dict[Any, Any]]:
        """Take in the turns that have come, and answer those of these copies."""
        actions: dict[int, dict[Any, Any]] = {copy: {} for copy in copies}
        events, self._events = self._events, {}
        for group, own in events.items():
            later = [e for e in own if e.live.copy not in actions and not _is_last(e.turn)]
            if later:
                self._events[group] = later
                own = [e for e in own if e.live.copy in actions or _is_last(e.turn)]
            if own and (waiting := self._take_in(group, own)):
                for live, action in self._answer(group, *waiting):
                    actions[live.copy][live.agent] = action
        return actions

    def _take_in(
        self, group: AgentGroup, events: list[_Event]
    ) -> tuple[list[_LiveAgent], Waiting] | None:
        """Complete the steps that led to these turns. Gives the agents that go on, if any do."""
        agents, turns, parts = zip(*events, strict=True)
        columns = group.spaces.observations.columns(parts)
        masks = group.spaces.actions.masks([turn.mask for turn in turns])
        rewards = np.array([turn.reward for turn in turns], float).reshape(len(turns))
        if not np.isfinite(rewards).all():
            wrong = int(np.isfinite(rewards).argmin())
            raise LogError(f"Episode {agents[wrong].episode} gave the reward {rewards[wrong]}.")
        for live, reward in zip(agents, rewards.tolist(), strict=True):
            live.total += reward
        if self.recorder:
            handles = np.array([live.recorded for live in agents])
            keys = [self.seed + live.episode for live in agents]
            handles = self.recorder.see(handles, keys, turns, columns, masks, rewards)
            for live, handle in zip(agents, handles.tolist(), strict=True):
                live.recorded = handle
        going = [row for row, turn in enumerate(turns) if not _is_last(turn)]
        if len(going) < len(turns):
            self._retire(group, [e.live for e in events if _is_last(e.turn)], finished=True)
        if not going:
            return None
        going_on = [agents[row] for row in going]
        rows = slice(None) if len(going) == len(turns) else going
        return going_on, Waiting(
            [turns[row] for row in going],
            {name: column[rows] for name, column in columns.items()},
            None if masks is None else masks[rows],
            rewards[rows],
            np.array([live.handle for live in going_on]),
            self._chance(going_on, group.controller.draws),
        )

    def _chance(self, agents: list[_LiveAgent], count: int) -> Column:
        chance = uniform([live.stream for live in agents], [live.steps for live in agents], count)
        if self.correlation:
            start = np.full(count, np.nan)
            before = np.array([start if live.chance is None else live.chance for live in agents])
            chance = drift(chance, before, self.correlation)
            for live, own in zip(agents, chance, strict=True):
                live.chance = own
        return chance

    def _answer(
        self, group: AgentGroup, agents: list[_LiveAgent], waiting: Waiting
    ) -> Iterable[tuple[_LiveAgent, Any]]:
        entries, propensity, handles = group.controller.choose(waiting)
        for live, handle in zip(agents, handles.tolist(), strict=True):
            live.handle = handle
            live.steps += 1
        if self.recorder:
            # With correlated noise, an action's chance depends on noise that no log holds.
            known = np.full(len(agents), np.nan) if self.correlation else propensity
            self.recorder.act([live.recorded for live in agents], entries, known)
        return zip(agents, group.spaces.actions.to_environment(entries), strict=True)

    def _retire(self, group: AgentGroup, agents: Sequence[_LiveAgent], finished: bool) -> None:
        group.controller.forget([live.handle for live in agents])
        self.outcomes += [
            EpisodeReturn(live.episode, live.agent, live.total, live.steps, finished)
            for live in agents
            if live.steps
        ]

    def _stop(self) -> None:
        """Complete the last steps, and leave open the episodes that are still running."""
        noted = {event.live for own in self._events.values() for event in own}
        for copy, agents in self._agents.items():
            if idle := [agent for agent, live in agents.items() if live not in noted]:
                self._note(copy, [self.environments.interrupt(copy, agent) for agent in idle])
        for group, own in self._events.items():
            if waiting := self._take_in(group, own):
                self._retire(group, waiting[0], finished=False)
                if self.recorder:
                    self.recorder.leave([live.recorded for live in waiting[0]])
        self._events, self._agents = {}, {}


def _is_last(turn: Turn) -> bool:
    return bool(turn.terminated or turn.truncated)
