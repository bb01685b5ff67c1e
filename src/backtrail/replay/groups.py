"""Which agents' episodes feed which policy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column, Episodes, EpisodeSource, used_spec, with_actions
from backtrail.spec import ContinuousActions, DiscreteActions, LogSpec, OptionError, suggest

DEFAULT = "default"


@dataclass(frozen=True)
class PolicyAgents:
    """The agents that share a policy, or all if `agents` is None, and what they use of the log."""

    spec: LogSpec
    agents: tuple[str, ...] | None = None

    def members(self, episodes: Episodes) -> Column:
        if self.agents is None or episodes.agent is None:
            return np.ones(len(episodes), bool)
        return np.isin(episodes.agent, self.agents)

    def select(self, episodes: Episodes) -> Episodes:
        """Its own episodes, with actions numbered as in `spec`."""
        if self.agents is None:
            return episodes
        return with_actions(episodes.take(self.members(episodes)), self.spec.actions)

    def blocks(self, source: EpisodeSource) -> Iterator[Episodes]:
        blocks = (self.select(source.block(index)) for index in range(len(source.block_rows)))
        return filter(len, blocks)


def find_groups(source: EpisodeSource, policy_of: Mapping[str, str]) -> dict[str, PolicyAgents]:
    """By policy name. Agents that `policy_of` leaves out share the policy "default"."""
    if not policy_of:
        return {DEFAULT: PolicyAgents(source.spec)}
    used: dict[str, list[LogSpec]] = {}
    for block in map(source.block, range(len(source.block_rows))):
        if block.agent is None:
            raise OptionError("policy_of needs logs with agents. Read them with agent=COLUMN.")
        for agent in np.unique(block.agent):
            used.setdefault(str(agent), []).append(used_spec(block.take(block.agent == agent)))
    for agent in sorted(policy_of.keys() - used.keys()):
        raise OptionError(f"The logs have no agent {agent!r}. {suggest(agent, used, 'agents')}")
    groups = {}
    for name in sorted({policy_of.get(agent, DEFAULT) for agent in used}):
        agents = tuple(agent for agent in used if policy_of.get(agent, DEFAULT) == name)
        groups[name] = PolicyAgents(
            _union(source.spec, [s for a in agents for s in used[a]]), agents
        )
    return groups


def _union(whole: LogSpec, parts: list[LogSpec]) -> LogSpec:
    """What any of the parts uses, in the order of the whole."""
    by_size = sorted((f for part in parts for f in part.features), key=lambda f: f.size)
    widest = {feature.name: feature for feature in by_size}
    features = tuple(widest[f.name] for f in whole.features if f.name in widest)
    actions, spaces = whole.actions, [part.actions for part in parts]
    if isinstance(actions, DiscreteActions):
        taken = {label for s in spaces if isinstance(s, DiscreteActions) for label in s.labels}
        labels = tuple(label for label in actions.labels if label in taken)
        actions = actions.model_copy(update={"labels": labels})
    elif isinstance(actions, ContinuousActions):
        longest = max(spaces, key=lambda space: space.size)
        alike = [s for s in spaces if isinstance(s, ContinuousActions) and s.size == longest.size]
        low = tuple(np.min([space.low for space in alike], axis=0).tolist())
        high = tuple(np.max([space.high for space in alike], axis=0).tolist())
        actions = longest.model_copy(update={"low": low, "high": high})
    return LogSpec(features=features, actions=actions)
