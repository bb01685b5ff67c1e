"""From logs that have been read to a policy, by any algorithm, here or on a cluster."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from backtrail.auto import choose
from backtrail.cluster.session import Cluster, OneMachine
from backtrail.learners import find_learner
from backtrail.learners.registry import run_learner
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import TrainOptions


def learn(
    logs: Logs,
    options: TrainOptions,
    machines: Cluster | OneMachine,
    *,
    start: Policy | None = None,
    workspace: Path | None = None,
    resume: bool | Policy = False,
    progress: bool = False,
    objects: Mapping[str, Any] | None = None,
) -> Policy:
    """`objects` are the keywords of `train` that no file can hold, such as callbacks."""
    context = {"start": start, "workspace": workspace, "progress": progress, **(objects or {})}
    if options.algorithm == "auto":
        machines.check(logs, workspace)
        return choose(
            logs, options, resume=bool(resume), executor=machines.executor, **context
        ).policy
    fit = find_learner(options.algorithm)
    if "learner" in context:
        fit = partial(run_learner, context.pop("learner"))
    return (fit or machines.fit)(logs, options, resume=resume, **context)
