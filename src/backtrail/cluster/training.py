"""Data-parallel training on Ray Train, as the driver sees it."""

import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.cloudpickle import dumps, loads
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from backtrail.cluster.coordinator import ENVIRONMENT, RESTARTS, Coordinator
from backtrail.cluster.tasks import DriverContext, plain_errors, stored, wait_for
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import OptionError, RunError, TrainOptions, warn
from backtrail.training import Progress
from backtrail.training.checkpoints import CHECKPOINT
from backtrail.training.monitor import Callback
from backtrail.training.settings import resolve_settings

_SECONDS_FOR_A_NEW_NODE = 30
_SECONDS_TO_ABORT = 20


def fit(
    logs: Logs,
    options: TrainOptions,
    scratch: Path,
    workers: int,
    gpus: int,
    *,
    workspace: Path | None = None,
    resume: bool | Policy = False,
    transforms: Any = (),
    callbacks: Sequence[Callback] = (),
    **arguments: Any,
) -> Policy:
    """As `training.fit`. Callbacks run here, on the driver, while the workers wait."""
    from backtrail.cluster.worker import Assignment, work

    began, options = time.perf_counter(), _shared_among(options, workers)
    if not options.policy_of:  # A mistyped name should not wait for workers to start.
        resolve_settings(options, logs.spec.actions, *map(arguments.get, ("algorithm", "sampler")))
    wait_for("CPU", workers)
    checkpoints = (workspace or scratch).absolute()
    if not resume:
        # Workers always resume, since they cannot tell a restart from the start.
        (checkpoints / CHECKPOINT).unlink(missing_ok=True)
    actors = max(options.transform_workers or 0, workers)
    job = Assignment(
        logs=logs,
        options=options,
        arguments=arguments | {"workspace": checkpoints, "resume": resume or True},
        transforms=transforms,
        actors=actors,
        # Without spare CPUs the actors share the workers', rather than wait for ever.
        actor_processors=int(ray.available_resources().get("CPU", 0) >= workers + actors),
        callback_periods=tuple(getattr(one, "every", options.log_every) for one in callbacks),
        driver=DriverContext(),
    )
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    with plain_errors():
        stored_job = stored(job)
        coordinator = ray.remote(
            num_cpus=0,
            max_concurrency=workers + RESTARTS + 4,
            scheduling_strategy=here,
            runtime_env={"env_vars": ENVIRONMENT},
        )(Coordinator).remote()
        try:
            coordinator.train.remote(dumps(work), [stored_job], workers, gpus, str(scratch))
            policy = _supervise(coordinator, workers, callbacks, workspace)
        except BaseException:
            ray.wait([coordinator.abort.remote()], timeout=_SECONDS_TO_ABORT)
            raise
        finally:
            ray.kill(coordinator)
    return policy.replace(training={**policy.training, "seconds": time.perf_counter() - began})


def _shared_among(options: TrainOptions, workers: int) -> TrainOptions:
    if options.devices > 1:
        raise OptionError("On Ray each worker has one device. Use --workers instead of --devices.")
    if not options.batch_size % workers:
        return options
    fitting = options.batch_size + -options.batch_size % workers
    if "batch_size" in options.model_fields_set:
        raise OptionError(
            f"{workers} workers cannot share a batch of {options.batch_size} equally. "
            f"Use --batch-size {fitting}."
        )
    return options.replace(batch_size=fitting)


def _supervise(
    coordinator: Any, workers: int, callbacks: Sequence[Callback], workspace: Path | None
) -> Policy:
    policy: Policy | None = None
    starts, whole_at = 0, time.monotonic()
    kept = (
        " Continue from the last checkpoint, if there is one, with --resume." if workspace else ""
    )
    while True:
        message = ray.get(coordinator.listen.remote(1))
        if message is None:
            if ray.cluster_resources().get("CPU", 0) >= workers:
                whole_at = time.monotonic()
            elif time.monotonic() - whole_at > _SECONDS_FOR_A_NEW_NODE:
                raise RunError(
                    f"The cluster lost a node, and is now too small for {workers} workers. "
                    f"Add a node or lower --workers.{kept}"
                )
            continue
        whole_at = time.monotonic()
        match message.kind:
            case "start":
                if starts:
                    warn("A worker was lost. Training resumes from the last checkpoint.")
                starts += 1
            case "text":
                print(message.value, end="", file=sys.stderr, flush=True)
            case "callback":
                place, step, metrics, current = message.value
                answer = callbacks[place](Progress(step, metrics, partial(loads, current)))
                coordinator.answer.remote(message.question, answer)
            case "result":
                policy = loads(message.value).unwrap()
            case "error":
                raise loads(message.value)
            case "end" if policy is not None:
                return policy
            case "end":
                raise RunError(f"Training on Ray kept failing.{kept}\n{message.value}")
