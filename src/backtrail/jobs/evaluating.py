"""`evaluate`, here or with its folds spread over a cluster."""

from typing import TYPE_CHECKING, Any

from backtrail import cluster

if TYPE_CHECKING:
    from backtrail.evaluation import Evaluation


def evaluate(
    policy: Any, logs: Any, *, ray: str | None = None, workers: int | None = None, **options: Any
) -> "Evaluation":
    """Estimate a policy's value from logs alone, and say whether it beats the baseline.

    `policy` and `against` may each be a policy, its path, `"uniform"`, `"always:LABEL"`,
    `"column:NAME"` or a function. The other options are `horizon`, `gamma`, `seed` and `memory`.
    """
    from backtrail import evaluation

    with cluster.optional(ray, workers) as machines:
        return evaluation.evaluate(policy, logs, executor=machines.executor, **options)
