"""`train`: one algorithm or `auto`, here or on a cluster, with its checkpoints beside the result."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from backtrail import cluster
from backtrail import storage as files
from backtrail.jobs.workspace import has_checkpoint, workspace_for
from backtrail.logs import Logs
from backtrail.policy import Policy, check_writable, is_policy, load
from backtrail.spec import OptionError, ReadOptions, TrainOptions, warn
from backtrail.storage.locations import Location
from backtrail.training.monitor import EVENTS

_OBJECTS = ("algorithm", "encoder", "sampler")
_INHERITED = (
    "algorithm",
    "batch_size",
    "gamma",
    "n_step",
    "sampler",
    "sequence_length",
    "sample",
    "explore",
    "policy_of",
)


def train(
    logs: Any,
    *,
    out: Location | None = None,
    start: Policy | Location | None = None,
    resume: bool = False,
    transforms: Any = (),
    callbacks: Sequence[Any] = (),
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Policy:
    """Learn a policy from logs. The options are the flags of `backtrail train`.

    `algorithm`, `encoder` and `sampler` take a name, or an object of your own. With `out`, the
    policy is saved there, checkpoints are kept meanwhile, and `resume` continues from them.
    `start` is an earlier policy to continue, whose options stand where none are given.
    """
    options = {name: value for name, value in options.items() if value is not None}
    objects = {k: options.pop(k) for k in _OBJECTS if not isinstance(options.get(k, ""), str)}
    if "algorithm" in objects:
        options["algorithm"] = objects["algorithm"].name
    objects |= {k: v for k, v in {"transforms": transforms, "callbacks": callbacks}.items() if v}
    reading = ReadOptions.parse({"storage_option": storage_options} if storage_options else {})
    return train_from(
        logs, reading, TrainOptions.parse(options), out, start, resume, progress, objects
    )


def train_from(
    source: Any,
    reading: ReadOptions,
    options: TrainOptions,
    out: Location | None,
    start: Policy | Location | None,
    resume: bool,
    progress: bool,
    objects: Mapping[str, Any],
) -> Policy:
    storage = reading.storage_option or None
    if resume and out is None:
        raise OptionError("resume needs out=, the path that the interrupted run was given.")
    if out is not None:
        check_writable(out, storage)
    earlier = (
        start
        if start is None or isinstance(start, Policy)
        else load(start, storage_options=storage)
    )
    if earlier is not None:
        options = _inherit(options, earlier)
    if options.budget and options.algorithm != "auto":
        warn(f"--budget bounds only auto; {options.algorithm} makes all of its --updates.")

    with cluster.optional(options.ray, options.workers) as machines:
        if isinstance(source, Logs):
            logs = source
        elif earlier is not None:
            spec = next(iter(earlier.deciders.values())).spec
            logs = machines.read_for(
                source, earlier.read_options, spec, reading, memory=options.memory
            )
        else:
            logs = machines.read(source, memory=options.memory, **reading.given())

        if progress and logs.in_memory:
            # What `inspect` would say, such as a feature that gives the reward away.
            for doubt in logs.summary()["warnings"][len(logs.warnings) :]:
                warn(doubt)
        with nullcontext() if out is None else workspace_for(out, resume) as workspace:
            finished = None
            if resume and out is not None and is_policy(out, storage):
                finished = load(out, storage_options=storage)
            nothing_kept = finished is None or finished.learner is None
            if resume and out and workspace and nothing_kept and not has_checkpoint(workspace):
                warn(f"There is no checkpoint for {files.redact(out)}, so training starts afresh.")
            more = {"workspace": workspace, "progress": progress, **objects}
            if options.algorithm == "auto":
                machines.check(logs, workspace)
                policy = _choose(
                    logs, options, earlier, resume=resume, executor=machines.executor, **more
                )
            else:
                policy = machines.fit(
                    logs, options, start=earlier, resume=finished or resume, **more
                )
            if out is not None and workspace is not None:
                _save(policy, out, storage, workspace, keep_events=finished is not None)
    return policy


def _inherit(options: TrainOptions, earlier: Policy) -> TrainOptions:
    before = earlier.training.get("options", {})
    kept = {name: before[name] for name in _INHERITED if name in before}
    merged = TrainOptions.parse({"gamma": earlier.gamma} | kept | options.given())
    if merged.algorithm != before.get("algorithm", "auto"):
        return merged
    return merged.replace(set=before.get("set", {}) | options.set)


def _choose(logs: Logs, options: TrainOptions, earlier: Policy | None, **more: Any) -> Policy:
    from backtrail.auto import choose

    if earlier is not None and np.isin(logs.block(0).identity, earlier.trained_on).mean() > 0.9:
        warn(
            "The earlier policy has learned from nearly all of these episodes, so few are left to "
            "judge its successors by. Give newer logs, or name an --algorithm."
        )
    return choose(logs, options, start=earlier, **more).policy


def _save(policy: Policy, out: Location, storage: Any, workspace: Path, keep_events: bool) -> None:
    """TensorBoard's events move into the policy, beside those of the run's earlier stretches."""
    events, local = workspace / EVENTS, files.local_path(out)
    if keep_events and local is not None and (local / EVENTS).is_dir():
        shutil.copytree(local / EVENTS, events, dirs_exist_ok=True)
    for part in workspace.glob(f"*/{EVENTS}"):
        shutil.copytree(part, events / part.parent.name, dirs_exist_ok=True)
    policy.save(
        out, storage_options=storage, extra_files={EVENTS: events} if events.exists() else {}
    )
