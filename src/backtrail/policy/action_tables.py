"""Reading a newer action table for a policy."""

from typing import Any

import numpy as np

from backtrail.episodes import ActionTable
from backtrail.logs import read_action_table
from backtrail.policy.agents import Agents
from backtrail.policy.decisions import is_set
from backtrail.policy.offered import is_uniform
from backtrail.spec import spell, warn
from backtrail.storage import StorageOptions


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
