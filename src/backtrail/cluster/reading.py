"""Reading logs with Ray Data. The driver sees the list of files and small notes, and no rows."""

import logging
import operator
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

import numpy as np
import ray
import ray.data
from pyarrow.fs import LocalFileSystem
from ray.cloudpickle import loads

from backtrail.cluster import stages
from backtrail.cluster.paths import check_readable, check_shared, shared_folder
from backtrail.cluster.tasks import Executor, plain_errors, wait_for
from backtrail.logs import Logs, ingest
from backtrail.logs.ingest import Input, Listing, Request, Survey
from backtrail.logs.ingest.inputs import is_location
from backtrail.logs.memory import memory_budget
from backtrail.logs.reading import (
    Memory,
    changes_asked,
    make_request,
    open_store,
    read_request,
    store_header,
)
from backtrail.logs.store import Store, check_writable
from backtrail.spec import LogError, warn
from backtrail.storage import Location, find_files
from backtrail.tables.format import Content

_SHARE_BYTES = 64_000_000
"""About how much of the files one task reads."""
_SMALLEST_PARTITION, _LARGEST_PARTITION = 16_000_000, 256_000_000
_PARTITIONS_IN_MEMORY = 10


def read(
    source: Any, request: Request, memory: Memory, folder: Path, tasks: int, temporary: bool = True
) -> Logs:
    """Logs on disk. Unless they are a store already, one is written in the empty `folder`."""
    reading = _Reading(request, memory, folder, tasks, temporary)
    if isinstance(source, ray.data.Dataset):
        return reading.of_dataset(source)
    # Rows in Python are in this process already, and a query must run only once.
    if not is_location(source) or request.options.query:
        return read_request(source, request, memory)
    return reading.of_files(source)


def convert(source: Any, request: Request, memory: Memory, out: Path, tasks: int) -> Logs:
    """Workers write their files straight into a draft of the store at `out`."""
    check_writable(out)
    check_shared(out.absolute().parent)
    with Location(out).uploading() as draft:
        draft.mkdir()
        logs = read(source, request, memory, draft, tasks, temporary=False)
        if not any(draft.iterdir()):
            run = (lambda work: work()) if logs.in_memory else Executor(1).call
            run(partial(logs.write, draft))
    return replace(logs, _blocks=Store(find_files(out)))


def read_dataset(dataset: Any, memory: Memory = None, **options: Any) -> Logs:
    """In memory if it fits, and else from a temporary store that lasts as long as the logs."""
    request, dataset = make_request(**options), _materialised(dataset)
    keeper = _Temporary(shared_folder())
    tasks = int(ray.cluster_resources().get("CPU", 1))
    logs = read(dataset, request, memory, keeper.path, tasks)
    store = open_store(Store(find_files(keeper.path), keeper), memory_budget(memory))
    return replace(store, format=logs.format, warnings=logs.warnings)


class _Temporary:
    def __init__(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=".backtrail-", dir=parent))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass(frozen=True)
