"""Rules that imitate a policy. They see its choices and no outcome, so they add no optimism."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from backtrail.coding import Statistics, with_catalogue
from backtrail.coding.raw import RawCoding
from backtrail.episodes import Column, Episodes
from backtrail.evaluation.tables import among_actions_of
from backtrail.explanation.choices import choices, row_weights
from backtrail.explanation.kinds import kind_of
from backtrail.learners.rows import CodedRows
from backtrail.learners.rules import RULES, rules_among_many, rules_of
from backtrail.learners.rules.fitting import DEPTH
from backtrail.learners.rules.growing import Grower
from backtrail.learners.rules.wording import ALWAYS, Describe
from backtrail.policy import DEFAULT, Component, Grid, Policy, Regression, Subpolicy
from backtrail.policy.scorer import NEVER
from backtrail.spec import ContinuousActions, LogSpec

_LEAST_GAIN = 0.01
"""A split must make the rules agree with the policy on this much more of the decisions."""


def can_imitate(policy: Policy) -> bool:
    """Rules choose a label, or one number."""
    spaces = [subpolicy.coding.actions for subpolicy in policy.subpolicies.values()]
    return all(x.kind == "discrete" or (x.kind == "continuous" and x.size == 1) for x in spaces)


@dataclass(frozen=True, eq=False)
class Imitation:
    """Without a `depth`, a policy that is rules already stands for itself."""

    original: Policy
    episodes: Episodes
    depth: int | None
    seed: int
    importance: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def policy(self) -> Policy:
        """It has seen what the original has, and has no stages."""
        subpolicies = dict(self.original.subpolicies)
        subpolicies |= {
            name: self._imitating(subpolicies[name], own) for name, own in self._parts()
        }
        return self.original.replace(subpolicies=subpolicies, stages=(), learner=None)

    @cached_property
    def is_exact(self) -> bool:
        return self.policy.subpolicies == self.original.subpolicies

    @cached_property
    def rules(self) -> list[dict[str, Any]]:
        """Where agents have policies of their own, each rule names its agents."""
        found, total = [], row_weights(self.episodes).sum()
        for name, own in self._parts():
            subpolicy, share = self.policy.subpolicies[name], row_weights(own).sum() / total
            rows = CodedRows(own, subpolicy.coding)
            for rule in rules_of(subpolicy, rows, self._picks(name, own)) or ():
                parts = [rule["when"]] * (rule["when"] != ALWAYS)
                if own.agent is not None and len(self.policy.subpolicies) > 1:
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
        return float(np.average(own.minimum(other).sum(axis=1), weights=row_weights(self.episodes)))

    def _picks(self, name: str, episodes: Episodes) -> Describe:
        """A rule names one action, where a policy over a table picks many of one kind."""
        subpolicy = self.original.subpolicies[name]
        if (catalogue := subpolicy.coding.catalogue) is None or not subpolicy.reads_actions:
            return lambda _: {}
        chosen, weight = self._chosen(subpolicy, episodes), row_weights(episodes)
        return lambda rows: {
            "picks": kind_of(catalogue.table, (weight * rows) @ chosen, self.importance)
        }

    def _chosen(self, subpolicy: Subpolicy, episodes: Episodes) -> Any:
        return choices(Policy({DEFAULT: subpolicy.with_rule(explore=0.0)}), episodes, self.seed)

    def of_stage(self, stage: Policy) -> Policy:
        stage = among_actions_of(self.episodes, stage)
        return Imitation(stage, self.episodes, self.depth, self.seed).policy

    def saved(self) -> Policy:
        """With an imitation of each stage, so that it too can be judged on the training log."""
        if self.is_exact:
            return self.original
        training = {"algorithm": RULES, "imitates": self.original.version, "rules": self.rules}
        stages, table = [*map(self.of_stage, self.original.stages)], self.policy.action_table
        policy = self.policy.replace(stages=stages, training=training)
        return policy if table is None else policy.with_action_table(table.current())

    def _parts(self) -> Iterator[tuple[str, Episodes]]:
        """Each subpolicy that acts in these episodes, and its own."""
        if self.episodes.agent is None:
            yield self.original.name_for(), self.episodes
            return
        for name, places in self.original.agents.route(self.episodes.agent.tolist()).items():
            yield name, self.episodes.take(np.array(places))

    def _imitating(self, subpolicy: Subpolicy, episodes: Episodes) -> Subpolicy:
        is_plain = isinstance(subpolicy.coding, RawCoding)
        if (
            not self.depth
            and not is_plain
            and rules_of(subpolicy, CodedRows(episodes, subpolicy.coding))
        ):
            return subpolicy
        features = episodes.spec.features
        if not is_plain:
            known = {feature.name for feature in subpolicy.coding.features}
            features = tuple(feature for feature in features if feature.name in known)
        actions = subpolicy.coding.actions
        spec = LogSpec(features=tuple(f for f in features if f.kind != "image"), actions=actions)
        coding = Statistics.of(episodes, spec, 0).coding(spec)
        if (catalogue := subpolicy.coding.catalogue) is not None:
            coding = with_catalogue(
                coding, catalogue.table, np.append(catalogue.logged, 0)[catalogue.known]
            )
        rows, chosen = CodedRows(episodes, coding, self.seed), self._chosen(subpolicy, episodes)
        grower = Grower(rows, self.depth or DEPTH)
        if isinstance(actions, ContinuousActions):
            grid = np.unique(np.quantile(chosen, np.linspace(0, 1, 65), method="nearest"))
            tree = grower.grow(-np.abs(chosen - grid), _LEAST_GAIN * chosen.std())
            return Subpolicy(
                rows.coding,
                (Component(Grid.over(Regression(tree), grid, actions)),),
                subpolicy.explore,
            )
        if not rows.has_many_options:
            tree = grower.grow(chosen.toarray(), _LEAST_GAIN)
        elif subpolicy.has_memory or is_plain:
            tree = rules_among_many(rows, lambda block: chosen[block].toarray(), grower.depth)
        else:
            # No few rules could agree with it, so they keep what they can of its predicted value.
            scores = partial(_priced_scores, subpolicy, subpolicy.coding.inputs(episodes))
            tree = rules_among_many(rows, scores, grower.depth)
        return Subpolicy(rows.coding, (Component(Regression(tree)),), subpolicy.explore)


def _priced_scores(subpolicy: Subpolicy, coded: Mapping[str, Column], rows: slice) -> Column:
    inputs = {key: coded[view.column][rows] for key, view in subpolicy.views.items()}
    each = [own["scores"] for own in subpolicy.offset(subpolicy.outputs(inputs, {}, None)[0])]
    scores = np.tensordot(subpolicy.rule.shares, each, 1)
    return np.asarray(np.maximum(scores, scores.min(where=scores > NEVER / 1e6, initial=0)))
