"""Functions run as Ray tasks, whose errors and warnings arrive as if they had run here."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.cloudpickle import dumps, loads

from backtrail.spec import BacktrailWarning, OptionError, RunError, warn

_WAIT_SECONDS = 8


@dataclass(frozen=True)
class Outcome:
    """What a function returned on a worker, and what it warned of."""

    value: Any
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> "Outcome":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", BacktrailWarning)
            value = function(*arguments)
        ours = (str(one.message) for one in caught if one.category is BacktrailWarning)
        return cls(value, tuple(dict.fromkeys(ours)))

    def unwrap(self) -> Any:
        for message in self.warnings:
            warn(message)
        return self.value


@contextmanager
def own_errors() -> Iterator[None]:
    """Raise a worker's own error instead of Ray's wrapping of it."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        cause.add_note(f"On a Ray worker:\n{error}")
        raise cause from None


@contextmanager
def plain_errors() -> Iterator[None]:
    """For the driver: `own_errors`, and Ray's failures as ours."""
    try:
        with own_errors():
            yield
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray could not finish the work: {error}") from error


def stored(value: Any) -> Any:
    """Put a value in Ray's object store, from which each node fetches it once."""
    try:
        return ray.put(value)
    except TypeError as error:
        raise OptionError(
            f"Something in this job cannot be sent to Ray's workers: {error.__cause__ or error}. "
            "Give a class instead of an object, and open files and connections inside it."
        ) from None


def wait_for_processors(count: int) -> None:
    """Ray would queue work for ever on a cluster that others have filled."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while (free := ray.available_resources().get("CPU", 0)) < count:
        if time.monotonic() > deadline:
            raise OptionError(
                f"The cluster has {free:g} free CPU(s), and this needs {count}. Lower --workers, "
                "wait for other jobs to end, or add nodes."
            )
        time.sleep(0.1)


def enter_folder(folder: str) -> None:
    """Let relative paths mean on a worker what they mean on the driver, if it has that folder."""
    with suppress(OSError):
        os.chdir(folder)


@ray.remote  # type: ignore[untyped-decorator]
def _call(folder: str, function: Callable[[Any], Any], argument: Any) -> bytes:
    enter_folder(folder)
    # As bytes, or its arrays would lie in Ray's shared memory, which the result has to outlive.
    return bytes(dumps(Outcome.of(function, argument)))


@dataclass(frozen=True)
class Executor:
    """A parallel map that keeps the order. Ray runs a task again if its worker is lost."""

    concurrency: int
    gpus: int = 0

    def __call__(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
        wait_for_processors(1)
        task, shared = _call.options(num_gpus=self.gpus), stored(function)
        running: dict[Any, int] = {}
        results: dict[int, Any] = {}

        def finish_one() -> None:
            [done], _ = ray.wait(list(running))
            results[running.pop(done)] = loads(ray.get(done)).unwrap()

        with plain_errors():
            try:
                for place, argument in enumerate(arguments):
                    if len(running) == self.concurrency:
                        finish_one()
                    running[task.remote(os.getcwd(), shared, argument)] = place
                while running:
                    finish_one()
            finally:
                for unfinished in running:
                    ray.cancel(unfinished, force=True)
        return [results[place] for place in sorted(results)]

    def call(self, work: Callable[[], Any]) -> Any:
        """Run one function on a worker."""
        return self(lambda _: work(), [None])[0]
