"""A policy's decisions in running episodes, with the history that its views need."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.coding import ACTION, REWARD
from backtrail.collect.collector import Collector
from backtrail.episodes import Column, Columns
from backtrail.policy.distribution import Distribution
from backtrail.policy.subpolicy import Subpolicy
from backtrail.spec import DiscreteActions

NEW = 0
"""Stands in for the handle of an episode that is about to begin. No real handle is zero."""

# Short chunks keep the memory per running episode small.
_CHUNK_LENGTH = 8


@dataclass(slots=True)
class Move:
    distribution: Distribution
    action: Column
    propensity: Column
    handles: Column
    """What to pass with each episode's next observation."""


class LivePolicy:
    """Rollouts and the server both decide through this, so that they see what training saw."""

    def __init__(self, subpolicy: Subpolicy) -> None:
        self.subpolicy = subpolicy
        self._collector: Collector | None = None
        self._episodes = 0
        if subpolicy.has_memory:
            actions = subpolicy.coding.actions
            discrete = isinstance(actions, DiscreteActions)
            self._collector = Collector(
                subpolicy.views,
                spec={ACTION: ((), np.int32) if discrete else ((actions.size,), np.float32)},
                initial_state={name: rows[0] for name, rows in subpolicy.initial_state(1).items()},
                chunk_length=_CHUNK_LENGTH,
                slots=16,
                keep=False,
            )

    def decide(
        self,
        coded: Columns,
        allowed: Column | None,
        handles: Column,
        rng: Any,
        offered: Subpolicy | None = None,
    ) -> Move:
        """One decision in each episode, from coded observations.

        `offered` is the same subpolicy over another action table.
        """
        subpolicy, collector = offered or self.subpolicy, self._collector
        if collector is None:
            distribution, _ = subpolicy.distribution(subpolicy.inputs_of(coded), {}, allowed)
            return Move(distribution, *distribution.draw(rng), handles)

        handles = self._see(collector, coded, handles)
        waiting = collector.inputs(handles)
        # The collector sums raw rewards, which are coded only now that they are complete.
        inputs = {
            name: subpolicy.coding.reward_inputs(waiting[name])
            if view.column == REWARD
            else waiting[name]
            for name, view in subpolicy.views.items()
        }
        distribution, state = subpolicy.distribution(inputs, waiting.state, allowed)
        action, propensity = distribution.draw(rng)
        collector.act(handles, subpolicy.coding.action_inputs(action), state=state)
        return Move(distribution, action, propensity, handles)

    def reward(self, handles: Any, rewards: Any) -> None:
        """Credit each episode's latest decision."""
        if self._collector is not None and self.subpolicy.sees_rewards:
            self._collector.reward(handles, rewards)

    def forget(self, handles: Any) -> None:
        if self._collector is not None:
            self._collector.leave(handles)

    def _see(self, collector: Collector, coded: Columns, handles: Column) -> Column:
        new, handles = handles == NEW, handles.copy()
        count = int(new.sum())
        if count < len(new):
            seen = {name: column[~new] for name, column in coded.items()}
            collector.observe(handles[~new], seen, terminated=False, truncated=False)
        if count:
            episodes = range(self._episodes, self._episodes + count)
            first = {name: column[new] for name, column in coded.items()}
            handles[new] = collector.start(first, episode=episodes)
            self._episodes += count
        return handles
