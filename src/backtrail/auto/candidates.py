"""Training the networks that `auto` tries, within a time budget."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backtrail.evaluation.fitted_q import Executor
from backtrail.logs import Logs
from backtrail.policy import Policy, is_policy, load
from backtrail.spec import RunError, TrainOptions
from backtrail.training import Progress, fit
from backtrail.training.control import CLONE


@dataclass(frozen=True)
class Candidate:
    """One network's training, in a form that can travel to a worker."""

    name: str
    options: TrainOptions
    logs: Logs
    start: Policy | None
    folder: Path | None
    resume: bool
    deadline: float | None = None
    """On the wall clock, which workers share."""
    seconds: float | None = None
    """The most that this candidate may take."""
    objects: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class _Timer:
    """Ends a run at its time, or when the user interrupts another thread."""

    until: float | None
    interrupted: threading.Event | None
    every: int = 200

    def __call__(self, progress: Progress) -> bool:
        if self.interrupted is not None and self.interrupted.is_set():
            raise KeyboardInterrupt
        return self.until is not None and time.time() > self.until


def train_one(candidate: Candidate, interrupted: threading.Event | None = None) -> Policy | str:
    """The trained policy, or why there is none. The clone is never skipped."""
    folder, is_clone = candidate.folder, candidate.name == CLONE
    saved = folder / "finished" if folder else None
    resume: bool | Policy = candidate.resume
    if resume and saved is not None and is_policy(saved):
        resume = load(saved)
    until = None
    if candidate.deadline is not None and candidate.seconds is not None:
        if time.time() > candidate.deadline and not is_clone and isinstance(resume, bool):
            return "skipped: the budget ran out"
        until = min(candidate.deadline, time.time() + candidate.seconds)
    context = {"start": candidate.start, "workspace": folder, "resume": resume, **candidate.objects}
    context["callbacks"] = [*candidate.objects.get("callbacks", ()), _Timer(until, interrupted)]
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        policy = fit(candidate.logs, candidate.options, **context)
    except RunError as error:
        if is_clone:
            raise
        return f"failed: {error}"
    if saved is not None:
        policy.save(saved)
    return policy


def train_all(
    candidates: Sequence[Candidate], executor: Executor | None, say: Callable[[str], None]
) -> list[Policy | str]:
    """On the executor, or else in threads, since a small network keeps only one core busy."""
    if executor is not None:
        return executor(train_one, candidates)
    interrupted = threading.Event()

    def train(candidate: Candidate) -> Policy | str:
        began = time.perf_counter()
        outcome = train_one(candidate, interrupted)
        if isinstance(outcome, Policy):
            updates, seconds = outcome.training["updates"], time.perf_counter() - began
            say(f"{candidate.name}: {updates:,} updates in {seconds:.0f} s")
        return outcome

    first = candidates[0]
    # Users' own callbacks need not be thread-safe, and a cap on memory is for one run at a time.
    options = first.options
    alone = first.objects or options.memory or options.devices > 1 or not first.logs.in_memory
    if alone or len(candidates) == 1:
        return [train(candidate) for candidate in candidates]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        try:
            return list(pool.map(train, candidates))
        except BaseException:
            interrupted.set()
            pool.shutdown(cancel_futures=True)
            raise
