"""Rules that imitate a policy. They see its choices and no outcome, so they add no optimism."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.coding import Statistics
from backtrail.coding.raw import RawCoding
from backtrail.episodes import Episodes
from backtrail.explanation.choices import choices, row_weights
from backtrail.learners.rows import CodedRows
from backtrail.learners.rules import RULES, rules_of
from backtrail.learners.rules.fitting import DEPTH
from backtrail.learners.rules.growing import Grower
from backtrail.learners.rules.wording import ALWAYS
from backtrail.policy import DEFAULT, Component, Decider, Grid, Policy, Regression
from backtrail.spec import ContinuousActions, LogSpec

_LEAST_GAIN = 0.01
"""A split must make the rules agree with the policy on this much more of the decisions."""


def can_imitate(policy: Policy) -> bool:
    """Rules choose a label, or one number."""
    spaces = [decider.coding.actions for decider in policy.deciders.values()]
    return all(x.kind == "discrete" or (x.kind == "continuous" and x.size == 1) for x in spaces)


@dataclass(frozen=True, eq=False)
class Imitation:
    """Without a `depth`, a policy that is rules already stands for itself."""

    original: Policy
    episodes: Episodes
    depth: int | None
    seed: int

    @cached_property
    def policy(self) -> Policy:
        """It has seen what the original has, and has no stages."""
        deciders = dict(self.original.deciders)
        deciders |= {name: self._imitating(deciders[name], own) for name, own in self._parts()}
        return self.original.replace(deciders=deciders, stages=(), learner=None)

    @cached_property
    def is_exact(self) -> bool:
        return self.policy.deciders == self.original.deciders

    @cached_property
    def rules(self) -> list[dict[str, Any]]:
        """Where agents have policies of their own, each rule names its agents."""
        found, total = [], row_weights(self.episodes).sum()
        for name, own in self._parts():
            decider, share = self.policy.deciders[name], row_weights(own).sum() / total
            for rule in rules_of(decider, CodedRows(own, decider.coding)) or ():
                parts = [rule["when"]] * (rule["when"] != ALWAYS)
                if own.agent is not None and len(self.policy.deciders) > 1:
                    agents = " or ".join(f'"{agent}"' for agent in np.unique(own.agent))
                    parts.insert(0, f"{self.original.agents.column} is {agents}")
                found.append(
                    rule | {"when": " and ".join(parts) or ALWAYS, "share": share * rule["share"]}
                )
        return found

    @cached_property
    def agreement(self) -> float | None:
        """The share of decisions on which the rules act as the policy does. None for numbers."""
        if self.original.spec.actions.kind != "discrete":
            return None
        own, other = (
            choices(each, self.episodes, self.seed) for each in (self.policy, self.original)
        )
        return float(
            np.average(np.minimum(own, other).sum(axis=1), weights=row_weights(self.episodes))
        )

    def of_stage(self, stage: Policy) -> Policy:
        return Imitation(stage, self.episodes, self.depth, self.seed).policy

    def saved(self) -> Policy:
        """With an imitation of each stage, so that it too can be judged on the training log."""
        if self.is_exact:
            return self.original
        training = {"algorithm": RULES, "imitates": self.original.version, "rules": self.rules}
        return self.policy.replace(
            stages=[*map(self.of_stage, self.original.stages)], training=training
        )

    def _parts(self) -> Iterator[tuple[str, Episodes]]:
        """Each decider that acts in these episodes, and its own."""
        if self.episodes.agent is None:
            yield self.original.name_for(), self.episodes
            return
        for name, places in self.original.agents.route(self.episodes.agent.tolist()).items():
            yield name, self.episodes.take(np.array(places))

    def _imitating(self, decider: Decider, episodes: Episodes) -> Decider:
        is_plain = isinstance(decider.coding, RawCoding)
        if (
            not self.depth
            and not is_plain
            and rules_of(decider, CodedRows(episodes, decider.coding))
        ):
            return decider
        features = episodes.spec.features
        if not is_plain:
            known = {feature.name for feature in decider.coding.features}
            features = tuple(feature for feature in features if feature.name in known)
        actions = decider.coding.actions
        spec = LogSpec(features=tuple(f for f in features if f.kind != "image"), actions=actions)
        rows = CodedRows(episodes, Statistics.of(episodes, spec, 0).coding(spec), self.seed)
        acting = Policy({DEFAULT: decider.with_rule(explore=0.0)})
        chosen, grower = choices(acting, episodes, self.seed), Grower(rows, self.depth or DEPTH)
        if isinstance(actions, ContinuousActions):
            grid = np.unique(np.quantile(chosen, np.linspace(0, 1, 65), method="nearest"))
            tree = grower.grow(-np.abs(chosen - grid), _LEAST_GAIN * chosen.std())
            return Decider(
                rows.coding,
                (Component(Grid.over(Regression(tree), grid, actions)),),
                decider.explore,
            )
        tree = grower.grow(chosen, _LEAST_GAIN)
        return Decider(rows.coding, (Component(Regression(tree)),), decider.explore)
