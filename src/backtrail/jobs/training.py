"""`train`: one algorithm or `auto`, here or on a cluster, with its checkpoints beside the result."""

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from backtrail import cluster
from backtrail.jobs.judging import with_verdict
from backtrail.jobs.learning import is_judged, learn
from backtrail.jobs.workspace import has_checkpoint, workspace_for
from backtrail.logs import Logs
from backtrail.policy import Policy, check_writable, is_policy, load
from backtrail.spec import OptionError, ReadOptions, TrainOptions, warn
from backtrail.storage import AnyPath, Location, StorageOptions
from backtrail.training.monitor import EVENTS

if TYPE_CHECKING:
    from backtrail.algorithms import Algorithm
    from backtrail.learners.registry import Learner
    from backtrail.models import EncoderConfig
    from backtrail.replay.samplers import Sampler
    from backtrail.training import Progress

_OBJECTS = ("algorithm", "encoder", "sampler")
_INHERITED = (
    "algorithm",
    "limit",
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
    out: AnyPath | None = None,
    start: Policy | AnyPath | None = None,
    resume: bool = False,
    algorithm: "str | Algorithm | Learner | None" = None,
    limit: str | Sequence[str] | None = None,
    holdout: float | None = None,
    effect_steps: int | None = None,
    env: str | None = None,
    updates: int | None = None,
    batch_size: int | None = None,
    hidden: str | Sequence[int] | None = None,
    encoder: "str | EncoderConfig | None" = None,
    frames: int | None = None,
    previous_action: bool | None = None,
    previous_reward: bool | None = None,
    sequence_length: int | None = None,
    gamma: float | None = None,
    n_step: int | None = None,
    sampler: "str | Sampler | None" = None,
    seed: int | None = None,
    set: Mapping[str, Any] | Sequence[str] | None = None,
    sample: bool | None = None,
    explore: float | None = None,
    policy_of: Mapping[Any, str] | Sequence[str] | None = None,
    budget: str | float | None = None,
    log_every: int | None = None,
    checkpoint_every: str | float | None = None,
    memory: str | int | None = None,
    hold: Literal["auto", "nothing", "raw", "transformed"] | None = None,
    devices: int | None = None,
    ray: str | None = None,
    workers: int | None = None,
    transform_workers: int | None = None,
    transforms: Any = (),
    callbacks: Sequence[Callable[["Progress"], Any]] = (),
    progress: bool = False,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Policy:
    """Learn a policy from logs.

    By default (`algorithm="auto"`) it fits several kinds of model, combines them by how well they
    predict held-out data, and judges the result. The verdict is in `policy.training["evaluation"]`.
    If the logs were read with an `action_table`, the policy can also choose actions that are new.

    The keywords that are not described here are the flags of `backtrail train`, with their
    defaults. Three of them also take an object of your own: `encoder`, `sampler`, and `algorithm`,
    which may be a function `fit(logs, options) -> Policy`.

    Args:
        logs: What `read` returned, or anything that it reads without further options. With
            `start`, that is read with the roles that the earlier policy remembers.
        out: A folder to save the policy in. Checkpoints are kept beside it until training ends.
        start: An earlier policy, or its path, to continue from. Its options stand where none are
            given.
        resume: Go on from the checkpoints of an interrupted run with the same `out`.
        transforms: Functions from episodes to episodes, which are applied before learning.
        callbacks: Functions that are given a network's `Progress`. One that returns true ends
            the training.
        progress: Print warnings about the logs, and what is being done, to standard error.
        storage_options: Settings for paths in cloud storage.
        **options: Earlier names of options. Any other raises an error that suggests the right name.

    Example:
        ```python
        import backtrail as bt

        logs = bt.read("decisions.csv", episode="user", time="sent_at", action="offer", reward="spend")
        policy = bt.train(logs, algorithm="linear", gamma=0, out="new-policy")
        print(policy.act({"visit": 2, "plan": "basic", "engagement": 3, "recent_discounts": 0}))
        ```
    """
    named = {name: value for name, value in locals().items() if name in TrainOptions.model_fields}
    options = {name: value for name, value in (named | options).items() if value is not None}
    objects = {k: options.pop(k) for k in _OBJECTS if not isinstance(options.get(k, ""), str)}
    if own := objects.get("algorithm"):
        options["algorithm"] = getattr(own, "name", None) or getattr(own, "__name__", "learner")
        if not hasattr(own, "update"):
            objects["learner"] = objects.pop("algorithm")
    objects |= {k: v for k, v in {"transforms": transforms, "callbacks": callbacks}.items() if v}
    reading = ReadOptions.parse({"storage_option": storage_options} if storage_options else {})
    return train_from(
        logs, reading, TrainOptions.parse(options), out, start, resume, progress, objects
    )


def train_from(
    source: Any,
    reading: ReadOptions,
    options: TrainOptions,
    out: AnyPath | None,
    start: Policy | AnyPath | None,
    resume: bool,
    progress: bool,
    objects: Mapping[str, Any],
) -> Policy:
    storage = reading.storage_option or None
    folder = None if out is None else Location(out, storage)
    if folder is not None:
        check_writable(folder)
    elif resume:
        raise OptionError("resume needs out=, the path that the interrupted run was given.")
    if start is not None:
        start = start if isinstance(start, Policy) else load(Location(start, storage))
        options = _inherit(options, start)
    if options.budget and options.algorithm != "auto":
        warn(f"--budget bounds only auto; {options.algorithm} takes the time that it needs.")

    with cluster.optional(options.ray, options.workers) as machines:
        if isinstance(source, Logs):
            logs = source
        elif start is not None:
            spec = next(iter(start.subpolicies.values())).spec
            logs = machines.read_for(
                source,
                start.read_options,
                spec,
                reading,
                memory=options.memory,
                known_actions=start.action_table,
            )
        else:
            logs = machines.read(source, memory=options.memory, **reading.given())
        # What `inspect` would say, such as a feature that gives the reward away.
        doubts = [finding.message for finding in logs.findings]
        if progress and logs.in_memory:
            doubts = logs.summary()["warnings"][len(logs.warnings) :]
        for doubt in doubts:
            warn(doubt)

        def fit(**kept: Any) -> Policy:
            context = {"start": start, "progress": progress, "objects": objects, **kept}
            policy = learn(logs, options, machines, **context)
            if is_judged(options):
                policy = with_verdict(policy, logs, options, machines.executor)
                seconds = time.perf_counter() - began
                policy = policy.replace(training={**policy.training, "seconds": seconds})
            return policy

        began = time.perf_counter()
        if folder is None:
            return fit()
        with workspace_for(folder, resume) as workspace:
            finished = load(folder) if resume and is_policy(folder) else None
            if resume and not (finished and finished.learner) and not has_checkpoint(workspace):
                warn(f"There is no checkpoint for {folder}, so training starts afresh.")
            policy = fit(workspace=workspace, resume=finished or resume)
            _save(policy, folder, workspace, keep_events=finished is not None)
    return policy


def _inherit(options: TrainOptions, earlier: Policy) -> TrainOptions:
    before = earlier.training.get("options", {})
    kept = {name: before[name] for name in _INHERITED if name in before}
    merged = TrainOptions.parse({"gamma": earlier.gamma} | kept | options.given())
    if merged.algorithm != before.get("algorithm", "auto"):
        return merged
    return merged.replace(set=before.get("set", {}) | options.set)


def _save(policy: Policy, out: Location, workspace: Path, keep_events: bool) -> None:
    """TensorBoard's events move into the policy, beside those of the run's earlier stretches."""
    events = workspace / EVENTS
    if keep_events and out.local is not None and (out.local / EVENTS).is_dir():
        shutil.copytree(out.local / EVENTS, events, dirs_exist_ok=True)
    for part in workspace.glob(f"*/{EVENTS}"):
        shutil.copytree(part, events / part.parent.name, dirs_exist_ok=True)
    policy.save(out, extra_files={EVENTS: events} if events.exists() else {})
