"""A quick copy of the logging policy."""

import numpy as np

from backtrail.learners.record import learned_from
from backtrail.learners.sample import sample_users
from backtrail.learners.values import needs_network, rows_by_policy
from backtrail.logs import Logs
from backtrail.policy import Component, Policy, Regression, Subpolicy
from backtrail.spec import TrainOptions

_MOST_BOOSTED = 32


def clone_logger(logs: Logs, options: TrainOptions) -> Policy | None:
    """The policy that draws labels with the chances that boosted trees find in the log.

    None where that takes a network, which `bc` trains: for numbers, images, memory, and allowed
    actions, whose chances are a softmax over a different set in each row.
    """
    if logs.spec.actions.kind != "discrete" or needs_network(logs.spec, options):
        return None
    sample, subpolicies = sample_users(logs, options.memory), {}
    policy_of: dict[str, str] = {}
    for name, agents, rows in rows_by_policy(sample, options):
        if rows.allowed is not None:
            return None
        model = (
            rows.logger
            if rows.options <= _MOST_BOOSTED
            else rows.constant(np.log(rows.counts + 0.5))
        )
        subpolicies[name] = Subpolicy(rows.coding, (Component(Regression(model), sample=True),))
        policy_of |= dict.fromkeys(agents, name)
    record = {"algorithm": "clone", "rows": logs.rows, "updates": 0}
    policy = Policy(subpolicies, policy_of, logs.options, options.gamma, training=record)
    return learned_from(policy, sample)
