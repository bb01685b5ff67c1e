"""Which action table a policy is judged with: the log's, unless its own is the newer."""

from dataclasses import replace

import numpy as np

from backtrail.coding import Catalogue
from backtrail.episodes import ActionTable, Episodes, extend_actions, with_actions
from backtrail.policy import Policy
from backtrail.policy.baselines import Answers, FixedDistribution
from backtrail.spec import DiscreteActions, spell


def catalogue_of(policy: Policy) -> Catalogue | None:
    return next(iter(policy.subpolicies.values())).coding.catalogue


def among_actions_of(episodes: Episodes, policy: Policy) -> Policy:
    """The policy as it acts on these episodes."""
    table = episodes.action_table
    if table is None or _is_plain_rule(policy) or _has_newer_table(policy, episodes):
        return policy
    # Allowed sets say which of the rows that are no longer listed were on offer when.
    return policy.with_action_table(table.current() if episodes.allowed is None else table)


def with_actions_of(policy: Policy, episodes: Episodes) -> Episodes:
    """The episodes with the labels and descriptions that only the policy's table has."""
    own, logged = policy.action_table, episodes.spec.actions
    if own is None or not isinstance(logged, DiscreteActions):
        return episodes
    if episodes.action_table is None or _has_newer_table(policy, episodes):
        wider = extend_actions(logged, DiscreteActions(labels=own.labels))
        assert isinstance(wider, DiscreteActions)
        episodes, logged = with_actions(episodes, wider), wider
    table, own = episodes.action_table, own.describing(logged.labels)
    return episodes.replace(action_table=own if table is None else _filled(table, own))


def _is_plain_rule(policy: Policy) -> bool:
    scorers = (scorer for own in policy.subpolicies.values() for scorer in own.scorers)
    is_rule = any(isinstance(scorer, Answers | FixedDistribution) for scorer in scorers)
    return is_rule and catalogue_of(policy) is None


def _has_newer_table(policy: Policy, episodes: Episodes) -> bool:
    """Whether the log offers only what the policy was trained with, and it now has other actions."""
    table, catalogue = episodes.action_table, catalogue_of(policy)
    if table is None or catalogue is None or episodes.allowed is not None:
        return False
    offered = set(map(spell, table.current().labels))
    has_others = (catalogue.known < 0).any() or offered - set(map(spell, catalogue.table.labels))
    return bool(has_others) and offered <= set(map(spell, catalogue.trained))


def _filled(table: ActionTable, other: ActionTable) -> ActionTable:
    """With the other's descriptions where it has none. The two have the same labels."""
    blank = ~table.listed
    for feature in table.features:
        column = table.columns[feature.name].reshape(len(table), -1)
        blank &= (column < 0 if feature.kind == "category" else np.isnan(column)).all(axis=1)
    features, columns = list(table.features), {k: v.copy() for k, v in table.columns.items()}
    theirs = {feature.name: feature for feature in other.features}
    for place, feature in enumerate(features):
        given = theirs.get(feature.name)
        if given is None or (given.kind, given.shape) != (feature.kind, feature.shape):
            continue
        values = other.columns[feature.name][blank]
        if feature.kind == "category":
            levels = tuple(dict.fromkeys(feature.categories + given.categories))
            code = {level: number for number, level in enumerate(levels)}
            values = np.array([*(code[level] for level in given.categories), -1])[values]
            features[place] = feature.replace(categories=levels)
        columns[feature.name][blank] = values
    return replace(table, features=tuple(features), columns=columns)