class _Reading:
    request: Request
    memory: Memory
    folder: Path
    tasks: int
    temporary: bool

    def of_files(self, source: Any) -> Logs:
        listing = ingest.list_inputs(source, self.request)
        found = [one.file for one in listing.inputs if one.file]
        check_readable([Path(f.path) for f in found if isinstance(f.filesystem, LocalFileSystem)])
        logs = None
        if {one.format for one in listing.inputs} != {"store"}:
            logs = self._in_parts(listing, [file.size for file in found])
        elif (store := Store(found)).is_one and not changes_asked(
            self.request, store.header.options, store.header.stated, store.action_table
        ):
            logs = _announced(open_store(store, 0, listing.warnings))
        return logs or self._on_one_worker(lambda: source)

    def of_dataset(self, dataset: Any) -> Logs:
        dataset = _materialised(dataset)
        blocks = dataset.to_arrow_refs()
        inputs = [
            Input(number, f"block {number + 1} of the dataset", "table", partial(_fetch, [block]))
            for number, block in enumerate(blocks)
        ]
        sizes = [dataset.size_bytes() // max(len(blocks), 1) + 1] * len(blocks)
        logs = self._in_parts(Listing(inputs), sizes)
        return logs or self._on_one_worker(lambda: map(ray.get, blocks))

    def _in_parts(self, listing: Listing, sizes: Sequence[int]) -> Logs | None:
        """None if the rows cannot be partitioned."""
        if not listing.inputs:
            raise LogError("There are no rows to read: the dataset is empty.")
        wait_for("CPU", 1)
        request, shares = self.request, _shares(listing.inputs, sizes, self.tasks)
        with _quietly(), plain_errors():
            numbers = [{"number": number} for number in range(len(shares))]
            start = ray.data.from_items(numbers, override_num_blocks=len(shares))
            scanned = _notes(self._mapped(start.map_batches, stages.Scan(shares, request)))
            plan = ingest.make_plan(request, reduce(operator.add, (note[0] for note in scanned)))
            if not stages.can_partition(plan):
                return None

            rows = sum((note[2] for note in scanned), Counter[int]())
            before = np.cumsum([0, *(rows[one.number] for one in listing.inputs)])
            partitions = self._count_partitions(sum(note[1] for note in scanned))
            scatter = stages.Scatter(shares, request, plan, partitions, before)
            parcels = self._mapped(start.map_batches, scatter).materialize()
            survey, counts = Survey(), np.zeros(partitions, np.int64)
            notes = parcels.map_batches(stages.only_notes, batch_format="pyarrow", batch_size=None)
            for part, counted in _notes(notes):
                survey, counts = survey.merge(part, plan), counts + counted
            facts = ingest.settle(request, plan, survey)
            tally = self._write(parcels, facts, counts)
        warnings = listing.warnings + facts.notes(tally)
        if not any(self.folder.iterdir()):
            raise LogError(f"{plan.profile.where}: no decisions are left. {' '.join(warnings)}")
        store, format = Store(find_files(self.folder)), plan.options.format or "table"
        return _announced(Logs(store, plan.options, format, warnings, facts.ends, plan.stated))

    def _write(self, parcels: Any, facts: ingest.Facts, counts: Any) -> Counter[str]:
        groups = parcels.groupby("number", num_partitions=len(counts))
        starts, header = counts.cumsum() - counts, store_header(facts)

        def write(numbers: list[int]) -> list[Any]:
            first_rows = {number: int(starts[number]) for number in numbers}
            stage = stages.Write(
                facts, header.replace(parts=len(numbers)), self.folder, first_rows, self.temporary
            )
            return _notes(self._mapped(groups.map_groups, stage, grouped=True))

        notes = write(np.flatnonzero(counts).tolist())
        # Each file says how many there are, so if a partition came to nothing the others are redone.
        if 0 < len(filled := [number for number, episodes, _ in notes if episodes]) < len(notes):
            write(filled)
        return sum((tally for _, _, tally in notes), Counter[str]())

    def _mapped(self, method: Any, stage: stages.Stage, grouped: bool = False) -> Any:
        more = {} if grouped else {"batch_size": None}
        pool = ray.data.TaskPoolStrategy(size=self.tasks)
        return method(stages.run, fn_args=[stage], batch_format="pyarrow", compute=pool, **more)

    def _count_partitions(self, size: int) -> int:
        """Enough to fit in memory, and to keep the workers busy if the log is worth it."""
        largest = min(memory_budget(self.memory) // _PARTITIONS_IN_MEMORY + 1, _LARGEST_PARTITION)
        return max(-(-size // largest), min(self.tasks, size // _SMALLEST_PARTITION), 1)

    def _on_one_worker(self, source: Any) -> Logs:
        def work() -> tuple[str, list[str]]:
            logs = read_request(source(), self.request, self.memory)
            logs.write(self.folder)
            return logs.format, logs.warnings

        format, warnings = Executor(1).call(work)
        stored = open_store(Store(find_files(self.folder)), 0)
        return replace(stored, format=format, warnings=warnings)


def _materialised(dataset: Any) -> Any:
    """Where a log has no time column, the order of its rows is that of its steps."""
    execution = dataset.context.execution_options
    before, execution.preserve_order = execution.preserve_order, True
    try:
        return dataset.materialize()
    finally:
        execution.preserve_order = before


def _fetch(blocks: list[Any], _: Any) -> Content:
    return Content(batches=ray.get(blocks))


def _shares(inputs: Sequence[Input], sizes: Sequence[int], tasks: int) -> list[list[Input]]:
    """Runs of neighbouring inputs of about equal size."""
    share = max(min(_SHARE_BYTES, -(-sum(sizes) // tasks)), 1)
    runs: dict[int, list[Input]] = {}
    for one, middle in zip(inputs, np.cumsum(sizes) - np.array(sizes) // 2, strict=True):
        runs.setdefault(min(middle, sum(sizes) - 1) // share, []).append(one)
    return list(runs.values())


def _notes(dataset: Any) -> list[Any]:
    """In the order of their tasks, so that the first fault in the logs is the one reported."""
    notes = sorted((loads(row["content"]) for row in dataset.take_all()), key=lambda note: note[0])
    for _, value in notes:
        if isinstance(value, Exception):
            raise value
    return [value for _, value in notes]


@contextmanager
def _quietly() -> Iterator[None]:
    context, logger = ray.data.DataContext.get_current(), logging.getLogger("ray.data")
    before = context.enable_progress_bars, logger.level
    context.enable_progress_bars = False
    logger.setLevel(logging.ERROR)
    try:
        with catch_warnings():
            filterwarnings("ignore", "The maximum number of concurrent tasks")
            yield
    finally:
        context.enable_progress_bars = before[0]
        logger.setLevel(before[1])


def _announced(logs: Logs) -> Logs:
    for warning in logs.warnings:
        warn(warning)
    return logs
