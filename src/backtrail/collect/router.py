"""Several policies at once: each agent's steps go to the collector of its policy."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from backtrail.collect.arguments import as_ids
from backtrail.collect.collector import Collector
from backtrail.collect.outputs import Inputs, TrainingBatch
from backtrail.collect.trajectory import Trajectory, introduce
from backtrail.spec import OptionError, suggest


class Router:
    """Takes steps as a `Collector` does, and gives out one result per policy.

    The agents of one call may belong to different policies.

    Args:
        collectors: One for each policy, by its name.
        policy_of: A dict or a function from an agent's id to its policy's name.
    """

    def __init__(
        self,
        collectors: Mapping[str, Collector],
        policy_of: Mapping[Any, str] | Callable[[Any], str],
    ) -> None:
        self.collectors = dict(collectors)
        self._names = list(collectors)
        self._policy_of = policy_of.get if isinstance(policy_of, Mapping) else policy_of

    def __len__(self) -> int:
        return sum(map(len, self.collectors.values()))

    @property
    def steps(self) -> int:
        """Steps collected since the last batches."""
        return sum(collector.steps for collector in self.collectors.values())

    def start(self, observation: Any, *, episode: Any, agent: Any = 0, environment: Any = 0) -> Any:
        """Begin agents' episodes in their policies' collectors, and give their handles.

        Args:
            observation: What each agent sees first.
            episode: The episode's id, or one for each agent.
            agent: The agent's id, or several.
            environment: The number of the environment.
        """
        (environments, episodes, agents), single = as_ids(environment, episode, agent)
        numbers = np.array([self._number(one) for one in agents.tolist()], np.int64)
        if single:
            collector = self.collectors[self._names[numbers[0]]]
            own = collector.start(
                observation, episode=episode, agent=agent, environment=environment
            )
            return self._shared(own, int(numbers[0]))
        handles = np.zeros(len(numbers), np.int64)
        for number in np.unique(numbers):
            rows = numbers == number
            own = self.collectors[self._names[number]].start(
                _pick(observation, rows),
                episode=episodes[rows],
                agent=agents[rows],
                environment=environments[rows],
            )
            handles[rows] = self._shared(own, number)
        return handles

    def handle(self, *, episode: Hashable, agent: Hashable = 0, environment: int = 0) -> int:
        """The handle of a running agent.

        Args:
            episode: The episode's id, as given to `start`.
            agent: The agent's id.
            environment: The number of the environment.
        """
        number = self._number(agent)
        collector = self.collectors[self._names[number]]
        own = collector.handle(episode=episode, agent=agent, environment=environment)
        return int(self._shared(own, number))

    def step(self, handles: ArrayLike, **values: Any) -> None:
        """Add a whole step.

        Args:
            handles: The agents, from `start`.
            **values: Those of `Collector.step`.
        """
        for collector, own, part in self._split(handles, values):
            collector.step(own, **part)

    def act(self, handles: ArrayLike, action: Any, **values: Any) -> None:
        """Begin a step whose outcome comes later.

        Args:
            handles: The agents, from `start`.
            action: What each agent did.
            **values: The others of `Collector.act`.
        """
        for collector, own, part in self._split(handles, {"action": action, **values}):
            collector.act(own, **part)

    def reward(self, handles: ArrayLike, reward: ArrayLike) -> None:
        """Add to the reward of each agent's last action.

        Args:
            handles: The agents, from `start`.
            reward: One number for each, or one for all.
        """
        for collector, own, part in self._split(handles, {"reward": reward}):
            collector.reward(own, **part)

    def observe(self, handles: ArrayLike, observation: Any, **flags: Any) -> None:
        """Complete the step that `act` began.

        Args:
            handles: The agents, from `start`.
            observation: What each agent saw next.
            **flags: `terminated` and `truncated`.
        """
        for collector, own, part in self._split(handles, {"observation": observation, **flags}):
            collector.observe(own, **part)

    def leave(self, handles: ArrayLike) -> None:
        """Take agents out in mid-episode. Their episodes stay open.

        Args:
            handles: The agents, from `start`.
        """
        for collector, own, _ in self._split(handles, {}):
            collector.leave(own)

    def inputs(self) -> dict[str, Inputs]:
        """One forward pass for each policy that has waiting agents."""
        found = {}
        for number, (name, collector) in enumerate(self.collectors.items()):
            if len(collector) and len(inputs := collector.inputs()):
                found[name] = replace(inputs, handles=self._shared(inputs.handles, number))
        return found

    def trajectories(self, episode: Hashable | None = None) -> dict[str, list[Trajectory]]:
        """By policy. Each trajectory's `others` include the agents of other policies.

        Args:
            episode: The id of one episode. By default, all.
        """
        found = {name: own.trajectories(episode) for name, own in self.collectors.items()}
        introduce(trajectory for own in found.values() for trajectory in own)
        return found

    def batch(self) -> dict[str, TrainingBatch]:
        """One training batch for each policy that has steps."""
        batches = {name: own.batch() for name, own in self.collectors.items()}
        return {name: batch for name, batch in batches.items() if len(batch)}

    def _number(self, agent: Any) -> int:
        name = self._policy_of(agent)
        if name not in self.collectors:
            hint = suggest(str(name), self._names, "policies")
            raise OptionError(f"Agent {agent!r} maps to {name!r}, which has no collector. {hint}")
        return self._names.index(name)

    def _shared(self, own: Any, number: Any) -> Any:
        """A collector's own handles, made distinct from those of the others."""
        return own * len(self._names) + number

    def _split(
        self, handles: ArrayLike, values: Mapping[str, Any]
    ) -> Iterator[tuple[Collector, Any, Mapping[str, Any]]]:
        own, numbers = np.divmod(np.asarray(handles, np.int64), len(self._names))
        for number, collector in enumerate(self.collectors.values()):
            rows = numbers == number
            if rows.any():
                yield (
                    (collector, own, values)
                    if rows.all()
                    else (collector, own[rows], _pick(values, rows))
                )


def _pick(values: Any, rows: Any) -> Any:
    if isinstance(values, Mapping):
        return {name: _pick(value, rows) for name, value in values.items()}
    return values if np.ndim(values) == 0 else np.asarray(values)[rows]
