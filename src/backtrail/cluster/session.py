"""One handle for the jobs that can move to Ray, and its counterpart for one machine."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backtrail.cluster.connection import check_size, connected
from backtrail.spec import LogSpec, OptionError, ReadOptions, TrainOptions
from backtrail.storage import Location

if TYPE_CHECKING:
    from backtrail.cluster.tasks import Executor
    from backtrail.logs import Logs
    from backtrail.policy import Policy


class OneMachine:
    """What `Cluster` offers, done in this process."""

    workers = 1
    executor = None

    def read(self, source: Any, **options: Any) -> "Logs":
        from backtrail.cluster.entry import read

        return read(source, **options)

    def read_for(self, source: Any, *arguments: Any, **options: Any) -> "Logs":
        from backtrail.logs import read_for

        return read_for(source, *arguments, **options)

    def convert(
        self, source: Any, out: str | Path, to: str = "store", escape: bool = True, **options: Any
    ) -> "Logs":
        logs = self.read(source, **options)
        return _with_notes(logs, logs.write(_location(out, options), to, escape=escape))

    def summary(self, logs: "Logs") -> dict[str, Any]:
        return logs.summary()

    def check(self, logs: "Logs", workspace: Path | None) -> None:
        """One machine sees its own files."""

    def fit(self, logs: "Logs", options: TrainOptions, **more: Any) -> "Policy":
        from backtrail.training import fit

        return fit(logs, options, **more)


class Cluster:
    """Jobs on the Ray cluster that this process has joined. `connect` makes one."""

    def __init__(self, workers: int | None, cleanup: ExitStack) -> None:
        import ray

        processors = int(ray.cluster_resources().get("CPU", 0))
        check_size(workers, processors, "The cluster")
        self._asked, self._tasks, self._cleanup = workers, workers or processors, cleanup

    @cached_property
    def _gpus(self) -> int:
        from backtrail.cluster.tasks import usable_gpus

        return usable_gpus()

    @cached_property
    def workers(self) -> int:
        """How many train together: by default one for each GPU, or else for each node."""
        from backtrail.cluster.paths import working_nodes

        return self._asked or min(self._gpus, self._tasks) or len(working_nodes())

    @cached_property
    def executor(self) -> "Executor":
        """Its tasks get a GPU each, if there is one for every worker."""
        from backtrail.cluster.tasks import Executor

        return Executor(self._tasks, int(self._gpus >= self.workers))

    @cached_property
    def _shared(self) -> Path:
        from backtrail.cluster.paths import shared_folder

        folder = tempfile.TemporaryDirectory(
            prefix=".backtrail-", dir=shared_folder(), ignore_cleanup_errors=True
        )
        return Path(self._cleanup.enter_context(folder))

    def scratch(self) -> Path:
        """A new folder that every node sees, which goes when the connection ends."""
        return Path(tempfile.mkdtemp(dir=self._shared))

    def read(self, source: Any, memory: str | int | None = None, **options: Any) -> "Logs":
        """As `backtrail.read`, into a temporary store that lasts as long as the connection."""
        from backtrail.cluster.reading import read
        from backtrail.logs.reading import make_request

        return read(source, make_request(**options), memory, self.scratch(), self._tasks)

    def read_for(
        self,
        source: Any,
        remembered: ReadOptions,
        spec: LogSpec,
        given: ReadOptions | None = None,
        memory: str | int | None = None,
        **actions: Any,
    ) -> "Logs":
        """Read logs as a policy's own were read."""
        from backtrail.cluster.reading import read
        from backtrail.logs.reading import request_for

        request = request_for(remembered, spec, given, **actions)
        return read(source, request, memory, self.scratch(), self._tasks)

    def convert(
        self,
        source: Any,
        out: str | Path,
        to: str = "store",
        escape: bool = True,
        memory: str | int | None = None,
        **options: Any,
    ) -> "Logs":
        """A store in a shared folder is written by all workers, and anything else by one."""
        from backtrail.cluster.paths import check_shared
        from backtrail.cluster.reading import convert
        from backtrail.logs.reading import make_request

        place = _location(out, options)
        local = place.local
        if local is not None and to == "store" and local.suffix.lower() != ".parquet":
            return convert(source, make_request(**options), memory, local, self._tasks)
        if local is not None:
            place = Location(local.absolute())
            check_shared(local.absolute().parent)
        logs = self.read(source, memory, **options)
        return _with_notes(logs, self._near(logs, partial(logs.write, place, to, escape=escape)))

    def summary(self, logs: "Logs") -> dict[str, Any]:
        summary: dict[str, Any] = self._near(logs, logs.summary)
        return summary

    def check(self, logs: "Logs", workspace: Path | None) -> None:
        """Refuse logs or a folder for checkpoints that some node cannot see."""
        from backtrail.cluster.paths import check_logs, check_shared

        check_logs(logs)
        if workspace is not None:
            check_shared(workspace)

    def _near(self, logs: "Logs", work: Callable[[], Any]) -> Any:
        """On a worker, unless the rows are in this process anyway."""
        from backtrail.cluster.tasks import Executor

        return work() if logs.in_memory else Executor(1).call(work)

    def fit(self, logs: "Logs", options: TrainOptions, **more: Any) -> "Policy":
        """Train one named algorithm, with each batch shared among the workers."""
        from backtrail.cluster.training import fit

        self.check(logs, more.get("workspace"))
        return fit(logs, options, self.scratch(), self.workers, self.executor.gpus, **more)


@contextmanager
def connect(address: str, workers: int | None = None) -> Iterator[Cluster]:
    """Join the cluster at `HOST:PORT` or `auto`, or start one here with `local`."""
    if workers is not None and workers < 1:
        raise OptionError(f"--workers must be at least 1, not {workers}.")
    # Workers are stopped before their files are taken away.
    with ExitStack() as cleanup, connected(address, workers):
        yield Cluster(workers, cleanup)


@contextmanager
def optional(address: str | None, workers: int | None = None) -> Iterator[Cluster | OneMachine]:
    """`connect` if there is an address, and else this machine."""
    if address is not None:
        with connect(address, workers) as cluster:
            yield cluster
    elif workers is not None:
        raise OptionError("--workers needs a cluster. Add --ray local or --ray ADDRESS.")
    else:
        yield OneMachine()


def _location(out: str | Path, options: Mapping[str, Any]) -> Location:
    storage = options.get("storage_option") or options.get("storage_options")
    return Location(out, storage, options.get("filesystem"))


def _with_notes(logs: "Logs", notes: list[str]) -> "Logs":
    return replace(logs, warnings=[*logs.warnings, *notes])
