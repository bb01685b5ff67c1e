"""Reading a newer action table for a policy, and saying where it is unlike the last."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from backtrail.coding import CATEGORIES, MISSING, NUMBERS, UNKNOWN, Catalogue
from backtrail.episodes import ActionTable, Column
from backtrail.logs import read_action_table
from backtrail.policy.agents import Agents
from backtrail.policy.decisions import is_set
from backtrail.policy.offered import is_uniform
from backtrail.spec import spell, warn
from backtrail.storage import StorageOptions

_FEWEST = 10
"""Fewer values than this say little about a column."""
_FAR, _NARROWER = 5, 20
"""In standard deviations at training; and how many times less a column may vary."""


def listed(source: Any) -> Any:
    """A log's table also has rows for actions that have since gone, which must not be offered."""
    return source.current() if isinstance(source, ActionTable) else source


def key_of(policy: Agents) -> str:
    """The column that says which action a row describes."""
    if (table := policy.action_table) is not None:
        return table.key
    return next(filter(is_set, policy.read_options.action), "action")


def read_table_for(policy: Agents, source: Any, storage: StorageOptions = None) -> ActionTable:
    """With the features that the policy reads or, if it reads none, whichever the table has."""
    catalogue = next(iter(policy.subpolicies.values())).coding.catalogue
    like = catalogue.table if catalogue and catalogue.coding.features else None
    options = policy.read_options.replace(storage_option=storage or {})
    table = read_action_table(source, key_of(policy), like, options)
    for subpolicy in policy.subpolicies.values():
        if subpolicy.reads_actions or any(map(is_uniform, subpolicy.scorers)):
            continue
        catalogue = subpolicy.coding.over(table).catalogue
        if catalogue and len(new := np.flatnonzero(catalogue.known < 0)):
            warn(
                f"This policy did not learn from the features of actions, so only exploration can "
                f"choose the {len(new):,} new one{'s' * (len(new) > 1)}, such as "
                f"{spell(table.labels[new[0]])!r}. Train it with --action-table."
            )
            break
    return table


def warn_of_changes(earlier: Agents, newer: Agents) -> None:
    """A column in other units or spellings is read without fault, and gives wrong choices."""
    before, after = (
        next(iter(own.subpolicies.values())).coding.catalogue for own in (earlier, newer)
    )
    assert after is not None
    if respelled := _respelled(after):
        warn(
            f"The action table has {respelled[0]!r} where the policy knows {respelled[1]!r}, so that "
            f"counts as a new action. If they are one, spell {after.table.key!r} as in the logs."
        )
    for name, change in _changed_columns(before, after) if before else ():
        warn(
            f"The action table's column {name!r} has changed: {change}. Check its spelling and "
            "units, or train again with this table."
        )


def _respelled(catalogue: Catalogue) -> tuple[str, str] | None:
    """A new label, and one that has gone and differs from it only by case, spaces or zeros."""

    def bare(text: str) -> str:
        return text.strip().casefold().lstrip("0")

    gone = np.setdiff1d(np.arange(len(catalogue.trained)), catalogue.known)
    earlier = {bare(text := spell(catalogue.trained[at])): text for at in gone}
    new = (spell(catalogue.table.ids[at]) for at in np.flatnonzero(catalogue.known < 0))
    return next(((text, earlier[bare(text)]) for text in new if bare(text) in earlier), None)


def _changed_columns(before: Catalogue, after: Catalogue) -> Iterator[tuple[str, str]]:
    coding, start = after.coding, 0
    for place, name in enumerate(coding.vocabularies):
        codes = after.inputs[CATEGORIES][:, place]
        present, unseen = np.sum(codes != MISSING), np.sum(codes == UNKNOWN)
        if present >= _FEWEST and unseen > present / 2:
            yield name, f"training never met {unseen:,} of its {present:,} values"
    for feature in coding.numeric_features:
        entries, start = slice(start, start + feature.size), start + feature.size
        old, new = (_present(own, feature.name, entries) for own in (before, after))
        if min(len(old), len(new)) < _FEWEST or not np.ptp(old):
            continue
        if np.median(abs(new)) > _FAR:
            yield feature.name, "most of its values lie far outside those at training"
        elif 0 < new.std() < old.std() / _NARROWER:
            yield feature.name, "its values vary far less than they did"


def _present(catalogue: Catalogue, name: str, entries: slice) -> Column:
    """A feature's standardised values, without the missing ones."""
    values = catalogue.inputs[NUMBERS][:, entries]
    return np.extract(~np.isnan(catalogue.table.columns[name]), values)
