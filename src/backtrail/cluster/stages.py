"""What Ray Data's tasks do to read a log.

Everything travels as parcels: rows of a number and some bytes. Ray then has one schema to shuffle
whatever the log's columns are, and never converts their types.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from ray.cloudpickle import dumps

from backtrail.episodes import Column
from backtrail.logs import ingest
from backtrail.logs.ingest import Facts, Input, Plan, Profile, Request, Survey
from backtrail.logs.ingest.inputs import InputBatch, named_errors
from backtrail.logs.ingest.plan import ROW_BITS
from backtrail.logs.ingest.profile import read_batches
from backtrail.logs.store import Header, write_part
from backtrail.logs.store.writer import in_blocks
from backtrail.spec import BacktrailError
from backtrail.storage.atomic import atomic_path

NOTE = -1
"""The number on a parcel for the driver. Parcels of rows bear the number of their partition."""

Stage = Callable[[int, pa.Table], Iterator[pa.Table]]


def run(parcels: pa.Table, stage: Stage) -> Iterator[pa.Table]:
    """A fault in the logs goes to the driver as a note, which spares the user Ray's traceback."""
    if parcels.num_rows:
        number = parcels["number"][0].as_py()
        try:
            yield from stage(number, parcels)
        except (BacktrailError, OSError) as error:
            yield _note(number, error)


def only_notes(parcels: pa.Table) -> pa.Table:
    return parcels.filter(parcels["number"].to_numpy() == NOTE)


@dataclass(frozen=True)
class Scan:
    """Notes what some inputs' columns hold, and how much memory their rows take."""

    shares: Sequence[Sequence[Input]]
    request: Request

    def __call__(self, number: int, _: pa.Table) -> Iterator[pa.Table]:
        profile, size, rows = Profile(), 0, Counter[int]()
        for batch in profile.scan(self.shares[number], self.request):
            size += batch.table.nbytes + 32 * batch.table.num_rows
            rows[batch.source] += batch.table.num_rows
        yield _note(number, (profile, size, rows))


@dataclass(frozen=True)
class Scatter:
    """Reads some inputs again, types their rows and addresses each to its partition."""

    shares: Sequence[Sequence[Input]]
    request: Request
    plan: Plan
    partitions: int
    rows_before: Column
    """For each input, how many rows the earlier ones have."""

    def __call__(self, number: int, _: pa.Table) -> Iterator[pa.Table]:
        survey, counts = Survey(), np.zeros(self.partitions, np.int64)
        for table in ingest.typed_tables(self._batches(number), self.plan):
            survey.merge(Survey.of(table, self.plan), self.plan)
            places = self._places(table)
            sizes = np.bincount(places, minlength=self.partitions)
            ordered, starts = table.take(np.argsort(places, kind="stable")), sizes.cumsum() - sizes
            filled = np.flatnonzero(sizes)
            yield _parcels(filled, [_packed(ordered.slice(starts[p], sizes[p])) for p in filled])
            counts += sizes
        yield _note(number, (survey, counts))

    def _batches(self, number: int) -> Iterator[InputBatch]:
        shapes = dict(self.plan.profile.shapes)
        for one in self.shares[number]:
            with named_errors(one.name):
                content = one.read(self.request.stated)
            yield from read_batches(one, content, shapes, self.request)

    def _places(self, table: pa.Table) -> Column:
        """By key, or else in runs that keep the log's order: of rows, or of whole files."""
        if (hashes := ingest.partition_hashes(table, self.plan)) is not None:
            return (hashes % np.uint64(self.partitions)).astype(np.intp)
        source, row = np.divmod(table["origin"].to_numpy(), 1 << ROW_BITS)
        position = self.rows_before[source] + (row if self.plan.is_bandit else 0)
        places = position * self.partitions // self.plan.profile.rows
        return np.asarray(np.minimum(places, self.partitions - 1))


def can_partition(plan: Plan) -> bool:
    """Otherwise only the order of all rows tells where an episode ends."""
    return plan.keyed or plan.is_bandit or plan.per_file or bool(plan.column("agent"))


@dataclass(frozen=True)
class Write:
    """Turns one partition's rows into episodes, and those into one file of the store."""

    facts: Facts
    header: Header
    folder: Path
    first_rows: Mapping[int, int]
    temporary: bool

    def __call__(self, number: int, parcels: pa.Table) -> Iterator[pa.Table]:
        if number not in self.first_rows:
            return
        packed = (pa.ipc.open_stream(content.as_buffer()) for content in parcels["content"])
        tally: Counter[str] = Counter()
        episodes = ingest.assemble(
            pa.concat_tables(p.read_all() for p in packed), self.facts, tally
        )
        if len(episodes):
            # Ray may run a task again while its first attempt is still writing.
            with atomic_path(self.folder / part_name(number)) as draft:
                write_part(
                    draft,
                    in_blocks(episodes),
                    self.header,
                    self.first_rows[number],
                    temporary=self.temporary,
                )
        yield _note(number, (number, len(episodes), tally))


def part_name(number: int) -> str:
    return f"part-{number:05}.parquet"


def _packed(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _parcels(numbers: Any, contents: Sequence[bytes]) -> pa.Table:
    columns = [pa.array(numbers, pa.int64()), pa.array(contents, pa.large_binary())]
    return pa.table(columns, ["number", "content"])


def _note(number: int, value: Any) -> pa.Table:
    return _parcels([NOTE], [dumps((number, value))])
