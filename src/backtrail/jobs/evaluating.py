"""`evaluate`, here or with its folds spread over a cluster."""

from collections.abc import Sequence
from typing import Any, Never

from backtrail import cluster, evaluation
from backtrail.evaluation import Evaluation
from backtrail.policy import PolicyLike
from backtrail.spec import OptionError, suggest


def evaluate(
    policy: PolicyLike,
    logs: Any,
    *,
    against: PolicyLike | None = None,
    horizon: int | None = None,
    gamma: float | None = None,
    effect_steps: int | None = None,
    limit: str | Sequence[str] = (),
    action_table: Any = None,
    seed: int = 0,
    memory: str | None = None,
    ray: str | None = None,
    workers: int | None = None,
    **options: Never,
) -> Evaluation:
    """Estimate a policy's value from logs alone, and say whether it beats the baseline.

    `policy` and `against` may each be a policy, its path, `"uniform"`, `"always:LABEL"`,
    `"column:NAME"` or a function. The other options are the flags of `backtrail evaluate`.
    """
    for unknown in options:
        hint = suggest(unknown, evaluate.__kwdefaults__ or (), "options")
        raise OptionError(f"unknown option {unknown!r}. {hint}")
    with cluster.optional(ray, workers) as machines:
        return evaluation.evaluate(
            policy,
            logs,
            against=against,
            horizon=horizon,
            gamma=gamma,
            effect_steps=effect_steps,
            limit=limit,
            action_table=action_table,
            seed=seed,
            memory=memory,
            executor=machines.executor,
        )
