"""A map over this machine's cores.

Fitting trees holds Python's lock, so threads gain little, and forking is unsafe beside the threads
of Arrow and JAX. So helpers are fresh processes. Each asks for work once it has started, and this
process takes the rest: a short job never waits for a helper, and a helper that fails costs only time.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from threading import Thread
from typing import Any

import pyarrow as pa

_HELPER = [sys.executable, "-P", "-c", "from backtrail.auto.cores import _help; _help()"]
_FAILED = object()


def cores() -> int:
    """As Arrow counts them, which heeds OMP_NUM_THREADS."""
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(pa.cpu_count())
    return int(min(pa.cpu_count(), len(usable)))


def map_on_cores(function: Callable[[Any], Any], items: Sequence[Any], helpers: int) -> list[Any]:
    """The first item is done here, so its warnings and errors are raised as usual."""
    waiting = deque(range(1, len(items)))
    results: list[Future[Any]] = [Future() for _ in items]
    try:
        job = pickle.dumps((function, items))
    except (pickle.PicklingError, AttributeError, TypeError):  # Such as a scorer of the user's own.
        return [*map(function, items)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        for _ in range(helpers):
            helper = subprocess.Popen(
                _HELPER,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
            feeder = Thread(target=_feed, args=(helper, job, waiting, results), daemon=True)
            feeder.start()
            stack.callback(feeder.join)
            stack.callback(helper.kill)
        results[0].set_result(function(items[0]))
        for place in _taken_from(waiting):
            results[place].set_result(function(items[place]))
        found = zip(items, (each.result() for each in results), strict=True)
        return [function(item) if result is _FAILED else result for item, result in found]


def _taken_from(waiting: deque[int]) -> Iterator[int]:
    with suppress(IndexError):
        while True:
            yield waiting.popleft()


def _feed(helper: Any, job: bytes, waiting: deque[int], results: list[Future[Any]]) -> None:
    place = None
    with suppress(Exception), helper:
        helper.stdin.write(job)
        helper.stdin.flush()
        pickle.load(helper.stdout)
        for place in _taken_from(waiting):
            pickle.dump(place, helper.stdin)
            helper.stdin.flush()
            results[place].set_result(pickle.load(helper.stdout))
    if place is not None and not results[place].done():
        results[place].set_result(_FAILED)


def _help() -> None:
    """Ends with an error when its pipes close."""
    import sklearn.ensemble  # noqa: F401  Before it says that it is ready, since this is slow.

    asked, answers, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    (function, items), answer = pickle.load(asked), None
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        answer = function(items[pickle.load(asked)])
