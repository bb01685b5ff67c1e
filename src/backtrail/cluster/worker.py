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

from backtrail.cluster.pool import pooled
from backtrail.cluster.tasks import Outcome, enter_folder
from backtrail.cluster.team import joined_team
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import RunError, TrainOptions
from backtrail.training import Progress, fit
from backtrail.training.team import Team


@dataclass(frozen=True, kw_only=True)
class Job:
    logs: Logs
    options: TrainOptions
    arguments: Mapping[str, Any]
    """Those of `fit` that need nothing special."""
    transforms: Any
    actors: int
    """That run the transforms, for all workers together."""
    actor_processors: int
    callback_periods: tuple[int, ...]
    folder: str


def work(stored: Any, foreman: Any) -> None:
    """An error that leaves here makes Ray Train restart all workers."""
    try:
        with joined_team() as team:
            outcome = Outcome.of(_train, ray.get(stored), team, foreman)
            if team.rank == 0:
                ray.get(foreman.tell.remote("result", dumps(outcome)))
    except Exception as error:
        if not _may_pass(error):
            # No answer comes: the driver ends the run, which Ray Train would start again.
            ray.get(foreman.ask.remote("error", _serialised(error)))
        raise


def _train(job: Job, team: Team, foreman: Any) -> Policy:
    enter_folder(job.folder)
    logging.disable(logging.INFO)  # Ray Train turns these on, and they would reach the user.
    leads, transforms = team.rank == 0, job.transforms
    if leads:
        ray.get(foreman.tell.remote("start"))
    if transforms:
        own = max(len(range(team.rank, job.actors, team.size)), 1)
        transforms = pooled(transforms, own, job.actor_processors, job.folder)
    # Every worker wakes for a callback, so that all make the same calls, but only the first asks.
    callbacks = [
        _Callback(partial(_ask, foreman, place) if leads else lambda _: None, every)
        for place, every in enumerate(job.callback_periods)
    ]
    with redirect_stderr(_Forwarded(foreman) if leads else io.StringIO()):
        more = {"transforms": transforms, "callbacks": callbacks, "team": team}
        return fit(job.logs, job.options, **job.arguments, **more)


@dataclass(frozen=True)
class _Callback:
    call: Callable[[Progress], Any]
    every: int

    def __call__(self, progress: Progress) -> Any:
        return self.call(progress)


def _ask(foreman: Any, place: int, progress: Progress) -> Any:
    question = place, progress.step, dict(progress.metrics), dumps(progress.policy())
    return ray.get(foreman.ask.remote("callback", question))


class _Forwarded(io.StringIO):
    """Standard error, which the driver prints."""

    def __init__(self, foreman: Any) -> None:
        super().__init__()
        self._foreman = foreman

    def write(self, text: str) -> int:
        ray.get(self._foreman.tell.remote("text", text))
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
