"""One worker's part in data-parallel training."""

import io
import logging
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import ray
from ray.cloudpickle import dumps

from backtrail.cluster.mesh import joined_processes
from backtrail.cluster.pool import pooled
from backtrail.cluster.tasks import DriverContext, TaskResult
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import RunError, TrainOptions
from backtrail.training import Progress, fit
from backtrail.training.parallel import ProcessGroup


@dataclass(frozen=True, kw_only=True)
class Assignment:
    logs: Logs
    options: TrainOptions
    arguments: Mapping[str, Any]
    """Those of `fit` that need nothing special."""
    transforms: Any
    actors: int
    """That run the transforms, for all workers together."""
    actor_processors: int
    callback_periods: tuple[int, ...]
    driver: DriverContext


def work(stored: Any, coordinator: Any) -> None:
    """An error that leaves here makes Ray Train restart all workers."""
    try:
        with joined_processes() as processes:
            outcome = TaskResult.of(_train, ray.get(stored), processes, coordinator)
            if processes.rank == 0:
                ray.get(coordinator.tell.remote("result", dumps(outcome)))
    except Exception as error:
        if not _may_pass(error):
            # No answer comes: the driver ends the run, which Ray Train would start again.
            ray.get(coordinator.ask.remote("error", _serialised(error)))
        raise


def _train(job: Assignment, processes: ProcessGroup, coordinator: Any) -> Policy:
    job.driver.enter()
    logging.disable(logging.INFO)  # Ray Train turns these on, and they would reach the user.
    leads, transforms = processes.rank == 0, job.transforms
    if leads:
        ray.get(coordinator.tell.remote("start"))
    if transforms:
        own = max(len(range(processes.rank, job.actors, processes.size)), 1)
        transforms = pooled(transforms, own, job.actor_processors, job.driver)
    # Every worker wakes for a callback, so that all make the same calls, but only the first asks.
    callbacks = [
        _Callback(partial(_ask, coordinator, place) if leads else lambda _: None, every)
        for place, every in enumerate(job.callback_periods)
    ]
    with redirect_stderr(_Forwarded(coordinator) if leads else io.StringIO()):
        more = {"transforms": transforms, "callbacks": callbacks, "processes": processes}
        return fit(job.logs, job.options, **job.arguments, **more)


@dataclass(frozen=True)
class _Callback:
    call: Callable[[Progress], Any]
    every: int

    def __call__(self, progress: Progress) -> Any:
        return self.call(progress)


def _ask(coordinator: Any, place: int, progress: Progress) -> Any:
    question = place, progress.step, dict(progress.metrics), dumps(progress.policy())
    return ray.get(coordinator.ask.remote("callback", question))


class _Forwarded(io.StringIO):
    """Standard error, which the driver prints."""

    def __init__(self, coordinator: Any) -> None:
        super().__init__()
        self._coordinator = coordinator

    def write(self, text: str) -> int:
        ray.get(self._coordinator.tell.remote("text", text))
        return len(text)


def _may_pass(error: Exception) -> bool:
    """Whether this is what a worker sees when another one, or a node, is lost."""
    lost = jax.errors.JaxRuntimeError, ray.exceptions.RayError, ConnectionError, TimeoutError
    return isinstance(error, lost) or "gloo" in str(error).lower()


def _serialised(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error))
    error.add_note(f"On a Ray worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
    try:
        serialised: bytes = dumps(error)
        ray.cloudpickle.loads(serialised)
    except Exception:  # Not every exception can be rebuilt from its arguments.
        serialised = dumps(RunError(f"A worker failed.\n{trace}"))
    return serialised
