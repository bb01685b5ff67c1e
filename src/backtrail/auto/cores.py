"""A map over this machine's cores, in processes, since fitting trees holds Python's lock."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa


def cores() -> int:
    """Those that may be used. Arrow's count heeds OMP_NUM_THREADS, and joblib's a container's quota."""
    from joblib import cpu_count

    may_start_processes = not multiprocessing.current_process().daemon
    return int(min(pa.cpu_count(), cpu_count())) if may_start_processes else 1


def map_on_cores(function: Callable[[Any], Any], items: Sequence[Any], workers: int) -> list[Any]:
    """This process takes its turn with the workers, beginning with the first item. Only it warns."""
    from joblib.externals.loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        workers,
        timeout=10,  # So that none outlives a run that was killed.
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env={"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"},
    )
    try:
        sent = {at: pool.submit(function, x) for at, x in enumerate(items) if at % (workers + 1)}
        done = {at: function(x) for at, x in enumerate(items) if at not in sent}
        return [sent[at].result() if at in sent else done[at] for at in range(len(items))]
    finally:
        pool.shutdown(kill_workers=True)
