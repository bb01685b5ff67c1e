"""Which subpolicy acts for which agent."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.episodes import ActionTable, Column, Episodes
from backtrail.policy.decisions import joint_actions, label_places
from backtrail.policy.distribution import Distribution
from backtrail.policy.history import in_blocks
from backtrail.policy.parser import RowError, RowParser
from backtrail.policy.subpolicy import Subpolicy
from backtrail.spec import Feature, LogError, LogSpec, ReadOptions, spell, suggest

DEFAULT = "default"
"""The name of the subpolicy for every agent that `policy_of` does not list."""


@dataclass(frozen=True, eq=False, repr=False)
class Agents:
    """The part of a policy that acts: its subpolicies, whom each acts for, and how rows are read."""

    subpolicies: Mapping[str, Subpolicy]
    policy_of: Mapping[str, str]
    read_options: ReadOptions

    @cached_property
    def spec(self) -> LogSpec:
        """The features and actions of all agents together."""
        codings = [subpolicy.coding for subpolicy in self.subpolicies.values()]
        widest: dict[str, Feature] = {}
        for feature in (feature for coding in codings for feature in coding.features):
            if feature.name not in widest or feature.size > widest[feature.name].size:
                widest[feature.name] = feature
        actions = joint_actions([coding.actions for coding in codings])
        return LogSpec(features=tuple(widest.values()), actions=actions)

    @cached_property
    def label_places(self) -> dict[str, Column | None]:
        """Where each subpolicy's labels stand among those of `spec`, unless they are the same."""
        joint = self.spec.actions
        return {
            name: label_places(own.coding.actions, joint)
            if joint.kind == "discrete" and own.coding.actions != joint
            else None
            for name, own in self.subpolicies.items()
        }

    @cached_property
    def has_memory(self) -> bool:
        return any(subpolicy.has_memory for subpolicy in self.subpolicies.values())

    @property
    def action_table(self) -> ActionTable | None:
        catalogue = next(iter(self.subpolicies.values())).coding.catalogue
        return None if catalogue is None else catalogue.table

    def over(self, table: ActionTable) -> "Agents":
        return replace(
            self, subpolicies={k: own.over(table) for k, own in self.subpolicies.items()}
        )

    @cached_property
    def parsers(self) -> dict[str, RowParser]:
        """For each subpolicy, what reads rows that come as dicts."""
        return {
            name: RowParser(subpolicy.coding, self.read_options, self.spec.actions)
            for name, subpolicy in self.subpolicies.items()
        }

    @property
    def column(self) -> str:
        """The column that names a row's agent."""
        return self.read_options.agent or "agent"

    def name_for(self, agent: Any = None) -> str:
        """The name of the subpolicy that acts for an agent."""
        name = DEFAULT if agent is None else self.policy_of.get(spell(agent), DEFAULT)
        if name in self.subpolicies:
            return name
        if agent is None and len(self.subpolicies) == 1:
            return next(iter(self.subpolicies))
        if agent is None:
            agents = ", ".join(self.policy_of)
            raise LogError(
                f"This policy acts for several agents, so {self.column!r} is needed: {agents}."
            )
        hint = suggest(spell(agent), self.policy_of, "agents")
        raise LogError(f"This policy does not act for the agent {spell(agent)!r}. {hint}")

    def route(self, agents: Iterable[Any]) -> dict[str, list[int]]:
        """From each row's agent, or None, to the rows of each subpolicy. It raises `RowError`."""
        places: dict[str, list[int]] = {}
        for place, agent in enumerate(agents):
            try:
                places.setdefault(self.name_for(agent), []).append(place)
            except LogError as error:
                raise RowError(place, self.column, str(error)) from None
        return places

    def distributions_over(self, episodes: Episodes) -> Iterator[tuple[Column, Distribution]]:
        """Block by block: places among `episodes.observations()`, and what is done there."""
        if episodes.agent is None:
            yield from in_blocks(self.subpolicies[self.name_for()], episodes)
            return
        rows = np.concatenate([np.arange(episodes.rows), episodes.after_rows])
        for name, places in sorted(self.route(episodes.agent.tolist()).items()):
            own = np.isin(np.arange(len(episodes)), places)
            where = np.flatnonzero(own[episodes.episode_of_row][rows])
            for entries, distribution in in_blocks(self.subpolicies[name], episodes.take(own)):
                yield where[entries], distribution
