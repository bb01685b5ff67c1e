"""One handle for the jobs that can move to Ray, and its counterpart for one machine."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backtrail.cluster.connection import check_size, connected
from backtrail.spec import OptionError, TrainOptions

if TYPE_CHECKING:
    from backtrail.cluster.tasks import Executor
    from backtrail.logs import Logs
    from backtrail.policy import Policy


class OneMachine:
    """What `Cluster` offers, done in this process."""

    workers = 1
    executor = None

    def read(self, source: Any, **options: Any) -> "Logs":
        from backtrail.logs import read

        return read(source, **options)

    def convert(self, source: Any, out: str | Path, **options: Any) -> "Logs":
        logs = self.read(source, **options)
        logs.write(out)
        return logs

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
        self.executor: Executor = Executor(workers or processors, self._gpus)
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

    def read(self, source: Any, **options: Any) -> "Logs":
        """As `backtrail.read`, into a temporary store that lasts as long as the connection."""
        from backtrail.cluster.reading import read

        return read(source, self.scratch(), self.executor.concurrency, **options)

    def convert(self, source: Any, out: str | Path, **options: Any) -> "Logs":
        """Read logs into an episode store at `out`."""
        from backtrail.cluster.reading import convert

        return convert(source, out, self.scratch(), self.executor.concurrency, **options)

    def fit(self, logs: "Logs", options: TrainOptions, **more: Any) -> "Policy":
        """Train one named algorithm, with each batch shared among the workers."""
        from backtrail.cluster.training import fit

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


def read_dataset(dataset: Any, **options: Any) -> "Logs":
    """Read a Ray dataset on its cluster, into a temporary store that lasts as long as the logs."""
    from backtrail.cluster.reading import read_dataset

    return read_dataset(dataset, **options)
