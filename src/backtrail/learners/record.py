"""What every trained policy remembers, whatever learned it."""

from typing import Any

import numpy as np

from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import TrainOptions


def finished(
    policy: Policy, logs: Logs, options: TrainOptions, start: Policy | None, seconds: float
) -> Policy:
    """With its acting rule, and a record of its training. What the learner recorded itself stays."""
    if not len(policy.trained_on):
        policy = learned_from(policy, logs)
    if start is not None:
        policy = policy.replace(trained_on=np.union1d(policy.trained_on, start.trained_on))
    record: dict[str, Any] = {
        "algorithm": options.algorithm,
        "rows": logs.rows,
        "updates": 0,
        "global_step": start.training.get("global_step", 0) if start else 0,
        "updates_per_second": 0.0,
        "parameters": sum(s.parameters for d in policy.deciders.values() for s in d.scorers),
        "options": options.model_dump(mode="json", exclude_unset=True),
        **policy.training,
        "seconds": seconds,
    }
    rule = {name: value for name, value in options.given().items() if name in ("sample", "explore")}
    policy = policy.with_rule(**rule)
    return policy.replace(read_options=logs.options, gamma=options.gamma, training=record)


def learned_from(policy: Policy, logs: Logs) -> Policy:
    """The policy, knowing that these episodes are no evidence for it."""
    identities = [policy.trained_on, *(block.identity for block in logs.blocks())]
    return policy.replace(trained_on=np.unique(np.concatenate(identities)))
