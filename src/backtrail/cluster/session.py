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

if TYPE_CHECKING:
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
        return _with_notes(logs, _writer(logs, out, to, escape, options)())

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

        from backtrail.cluster.paths import working_nodes
        from backtrail.cluster.tasks import Executor

        resources = ray.cluster_resources()
        processors, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
        check_size(workers, processors, "The cluster")
        self.workers: int = workers or min(gpus, processors) or len(working_nodes())
        """How many train together: by default one for each GPU, or else for each node."""
        self._gpus = int(gpus >= self.workers)
        self._tasks = workers or processors
        self.executor = Executor(self._tasks, self._gpus)
        self._cleanup = cleanup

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
    ) -> "Logs":
        """Read logs as a policy's own were read."""
        from backtrail.cluster.reading import read
        from backtrail.logs.ingest import Request

        request = Request(options=given or ReadOptions.parse({}), remembered=remembered, spec=spec)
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
        from backtrail.storage import local_path

        local = local_path(out, options.get("filesystem"))
        if local is not None and to == "store" and local.suffix.lower() != ".parquet":
            return convert(source, make_request(**options), memory, local, self._tasks)
        if local is not None:
            out = local.absolute()
            check_shared(out.parent)
        logs = self.read(source, memory, **options)
        return _with_notes(logs, self._near(logs, _writer(logs, out, to, escape, options)))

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
        return work() if logs.in_memory else replace(self.executor, gpus=0).call(work)

    def fit(self, logs: "Logs", options: TrainOptions, **more: Any) -> "Policy":
        """Train one named algorithm, with each batch shared among the workers."""
        from backtrail.cluster.training import fit

        self.check(logs, more.get("workspace"))
        return fit(logs, options, self.scratch(), self.workers, self._gpus, **more)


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


def _writer(
    logs: "Logs", out: str | Path, to: str, escape: bool, options: Mapping[str, Any]
) -> Callable[[], list[str]]:
    storage = options.get("storage_option") or options.get("storage_options")
    where = {"storage_options": storage, "filesystem": options.get("filesystem")}
    return partial(logs.write, out, to, escape=escape, **where)


def _with_notes(logs: "Logs", notes: list[str]) -> "Logs":
    return replace(logs, warnings=[*logs.warnings, *notes])
