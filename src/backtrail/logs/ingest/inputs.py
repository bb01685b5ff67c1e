"""What is to be read, and its rows as flat batches that know where they came from."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from backtrail import storage as files
from backtrail.logs.ingest.frames import frame_batches
from backtrail.spec import BacktrailError, LogError, LogSpec, ReadOptions
from backtrail.storage import Location, LogFile
from backtrail.tables.arrays import untyped_field
from backtrail.tables.format import Content, Format, format_named, known_formats

PLAIN_FORMATS = ("csv", "xlsx", "jsonl", "parquet", "arrow", "table")

_BATCH_ROWS, _BATCH_BYTES = 2**16, 2**24


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that the caller says about how to read."""

    options: ReadOptions
    remembered: ReadOptions | None = None
    """A policy's options. They yield to `options`, and to a log that they do not fit."""
    spec: LogSpec | None = None
    """The kinds of features and actions that a policy expects."""
    observation_space: Any = None
    action_space: Any = None
    now: int | None = None
    """Microseconds since 1970. Default: the latest time in the logs."""
    filesystem: Any = None
    outcomes: Any = None
    """The table of outcomes, where it is in memory rather than at a path."""

    @property
    def stated(self) -> ReadOptions:
        """For use before the columns are known, when it is too early to tell what fits."""
        if self.remembered is None:
            return self.options
        table_options = (
            self.remembered.read_option if self.remembered.format in PLAIN_FORMATS else {}
        )
        return self.options.replace(read_option=table_options | self.options.read_option)


@dataclass(frozen=True)
class Input:
    """One file, or one object in memory."""

    number: int
    name: str
    format: str
    read: Callable[[ReadOptions], Content]
    file: LogFile | None = None


@dataclass(frozen=True)
class Batch:
    table: pa.Table
    source: int
    """The number of its `Input`."""
    start: int
    """How many rows of that input came before it."""


@dataclass
class Listing:
    inputs: list[Input]
    warnings: list[str] = field(default_factory=list)


def is_location(source: Any) -> bool:
    if isinstance(source, list | tuple) and source:
        return all(map(is_location, source))
    return isinstance(source, str | os.PathLike | Location | LogFile)


def list_inputs(source: Any, request: Request) -> Listing:
    """Find the files and their formats. Empty files and second deliveries are left out."""
    if isinstance(source, Iterator) and not hasattr(source, "__arrow_c_stream__"):
        source = _started(source)
    if isinstance(source, Input):
        return Listing([source])
    if not is_location(source):
        return Listing(
            [Input(0, "the table", "table", lambda _: Content(batches=frame_batches(source)))]
        )
    options = request.options
    forced = format_named(options.format) if options.format not in (None, "table") else None
    listed = files.list_files(source, options.storage_option, request.filesystem)
    formats = list(known_formats())
    for format in formats:
        listed = format.choose(listed) if format.choose else listed
    listed, warnings = files.distinct(listed)
    if not listed:
        raise LogError(f"There are no rows to read. {' '.join(warnings)}")
    inputs = []
    for number, file in enumerate(listed):
        format = forced or _detect(file, formats)
        inputs.append(Input(number, file.name, format.name, partial(format.read, file), file))
    return Listing(inputs, warnings)


def _started(items: Iterator[Any]) -> Any:
    """Paths, as from `Path.glob`, and records as a list. A stream of batches stays a stream."""
    first = next(items, None)
    if first is None:
        raise LogError("There are no rows to read: the source is empty.")
    if is_location(first):
        return sorted([first, *items], key=lambda path: files.natural_order(str(path)))
    is_record = isinstance(first, dict) and any(
        isinstance(value, str | int | float) for value in first.values()
    )
    return [first, *items] if is_record else chain([first], items)


def _detect(file: LogFile, formats: Sequence[Format]) -> Format:
    with named_errors(file.name):
        for format in formats:
            if format.detect(file):
                return format
    raise LogError(
        f"{file.name} is in no format that backtrail knows, or is damaged. "
        f"The formats are: {', '.join(format.name for format in formats)}."
    )


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    """Whatever Arrow finds wrong with a file is bad input, and the file must be named."""
    try:
        yield
    except (BacktrailError, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeError, EOFError) as error:
        reason = " ".join(str(error).split())[:300]
        raise LogError(f"{name} cannot be read, and may be cut off or damaged: {reason}") from None


def joined_batches(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[pa.Table]:
    """Small batches joined and huge ones cut, since each has a fixed cost and must fit in memory."""
    held: list[pa.Table] = []
    rows = size = 0
    for batch in batches:
        table = pa.table(batch) if isinstance(batch, pa.RecordBatch) else batch
        if held and (rows >= _BATCH_ROWS or size >= _BATCH_BYTES or table.schema != held[0].schema):
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
        bytes_held = table.nbytes
        if bytes_held > 4 * _BATCH_BYTES:
            step = max(1, table.num_rows * 2 * _BATCH_BYTES // bytes_held)
            yield from [pa.concat_tables(held)] if held else []
            yield from (table.slice(start, step) for start in range(0, table.num_rows, step))
            held, rows, size = [], 0, 0
        elif table.num_rows:
            held.append(table)
            rows, size = rows + table.num_rows, size + bytes_held
    if held:
        yield pa.concat_tables(held)


def with_partitions(table: pa.Table, input: Input) -> pa.Table:
    """Add the columns that a Spark folder keeps in its paths."""
    for name, value in (input.file.partitions if input.file else {}).items():
        if name not in table.column_names:
            column = pa.repeat(pa.scalar(value, pa.string()), table.num_rows)
            table = table.append_column(untyped_field(name), column)
    return table
