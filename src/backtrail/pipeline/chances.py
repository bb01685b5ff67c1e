"""Rows whose propensities a policy wrote. What the config states of chances never applies to them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from backtrail.logs import read
from backtrail.logs.ingest.profile import BY_POLICY
from backtrail.logs.ingest.roles import UNIFORM
from backtrail.policy import Policy
from backtrail.spec import Actions, ReadOptions, spell
from backtrail.tables.details import content_of, with_details

_ROUNDING = 1e-3


def states_chances(options: ReadOptions) -> bool:
    """Whether `propensity` holds chances, and not the name of a column."""
    return options.propensity == UNIFORM or "=" in (options.propensity or "")


def marked_by_policy(table: pa.Table) -> pa.Table:
    return with_details(table, roles={**content_of((), table.schema).roles, BY_POLICY: True})


def written_by_any(policies: Sequence[Policy], table: pa.Table, roles: ReadOptions) -> bool:
    """Whether each row's propensity is the chance that one of these gives to the action taken."""
    try:
        episodes = read(table, **roles.given()).load()
        if episodes.propensity is None:
            return False
        matched = np.zeros(episodes.rows, bool)
        for policy in policies:
            for places, distribution in policy.distributions_over(episodes):
                own = _labels(distribution.actions)
                is_row = places < episodes.rows
                rows = places[is_row]
                taken = np.array([*map(own.index, _labels(episodes.spec.actions))])[
                    episodes.action[rows]
                ]
                chances = distribution.probabilities[is_row][np.arange(len(rows)), taken]
                matched[rows] |= np.abs(chances - episodes.propensity[rows]) < _ROUNDING
    except ValueError:  # They lack a column or an action of the policy, so it did not write them.
        return False
    return bool(matched.all())


def _labels(actions: Actions) -> list[str]:
    return [spell(label) for label in getattr(actions, "labels", ())]
