"""What acts in a rollout: a policy, a function, or a uniform policy for each entry of the action."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from backtrail.coding import NUMBERS
from backtrail.episodes import Column
from backtrail.policy import Subpolicy, as_policy
from backtrail.policy.live import NEW, LivePolicy
from backtrail.rollouts.copies import Turn
from backtrail.rollouts.environments import Spaces
from backtrail.rollouts.matching import ActionMatch, match_features
from backtrail.spec import DiscreteActions, LogError, LogSpec, PolicyError


class Decision(NamedTuple):
    """What a function may return in place of a bare action, to have its propensity recorded."""

    action: Any
    """As the environment takes it."""
    propensity: float
    """The probability with which it was chosen, or its density if it is continuous."""


@dataclass(frozen=True, slots=True)
class Waiting:
    """The agents of one group that have to act, with a row each."""

    turns: Sequence[Turn]
    columns: dict[str, Column]
    masks: Column | None
    rewards: Column
    handles: Column
    """From the controller's last answer for each agent, or `NEW`."""
    chance: Column
    """Uniform numbers in 0..1, as many per row as the controller asks for."""


class Controller:
    draws = 0
    """The random numbers that one decision uses up."""

    def choose(self, waiting: Waiting) -> tuple[Column, Column, Column]:
        """The entries of each action, its propensity (NaN if unknown), and the agents' handles."""
        raise NotImplementedError

    def forget(self, handles: Sequence[int]) -> None:
        """Drop the history of agents that are done."""


class UniformController(Controller):
    """Entry by entry, since a space may have no bounds, or too many combinations to be labels."""

    def __init__(self, spaces: Spaces) -> None:
        self._layout, self.draws = spaces.actions, spaces.actions.size

    def choose(self, waiting: Waiting) -> tuple[Column, Column, Column]:
        places = range(self._layout.size)
        entries, chances = zip(*(self._entry(place, waiting) for place in places), strict=True)
        return np.column_stack(entries), np.prod(chances, axis=0), waiting.handles

    def _entry(self, place: int, waiting: Waiting) -> tuple[Column, Column]:
        layout, share = self._layout, waiting.chance[:, place]
        low, high, count = layout.low[place], layout.high[place], layout.counts[place]
        if layout.discrete[place] and waiting.masks is not None:
            allowed = waiting.masks[:, layout.mask_starts[place] :][:, :count]
            if not allowed.any(axis=1).all():
                raise LogError("The environment asks for an action, but its mask allows none.")
            inputs = {NUMBERS: np.zeros((len(share), 0), np.float32)}
            distribution, _ = _uniform(count).distribution(inputs, {}, allowed)
            label, chance = distribution.draw(_RowDraws(share[:, None]))  # type: ignore[arg-type]
            return low + label, chance
        if not layout.bounded[place]:
            return _unbounded(share, low, high)
        width = high - low + layout.whole[place]
        values = np.floor(low + share * width) if layout.whole[place] else low + share * width
        return values, np.full(len(share), 1 / (width or 1))


@cache
def _uniform(labels: int) -> Subpolicy:
    spec = LogSpec(features=(), actions=DiscreteActions(labels=tuple(range(labels))))
    return as_policy("uniform", spec).subpolicy_for()


def _unbounded(share: Column, low: float, high: float) -> tuple[Column, Column]:
    """Values and densities: logistic on the whole line, and exponential from a single bound."""
    if np.isinf(low) and np.isinf(high):
        return np.log(share / (1 - share)), share * (1 - share)
    return (low - np.log(share) if np.isinf(high) else high + np.log(share)), share


class FunctionController(Controller):
    """`function(observation)`, with the keywords `agent` and `mask` too if it names them."""

    def __init__(self, function: Callable[..., Any], spaces: Spaces) -> None:
        self._function, self._layout = function, spaces.actions
        try:
            parameters = set(inspect.signature(function).parameters)
        except ValueError:  # Some built-in functions have no signature.
            parameters = set()
        self._keywords = parameters & {"agent", "mask"}

    def choose(self, waiting: Waiting) -> tuple[Column, Column, Column]:
        entries, propensities = [], []
        for turn in waiting.turns:
            keywords = {name: getattr(turn, name) for name in self._keywords}
            answer = self._function(turn.observation, **keywords)
            action, propensity = answer if isinstance(answer, Decision) else (answer, np.nan)
            entries.append(self._layout.from_environment(action))
            propensities.append(propensity)
        return np.array(entries), np.array(propensities, float), waiting.handles


class PolicyController(Controller):
    def __init__(self, subpolicy: Subpolicy, spaces: Spaces, rescale: bool, shared: bool) -> None:
        self._coding, self._layout = subpolicy.coding, spaces.actions
        self._features = match_features(subpolicy.coding.features, spaces.observations, shared)
        self._actions = ActionMatch(subpolicy.coding.actions, spaces.actions, rescale, shared)
        self._live = LivePolicy(subpolicy)
        # One number picks a mixture's component, and one each entry of the action.
        discrete = self._actions.table is not None
        self.draws = 1 if discrete else 1 + subpolicy.coding.actions.size

    def choose(self, waiting: Waiting) -> tuple[Column, Column, Column]:
        handles = waiting.handles
        if (known := handles != NEW).any():
            self._live.reward(handles[known], waiting.rewards[known])
        coded = self._coding.encode(self._features(waiting.columns), len(handles))
        allowed = self._actions.allowed(waiting.masks, len(handles))
        if allowed is not None and not allowed.any(axis=1).all():
            raise PolicyError(
                "The environment's mask allows none of the actions that the policy knows. "
                "Declare them all with --actions when training."
            )
        move = self._live.decide(coded, allowed, handles, _RowDraws(waiting.chance))
        propensity = move.propensity * self._actions.density_factor
        return self._actions.entries(move.action), propensity, move.handles

    def forget(self, handles: Sequence[int]) -> None:
        self._live.forget([handle for handle in handles if handle != NEW])


class _RowDraws:
    """Stands in for a random generator, and deals each row's own numbers in turn."""

    def __init__(self, chance: Column) -> None:
        self._left = chance

    def random(self, shape: tuple[int, int] | None = None) -> Column | float:
        """Without a shape, the next number of a single row."""
        count = 1 if shape is None else shape[1]
        dealt, self._left = self._left[:, :count], self._left[:, count:]
        return float(dealt.item()) if shape is None else dealt
