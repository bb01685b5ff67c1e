"""The three things that can act in a rollout: chance, a function, and a policy."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from backtrail.episodes import Column
from backtrail.policy.live import NEW, Player
from backtrail.rollouts.copies import Turn
from backtrail.rollouts.environments import Spaces
from backtrail.rollouts.matching import ActionMatch, match_features
from backtrail.spec import LogError, PolicyError

if TYPE_CHECKING:
    from backtrail.policy import Decider


class Decision(NamedTuple):
    """What a function may return in place of a bare action, to have its propensity recorded."""

    action: Any
    propensity: float


@dataclass(frozen=True, slots=True)
class Situation:
    """The agents of one group that have to act, with a row each."""

    turns: Sequence[Turn]
    columns: dict[str, Column]
    masks: Column | None
    rewards: Column
    handles: Column
    """From the chooser's last answer for each agent, or `NEW`."""
    chance: Column
    """Uniform numbers in 0..1, as many per row as the chooser asks for."""


class Chooser(Protocol):
    @property
    def chances(self) -> int:
        """The random numbers that one decision uses up."""

    def choose(self, situation: Situation) -> tuple[Column, Column, Column]:
        """The entries of each action, its propensity (NaN if unknown), and the agents' handles."""

    def forget(self, handles: Sequence[int]) -> None: ...


class AtRandom:
    """Uniform among the allowed actions, or between the bounds; see `_unbounded` for no bounds."""

    def __init__(self, spaces: Spaces) -> None:
        self._layout = spaces.actions
        self.chances = spaces.actions.size

    def choose(self, situation: Situation) -> tuple[Column, Column, Column]:
        layout, chance = self._layout, situation.chance
        entries, propensity = np.empty(chance.shape), np.ones(len(chance))
        for place, (low, high) in enumerate(zip(layout.low, layout.high, strict=True)):
            share = chance[:, place]
            if layout.discrete[place] and situation.masks is not None:
                start = layout.mask_starts[place]
                ranks = situation.masks[:, start : start + layout.counts[place]].cumsum(axis=1)
                if not ranks[:, -1].all():
                    raise LogError("The environment asks for an action, but its mask allows none.")
                entries[:, place] = low + (ranks > (share * ranks[:, -1])[:, None]).argmax(axis=1)
                propensity /= ranks[:, -1]
            elif layout.bounded[place]:
                width = high - low + layout.whole[place]
                values = low + share * width
                entries[:, place] = np.floor(values) if layout.whole[place] else values
                propensity /= width or 1
            else:
                entries[:, place], density = _unbounded(share, low, high)
                propensity *= density
        return entries, propensity, situation.handles

    def forget(self, handles: Sequence[int]) -> None:
        """There is no history to drop."""


def _unbounded(share: Column, low: float, high: float) -> tuple[Column, Column]:
    """Values and densities: logistic on the whole line, and exponential from a single bound."""
    if np.isinf(low) and np.isinf(high):
        return np.log(share / (1 - share)), share * (1 - share)
    return (low - np.log(share) if np.isinf(high) else high + np.log(share)), share


class ByFunction:
    """`function(observation)`, with the keywords `agent` and `mask` too if it names them."""

    chances = 0

    def __init__(self, function: Callable[..., Any], spaces: Spaces) -> None:
        self._function, self._layout = function, spaces.actions
        try:
            parameters = set(inspect.signature(function).parameters)
        except ValueError:  # Some built-in functions have no signature.
            parameters = set()
        self._keywords = parameters & {"agent", "mask"}

    def choose(self, situation: Situation) -> tuple[Column, Column, Column]:
        entries, propensities = [], []
        for turn in situation.turns:
            keywords = {name: getattr(turn, name) for name in self._keywords}
            answer = self._function(turn.observation, **keywords)
            action, propensity = answer if isinstance(answer, Decision) else (answer, np.nan)
            entries.append(self._layout.from_environment(action))
            propensities.append(propensity)
        return np.array(entries), np.array(propensities, float), situation.handles

    def forget(self, handles: Sequence[int]) -> None:
        """The function keeps its own history, if any."""


class ByPolicy:
    def __init__(self, decider: "Decider", spaces: Spaces, rescale: bool, shared: bool) -> None:
        self._coding, self._layout = decider.coding, spaces.actions
        self._features = match_features(decider.coding.features, spaces.observations, shared)
        self._actions = ActionMatch(decider.coding.actions, spaces.actions, rescale, shared)
        self._player = Player(decider)
        # One number picks a mixture's component, and one each entry of the action.
        discrete = self._actions.table is not None
        self.chances = 1 if discrete else 1 + decider.coding.actions.size

    def choose(self, situation: Situation) -> tuple[Column, Column, Column]:
        handles = situation.handles
        if (known := handles != NEW).any():
            self._player.reward(handles[known], situation.rewards[known])
        coded = self._coding.encode(self._features(situation.columns), len(handles))
        allowed = self._actions.allowed(situation.masks, len(handles))
        if allowed is not None and not allowed.any(axis=1).all():
            raise PolicyError(
                "The environment's mask allows none of the actions that the policy knows. "
                "Declare them all with --actions when training."
            )
        move = self._player.decide(coded, allowed, handles, _Dealer(situation.chance))
        propensity = move.propensity * self._actions.density_factor
        return self._actions.entries(move.action), propensity, move.handles

    def forget(self, handles: Sequence[int]) -> None:
        self._player.forget([handle for handle in handles if handle != NEW])


class _Dealer:
    """Stands in for a random generator, and deals each row's own numbers in turn."""

    def __init__(self, chance: Column) -> None:
        self._left = chance

    def random(self, shape: tuple[int, int] | None = None) -> Column | float:
        """Without a shape, the next number of a single row."""
        count = 1 if shape is None else shape[1]
        dealt, self._left = self._left[:, :count], self._left[:, count:]
        return float(dealt.item()) if shape is None else dealt
