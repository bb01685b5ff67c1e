"""The policies that `auto` tries, and training them within a time budget."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backtrail.algorithms.registry import find_algorithm
from backtrail.evaluation.fitted_q import Executor
from backtrail.logs import Logs
from backtrail.policy import Policy, is_policy, load
from backtrail.spec import Actions, RunError, TrainOptions
from backtrail.training.fitting import fit
from backtrail.training.monitor import Progress
from backtrail.training.settings import resolve_settings

CLONE = "clone"

# Each kind's likeliest winners come first, since a budget drops the last.
_LADDERS: dict[str, list[tuple[str, dict[str, float]]]] = {
    "discrete": [
        ("cql", {"conservatism": 0.1}),
        ("cql", {"conservatism": 0.02}),
        ("iql", {"temperature": 10}),
        ("cql", {"conservatism": 0.5}),
        ("iql", {"temperature": 3}),
        ("bcq", {"threshold": 0.3}),
    ],
    "continuous": [
        ("iql", {"temperature": 3}),
        ("td3bc", {"alpha": 10}),
        ("td3bc", {"alpha": 100}),
        ("iql", {"temperature": 10}),
        ("td3bc", {"alpha": 1}),
    ],
    "composite": [],
}


@dataclass(frozen=True)
class Recipe:
    name: str
    """Also the name of its folder, and its key in `start`."""
    options: TrainOptions


def recipes(options: TrainOptions, actions: Actions, sampler: Any = None) -> list[Recipe]:
    """The clone, then the others. A `--set` key goes to the candidates that have it."""
    ladder = [("bc", {}), *_LADDERS[actions.kind]]
    given = {key.replace("-", "_"): value for key, value in options.set.items()}
    own = {name: set(find_algorithm(name, actions).model_fields) for name, _ in ladder}
    anyones = set().union(*own.values())
    found: dict[str, Recipe] = {}
    for algorithm, caution in ladder:
        settings = caution | {
            key: value
            for key, value in given.items()
            if key.removeprefix("algorithm.") in own[algorithm]
            or key.removeprefix("algorithm.") not in anyones
        }
        levels = [f"{key}-{settings[key]}" for key in caution]
        name = CLONE if algorithm == "bc" else "-".join([algorithm, *levels])
        chosen = options.replace(
            algorithm=algorithm, set=settings, budget=None, ray=None, workers=None
        )
        resolve_settings(chosen, actions, None, sampler)  # A wrong key stops all before any trains.
        found.setdefault(name, Recipe(name, chosen))
    return list(found.values())


@dataclass(frozen=True)
class Job:
    """One candidate's training, in a form that can travel to a worker."""

    recipe: Recipe
    logs: Logs
    start: Policy | None
    workspace: Path | None
    resume: bool
    deadline: float | None = None
    """On the wall clock, which workers share."""
    seconds: float | None = None
    """The most that this candidate may take."""
    objects: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class _Watch:
    """Ends a run at its time, or when the user interrupts another thread."""

    until: float | None
    interrupted: threading.Event | None
    every: int = 200

    def __call__(self, progress: Progress) -> bool:
        if self.interrupted is not None and self.interrupted.is_set():
            raise KeyboardInterrupt
        return self.until is not None and time.time() > self.until


def train_one(job: Job, interrupted: threading.Event | None = None) -> Policy | str:
    """The trained policy, or why there is none. The clone is never skipped."""
    folder = job.workspace / job.recipe.name if job.workspace else None
    saved = folder / "finished" if folder else None
    resume: bool | Policy = job.resume
    if job.resume and saved is not None and is_policy(saved):
        resume = load(saved)
    until = None
    if job.deadline is not None and job.seconds is not None:
        if time.time() > job.deadline and job.recipe.name != CLONE and isinstance(resume, bool):
            return "skipped: the budget ran out"
        until = min(job.deadline, time.time() + job.seconds)
    objects = dict(job.objects)
    objects["callbacks"] = [*objects.get("callbacks", ()), _Watch(until, interrupted)]
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    options = job.recipe.options
    try:
        policy = fit(job.logs, options, start=job.start, workspace=folder, resume=resume, **objects)
    except RunError as error:
        if job.recipe.name == CLONE:
            raise
        return f"failed: {error}"
    if saved is not None:
        policy.save(saved)
    return policy


def train_all(
    jobs: Sequence[Job], executor: Executor | None, say: Callable[[str], None]
) -> list[Policy | str]:
    """On the executor, or else in threads, since a small network keeps only one core busy."""
    if executor is not None:
        return executor(train_one, jobs)
    interrupted = threading.Event()

    def train(job: Job) -> Policy | str:
        began = time.perf_counter()
        outcome = train_one(job, interrupted)
        if isinstance(outcome, Policy):
            updates, seconds = outcome.training["updates"], time.perf_counter() - began
            say(f"{job.recipe.name}: {updates:,} updates in {seconds:.0f} s")
        return outcome

    first = jobs[0]
    # Users' own callbacks need not be thread-safe, and a cap on memory is for one run at a time.
    options = first.recipe.options
    alone = first.objects or options.memory or options.devices > 1 or not first.logs.in_memory
    if alone or len(jobs) == 1:
        return [train(job) for job in jobs]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        try:
            return list(pool.map(train, jobs))
        except BaseException:
            interrupted.set()
            pool.shutdown(cancel_futures=True)
            raise
