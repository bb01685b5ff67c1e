"""Gymnasium and PettingZoo environments behind one interface: actions in, turns out."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from backtrail.rollouts.observations import MASK

SINGLE_AGENT = ""
"""The name of the agent in an environment that has just one."""


class Turn(NamedTuple):
    """What an agent sees, and what it earned since it last acted. Unless done, it acts next."""

    agent: Any
    observation: Any
    mask: Any = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class EnvironmentCopies(Protocol):
    """Several copies of an environment. An episode is over when all its agents are done."""

    @property
    def copies(self) -> int: ...

    def reset(self, copy: int, seed: int) -> list[Turn]:
        """The first turns of an episode, unless these come with the next step."""

    def step(self, actions: Mapping[int, dict[Any, Any]]) -> dict[int, list[Turn]]:
        """Step these copies, each with the actions of its agents."""

    def interrupt(self, copy: int, agent: Any) -> Turn:
        """What an agent has seen and earned so far, while it waits for its turn."""


def mask_of(observation: Any, info: Any, action_masks: Callable[[], Any] | None = None) -> Any:
    """The three places where environments keep an action mask."""
    if isinstance(observation, dict) and MASK in observation:
        return observation[MASK]
    if isinstance(info, dict) and MASK in info:
        return info[MASK]
    return action_masks() if action_masks else None


def mask_source(environment: Any) -> Any:
    """The `action_masks` method of an environment or of one that it wraps."""
    while not callable(method := getattr(environment, "action_masks", None)):
        if not isinstance(environment, gymnasium.Wrapper | VectorWrapper):
            return None
        environment = environment.env
    return method


class _GymnasiumCopy:
    def __init__(self, environment: Any) -> None:
        self.environment, self._masks = environment, mask_source(environment)

    def reset(self, seed: int) -> list[Turn]:
        observation, info = self.environment.reset(seed=seed)
        return [Turn(SINGLE_AGENT, observation, mask_of(observation, info, self._masks))]

    def step(self, actions: dict[Any, Any]) -> list[Turn]:
        observation, reward, terminated, truncated, info = self.environment.step(
            actions[SINGLE_AGENT]
        )
        mask = mask_of(observation, info, self._masks)
        return [Turn(SINGLE_AGENT, observation, mask, reward, terminated, truncated)]


class _ParallelCopy:
    """A PettingZoo parallel environment."""

    def __init__(self, environment: Any) -> None:
        self.environment = environment
        self._seen: dict[Any, Any] = {}

    def reset(self, seed: int) -> list[Turn]:
        self._seen = {}
        observations, infos = self.environment.reset(seed=seed)
        return self._turns((), observations, {}, {}, {}, infos)

    def step(self, actions: dict[Any, Any]) -> list[Turn]:
        return self._turns(actions, *self.environment.step(actions))

    def _turns(self, acted: Any, *outcome: Any) -> list[Turn]:
        observations, rewards, terminations, truncations, infos = outcome
        self._seen |= observations
        present, turns = dict.fromkeys(self.environment.agents), []
        for agent in dict.fromkeys(acted) | present:
            terminated = terminations.get(agent, False)
            # An agent that vanishes without a flag was cut off.
            truncated = truncations.get(agent, False) or agent not in present
            observation = self._seen[agent]
            mask = mask_of(observation, infos.get(agent))
            turns.append(
                Turn(agent, observation, mask, rewards.get(agent, 0), terminated, truncated)
            )
        return turns


class _TurnBasedCopy:
    """A PettingZoo turn-based (AEC) environment."""

    def __init__(self, environment: Any) -> None:
        self.environment = environment

    def reset(self, seed: int) -> list[Turn]:
        self.environment.reset(seed=seed)
        return self._turns()

    def step(self, actions: dict[Any, Any]) -> list[Turn]:
        self.environment.step(*actions.values())
        return self._turns()

    def _turns(self) -> list[Turn]:
        """The last turns of agents that are done, up to the next agent that has to act."""
        environment, turns = self.environment, []
        while environment.agents:
            observation, reward, terminated, truncated, info = environment.last()
            agent, mask = environment.agent_selection, mask_of(observation, info)
            turns.append(Turn(agent, observation, mask, reward, terminated, truncated))
            if not (terminated or truncated):
                break
            environment.step(None)
        return turns


def takes_turns(environment: Any) -> bool:
    return hasattr(environment, "agent_iter")


def is_multi_agent(environment: Any) -> bool:
    return not isinstance(environment, gymnasium.Env | VectorEnv)


class SeparateCopies:
    """Environments that are stepped one by one."""

    def __init__(self, environments: Sequence[Any]) -> None:
        first = environments[0]
        kind = (
            _TurnBasedCopy
            if takes_turns(first)
            else _ParallelCopy
            if is_multi_agent(first)
            else _GymnasiumCopy
        )
        self._copies = [kind(environment) for environment in environments]
        self.copies = len(environments)

    def reset(self, copy: int, seed: int) -> list[Turn]:
        return self._copies[copy].reset(seed)

    def step(self, actions: Mapping[int, dict[Any, Any]]) -> dict[int, list[Turn]]:
        return {copy: self._copies[copy].step(own) for copy, own in actions.items()}

    def interrupt(self, copy: int, agent: Any) -> Turn:
        environment = self._copies[copy].environment
        observation = environment.observe(agent)
        return Turn(
            agent,
            observation,
            mask_of(observation, environment.infos.get(agent)),
            environment._cumulative_rewards[agent],
            environment.terminations[agent],
            environment.truncations[agent],
        )


class VectorCopies:
    """A Gymnasium vector environment, in any autoreset mode. It is seeded once, at its start."""

    def __init__(self, environment: Any) -> None:
        self._environment, self.copies = environment, environment.num_envs
        # Up to Gymnasium 1.3 all vector environments of a task share one `metadata`.
        stated = environment.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(environment.unwrapped, "autoreset_mode", stated))
        self._masks = _vector_mask_source(environment)
        self._first: dict[int, Turn] | None = None
        self._filler = environment.single_action_space.sample()

    def reset(self, copy: int, seed: int) -> list[Turn]:
        if self._first is None:
            self._first = dict(enumerate(self._seen(*self._environment.reset(seed=seed))))
        return [self._first.pop(copy)] if copy in self._first else []

    def step(self, actions: Mapping[int, dict[Any, Any]]) -> dict[int, list[Turn]]:
        environment, space = self._environment, self._environment.single_action_space
        # Copies that are restarting or no longer wanted must be given something too.
        chosen = [
            actions.get(copy, {}).get(SINGLE_AGENT, self._filler) for copy in range(self.copies)
        ]
        empty: Any = create_empty_array(space, self.copies)
        batch = concatenate(space, chosen, empty)
        observations, rewards, terminated, truncated, infos = environment.step(batch)
        seen, done = self._seen(observations, infos), terminated | truncated
        self._first, turns = {}, {}
        for copy in actions:
            turn = seen[copy]
            if done[copy] and self._mode == AutoresetMode.SAME_STEP:
                self._first[copy] = turn
                final = infos["final_obs"][copy]
                turn = Turn(
                    SINGLE_AGENT, final, mask_of(final, _own(infos.get("final_info", {}), copy))
                )
            if actions[copy]:
                turn = Turn(*turn[:3], rewards[copy], terminated[copy], truncated[copy])
            turns[copy] = [turn]
        if self._mode == AutoresetMode.DISABLED and done.any():
            turns = deepcopy(turns)  # The reset may write into the same arrays.
            fresh = self._seen(*environment.reset(options={"reset_mask": done}))
            self._first = {int(copy): fresh[copy] for copy in np.flatnonzero(done)}
        return turns

    def interrupt(self, copy: int, agent: Any) -> Turn:
        raise AssertionError("Every step of a vector environment answers every action.")

    def _seen(self, observations: Any, infos: Any) -> list[Turn]:
        masks, turns = self._masks() if self._masks else [None] * self.copies, []
        for copy, seen in enumerate(iterate(self._environment.observation_space, observations)):
            mask = mask_of(seen, _own(infos, copy))
            turns.append(Turn(SINGLE_AGENT, seen, masks[copy] if mask is None else mask))
        return turns


def _vector_mask_source(environment: Any) -> Callable[[], Sequence[Any]] | None:
    """What gives the masks of all copies: a method of its own, or that of each inner environment."""
    base = environment.unwrapped
    own: Callable[[], Sequence[Any]] | None = mask_source(environment)
    if own:
        return own
    if hasattr(base, "call") and all(base.call("has_wrapper_attr", "action_masks")):
        return partial(base.call, "action_masks")
    return None


def _own(infos: Any, copy: int) -> dict[str, Any]:
    """One copy's mask from a vector environment's infos."""
    given = MASK in infos and (f"_{MASK}" not in infos or infos[f"_{MASK}"][copy])
    return {MASK: infos[MASK][copy]} if given else {}
