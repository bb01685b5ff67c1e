"""What every trained policy remembers, whatever learned it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from backtrail.evaluation.seen import remember
from backtrail.learners.stack import STACK, Share
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import TrainOptions


def finished(
    policy: Policy, logs: Logs, options: TrainOptions, start: Policy | None, seconds: float
) -> Policy:
    """With its acting rule, and a record of its training. What the learner recorded itself stays."""
    policy = learned_from(policy, None if len(policy.trained_on) else logs, start)
    record: dict[str, Any] = {
        "algorithm": options.algorithm,
        "rows": logs.rows,
        "updates": 0,
        "global_step": start.training.get("global_step", 0) if start else 0,
        "updates_per_second": 0.0,
        "parameters": sum(s.parameters for d in policy.subpolicies.values() for s in d.scorers),
        "options": options.model_dump(mode="json", exclude_unset=True),
        **policy.training,
        "seconds": seconds,
    }
    rule = {name: value for name, value in options.given().items() if name in ("sample", "explore")}
    policy = policy.with_rule(**rule)
    return policy.replace(read_options=logs.options, gamma=options.gamma, training=record)


def learned_from(policy: Policy, logs: Logs | None, start: Policy | None = None) -> Policy:
    """The policy, knowing that these episodes are no evidence for it, nor those that `start` saw."""
    identities, prints = [policy.trained_on], [policy.fingerprints]
    if start is not None:
        identities.append(start.trained_on)
        prints.append(start.fingerprints[~np.isin(start.fingerprints, policy.fingerprints)])
    policy = policy.replace(fingerprints=np.sort(np.concatenate(prints)))
    if logs is not None:
        identities += [block.identity for block in logs.blocks()]
        policy = remember(policy, logs.blocks())
    return policy.replace(trained_on=np.unique(np.concatenate(identities)))


def candidate_row(name: str, algorithm: str, chosen: bool = False, **facts: Any) -> dict[str, Any]:
    """One row of a record's `candidates`."""
    unknown = {"difference": dict.fromkeys(("estimate", "low", "high")), "score": None, "note": ""}
    return {"name": name, "algorithm": algorithm, **unknown, "chosen": chosen, **facts}


def gain_of(gain: float, error: float, sign: int) -> dict[str, Any]:
    """A row's `difference`, in the user's sign, and its `score`, of which more is better."""
    low, high = sign * gain - 1.96 * error, sign * gain + 1.96 * error
    return {
        "difference": {"estimate": sign * gain, "low": low, "high": high},
        "score": gain - error,
    }


def stack_rows(
    shares: Mapping[str, Share], gains: Mapping[str, tuple[float, float]], sign: int, prefix: str
) -> list[dict[str, Any]]:
    """A row for each member, and one for their stack. `sign` is -1 where less is better."""
    rows = {
        name: candidate_row(prefix + name, s.kind, weight=s.weight) for name, s in shares.items()
    }
    rows[STACK] = candidate_row(prefix + STACK, STACK, chosen=True)
    return [
        row | (gain_of(*gains[name], sign) if name in gains else {}) for name, row in rows.items()
    ]
