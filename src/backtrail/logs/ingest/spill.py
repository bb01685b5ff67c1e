"""Reading logs that do not fit in memory, by way of files in a scratch folder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column
from backtrail.episodes.hashing import mix
from backtrail.logs.ingest.cutting import mark_rows
from backtrail.logs.ingest.facts import Facts
from backtrail.logs.ingest.fingerprints import hash_column
from backtrail.logs.ingest.inputs import InputBatch
from backtrail.logs.ingest.ordering import Order
from backtrail.logs.ingest.plan import Plan
from backtrail.logs.ingest.survey import time_numbers
from backtrail.tables.arrays import is_list, whole

_MAX_OPEN_FILES = 200


class Spool:
    """Batches in their order: in memory up to `limit` bytes, and from then on all on disk."""

    def __init__(self, limit: int, scratch: Callable[[], Path]) -> None:
        self.nbytes = 0
        self._limit, self._scratch = limit, scratch
        self._batches: list[InputBatch] = []
        self._paths: list[Path] = []

    @property
    def spilled(self) -> bool:
        return self.nbytes > self._limit

    def add(self, batch: InputBatch) -> None:
        self.nbytes += sum(map(_typed_bytes, batch.table.columns)) + 16 * batch.table.num_rows
        self._batches.append(batch)
        while self.spilled and len(self._paths) < len(self._batches):
            place = len(self._paths)
            self._paths.append(self._scratch() / f"batch-{place}.arrow")
            table = self._batches[place].table
            with pa.ipc.new_stream(str(self._paths[place]), table.schema) as writer:
                writer.write_table(table)
            self._batches[place] = replace(self._batches[place], table=None)

    def drain(self) -> Iterator[InputBatch]:
        """Each batch is let go of as it is handed on."""
        self._batches.reverse()
        for place in range(len(self._batches)):
            batch = self._batches.pop()
            yield replace(batch, table=_load(self._paths[place])) if self._paths else batch


def _typed_bytes(column: pa.ChunkedArray) -> int:
    """Once typed, most numbers take eight bytes, however few they take now."""
    kind = column.type.value_type if is_list(column.type) else column.type
    if is_list(column.type) and (pa.types.is_integer(kind) or kind == pa.bool_()):
        return int(column.nbytes * (1 if kind == pa.uint8() else 64 // kind.bit_width))
    return int(max(column.nbytes, len(column) * (4 if kind == pa.float32() else 8)))


def partition_hashes(table: pa.Table, plan: Plan) -> Column | None:
    """Equal for rows that must be assembled together. None where their order decides that."""
    name = "key" if plan.keyed else "agent" if plan.column("agent") and not plan.is_bandit else None
    return mix(hash_column(whole(table[name]), exact=True)) if name else None


class Partitions:
    """Typed rows on disk, to be taken back in parts of about `size` bytes that hold whole episodes."""

    def __init__(self, plan: Plan, folder: Path, total: int, size: int) -> None:
        self._plan, self._folder, self._size = plan, folder, size
        self._count = -(-total // size)
        self._paths: list[Path] = []
        self._times: list[Column] = []
        self._in_sequence = False

    def write(self, tables: Iterable[pa.Table]) -> None:
        def buckets(table: pa.Table) -> Column | None:
            hashes = partition_hashes(table, self._plan)
            self._in_sequence = hashes is None
            if self._in_sequence and "time" in table.column_names:
                self._times.append(time_numbers(table)[::97].copy())
            return None if hashes is None else hashes % np.uint64(min(self._count, _MAX_OPEN_FILES))

        self._paths = _scatter(tables, buckets, self._folder / "rows")

    def read(self, facts: Facts) -> Iterator[pa.Table]:
        if not self._in_sequence:
            for path in self._paths:
                yield from self._within_size(path)
            return
        tables = _stream(self._paths[0])
        if facts.by_time:
            shares = np.linspace(0, 1, min(self._count, _MAX_OPEN_FILES) + 1)[1:-1]
            edges = np.quantile(np.concatenate(self._times), shares, method="lower")
            paths = _scatter(
                tables, lambda x: np.searchsorted(edges, time_numbers(x)), self._folder / "times"
            )
            tables = (_load(path).sort_by("time") for path in paths)
        yield from self._whole_episodes(tables)

    def _within_size(self, path: Path) -> Iterator[pa.Table]:
        """Where there were too many parts to write at once, each is divided again."""
        parts = min(path.stat().st_size // self._size + 1, _MAX_OPEN_FILES)
        if parts <= 2:
            yield _load(path)
            return

        def buckets(table: pa.Table) -> Column:
            return mix(partition_hashes(table, self._plan), 1) % np.uint64(parts)

        yield from map(_load, _scatter(_stream(path), buckets, path.with_suffix("")))

    def _whole_episodes(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        held = None
        for table in tables:
            held = table if held is None else pa.concat_tables([held, table])
            if held.nbytes >= self._size:
                order = Order(np.arange(held.num_rows), np.arange(held.num_rows) == 0)
                marks = mark_rows(held, order, self._plan.is_bandit, keyed=False)
                # What follows the last row is not known yet, so it cannot close an episode.
                if (closing := np.flatnonzero(marks.closes[:-1])).size:
                    yield held.slice(0, closing[-1] + 1)
                    held = held.take(np.arange(closing[-1] + 1, held.num_rows))
        if held is not None:
            yield held


def _scatter(
    tables: Iterable[pa.Table], buckets: Callable[[pa.Table], Column | None], stem: Path
) -> list[Path]:
    """Write each row to the file of its bucket, keeping their order within each."""
    writers: dict[int, pa.ipc.RecordBatchStreamWriter] = {}
    with ExitStack() as stack:
        for table in tables:
            counts = [table.num_rows]
            if (numbers := buckets(table)) is not None:
                numbers = numbers.astype(np.uint8)
                table, counts = (
                    table.take(np.argsort(numbers, kind="stable")),
                    np.bincount(numbers).tolist(),
                )
            start = 0
            for number, count in enumerate(counts):
                if count and number not in writers:
                    stream = pa.ipc.new_stream(f"{stem}-{number}.arrow", table.schema)
                    writers[number] = stack.enter_context(stream)
                if count:
                    writers[number].write_table(table.slice(start, count))
                start += count
    return [Path(f"{stem}-{number}.arrow") for number in sorted(writers)]


def _stream(path: Path) -> Iterator[pa.Table]:
    """Read a file once, and then delete it. It is not mapped, which would count as memory held."""
    with pa.OSFile(str(path)) as source:
        yield from map(pa.table, pa.ipc.open_stream(source))
    path.unlink()


def _load(path: Path) -> pa.Table:
    with pa.OSFile(str(path)) as source:
        table = pa.ipc.open_stream(source).read_all()
    path.unlink()
    return table
