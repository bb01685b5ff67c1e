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

    Rows that the policy learned from are judged by one of its stages that was trained without
    them, or else left out.

    Args:
        policy: A policy, its path, `"uniform"`, `"always:LABEL"`, `"column:NAME"`, or a function
            from the feature columns to actions.
        logs: What `read` returned, or anything that it reads. That is read with the roles that the
            policy remembers.
        against: The baseline, in any form that `policy` takes. By default, the logging policy.
        horizon: Count only this many steps of each episode.
        gamma: The discount per step. 0 gives the mean reward per decision. By default the
            policy's own, or 0.99.
        effect_steps: Your word that no action has an effect after this many steps, beyond what
            the features show. It narrows the interval for long episodes.
        limit: Limits to judge, such as `"cost<=0.02"` or `"share:mail<=0.3"`. `better` needs all
            of them to hold.
        action_table: A table that describes the actions, or a newer one than the policy's. The
            policy chooses among its rows, and similar actions are pooled where each is rare.
        seed: Fixes the folds and resamples.
        memory: A cap on the data held in memory, such as `"1GB"`. A larger log is sampled by user.
        ray: The address of a Ray cluster to run on, or `"local"`.
        workers: How many of that cluster's workers to use.
        **options: There are no others. A misspelled one raises an error that suggests the right name.

    Example:
        ```python
        import backtrail as bt

        logs = bt.read("decisions.csv", episode="user", time="sent_at", action="offer", reward="spend")
        found = bt.evaluate("always:tips", logs, gamma=0)
        print(found.verdict, found.difference)
        ```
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
