"""From logs that have been read to a policy, by any algorithm, here or on a cluster."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.auto import TrainingRequest, fit_auto
from backtrail.auto.stages import Fit, UserOrder, fit_with_stages, on_cores
from backtrail.cluster.session import Cluster, OneMachine
from backtrail.evaluation.seen import SEEN_BY_ALL, seen_by
from backtrail.learners import find_learner
from backtrail.learners.record import learned_from
from backtrail.learners.registry import run_learner
from backtrail.learners.rules import RULES
from backtrail.learners.values import KINDS
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import OptionError, TrainOptions, warn


def is_judged(options: TrainOptions) -> bool:
    """Whether `train` gives a verdict with the policy."""
    return options.algorithm in ("auto", RULES) or bool(options.limit or options.holdout)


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
    stages: bool | None = None,
) -> Policy:
    """`objects` are the keywords of `train` that no file can hold, such as callbacks.

    With `stages`, which is the default where `is_judged`, the policy can be judged on these same logs.
    """
    rows, objects = logs.rows, dict(objects or {})
    stages = is_judged(options) if stages is None else stages
    if options.limit and options.algorithm not in ("auto", *KINDS):
        raise OptionError(
            f"{options.algorithm} cannot keep to a --limit. Use auto, {', '.join(KINDS)}."
        )
    if start is not None:
        start = _knowing_its_episodes(start, logs)
        if start.action_table is not None and logs.action_table is None:
            warn("The earlier policy has an action table, but these logs were read without one.")
    is_network = (
        options.algorithm != "auto"
        and not objects.get("learner")
        and not find_learner(options.algorithm)
    )
    if is_network and logs.action_table is not None:
        warn(
            f"{options.algorithm} ignores the action table, so it can learn nothing of an action that "
            "was never logged. auto, linear and trees use it."
        )
    if options.holdout is not None:
        logs, stages = _without_holdout(logs, options.holdout), False
    if options.algorithm == "auto":
        machines.check(logs, workspace)
        given = start, workspace, resume, progress, objects, machines.executor, stages
        policy = fit_auto(TrainingRequest(logs, options, *given))
    else:
        context = {"start": start, "resume": resume, "progress": progress, **objects}
        fit: Fit = partial(_fit_named, options=options, machines=machines, **context)
        if stages:
            is_ours = (
                options.algorithm in KINDS and not objects and isinstance(machines, OneMachine)
            )
            executor = on_cores(logs, options) if is_ours else None
            policy = fit_with_stages(fit, logs, options, start, workspace, executor)
        else:
            policy = fit(logs, workspace, False)
    return policy.replace(training={"training_rows": logs.rows, **policy.training, "rows": rows})


def _knowing_its_episodes(start: Policy, logs: Logs) -> Policy:
    """In another file, episodes that it saw have other identities, which its successors must know."""
    alone = start.replace(stages=())
    seen = [block.identity[seen_by(alone, block).acting == SEEN_BY_ALL] for block in logs.blocks()]
    return start.replace(trained_on=np.unique(np.concatenate([start.trained_on, *seen])))


def _without_holdout(logs: Logs, share: float) -> Logs:
    kept = UserOrder(logs).between(0, 1 - share)
    if not 0 < kept.episodes < logs.episodes:
        side = "train" if not kept.episodes else "judge"
        raise OptionError(f"--holdout {share:g} leaves none of these logs' users to {side} on.")
    return kept


def _fit_named(
    logs: Logs,
    workspace: Path | None,
    is_stage: bool,
    options: TrainOptions,
    machines: Cluster | OneMachine,
    **context: Any,
) -> Policy:
    own = context.pop("learner", None)
    if fit := partial(run_learner, own) if own else find_learner(options.algorithm):
        return fit(logs, options, workspace=workspace, is_stage=is_stage, **context)
    policy = machines.fit(logs, options, workspace=workspace, **context)
    return learned_from(policy, logs, context["start"])
