"""Functions run as Ray tasks, whose errors and warnings arrive as if they had run here."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import ray
from ray.cloudpickle import dumps, loads

from backtrail.spec import BacktrailWarning, OptionError, RunError, import_modules, warn
from backtrail.spec.user_modules import imported

_WAIT_SECONDS = 8


@dataclass(frozen=True)
class TaskResult:
    """What a function returned on a worker, and what it warned of."""

    value: Any
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> "TaskResult":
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


def wait_for(resource: Literal["CPU", "GPU"], count: int) -> None:
    """Ray would queue work for ever on a cluster that others have filled."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while (free := ray.available_resources().get(resource, 0)) < count:
        if time.monotonic() > deadline:
            raise OptionError(
                f"The cluster has {free:g} free {resource}(s), and this needs {count}. "
                "Lower --workers, wait for other jobs to end, or add nodes."
            )
        time.sleep(0.1)


@dataclass(frozen=True)
class DriverContext:
    """What gives relative paths and users' registered names the same meaning on a worker."""

    folder: str = field(default_factory=os.getcwd)
    modules: tuple[tuple[str, Path], ...] = field(default_factory=lambda: tuple(imported))

    def enter(self) -> None:
        with suppress(OSError):  # A node may lack the folder, and need none.
            os.chdir(self.folder)
        for name, folder in self.modules:
            import_modules([name], folder)


def usable_gpus() -> int:
    """The cluster's GPUs, unless its nodes have a build of JAX that cannot use them."""

    def backend() -> str:
        import jax

        return jax.default_backend()

    gpus = int(ray.cluster_resources().get("GPU", 0))
    if not gpus:
        return 0
    wait_for("GPU", 1)
    with plain_errors():
        if ray.get(ray.remote(num_cpus=0, num_gpus=1)(backend).remote()) == "gpu":
            return gpus
    warn("The cluster has GPUs, but its JAX is built without them, so the work runs on CPUs.")
    return 0


@ray.remote  # type: ignore[untyped-decorator]
def _call(driver: DriverContext, function: Callable[[Any], Any], argument: Any) -> bytes:
    driver.enter()
    # As bytes, or its arrays would lie in Ray's shared memory, which the result has to outlive.
    return bytes(dumps(TaskResult.of(function, argument)))


@dataclass(frozen=True)
class Executor:
    """A parallel map that keeps the order. Ray runs a task again if its worker is lost."""

    concurrency: int
    gpus: int = 0

    def __call__(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
        wait_for("CPU", 1)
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
                    running[task.remote(DriverContext(), shared, argument)] = place
                while running:
                    finish_one()
            finally:
                for unfinished in running:
                    ray.cancel(unfinished, force=True)
        return [results[place] for place in sorted(results)]

    def call(self, work: Callable[[], Any]) -> Any:
        """Run one function on a worker."""
        return self(lambda _: work(), [None])[0]
