"""What is to be read, and its rows as flat batches that know where they came from."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from backtrail.episodes import ActionTable
from backtrail.interop.databases import Query, dialect_of, is_database
from backtrail.spec import BacktrailError, LogError, LogSpec, OptionError, ReadOptions
from backtrail.storage import Location, LogFile, distinct, list_files, natural_order
from backtrail.tables.arrays import untyped_field
from backtrail.tables.details import content_of
from backtrail.tables.format import Content, Format, Wanted, format_named, known_formats
from backtrail.tables.frames import frame_batches
from backtrail.tables.options import TableOptions

PLAIN_FORMATS = ("csv", "xlsx", "jsonl", "parquet", "arrow", "delta", "npz", "table")

_BATCH_ROWS, _BATCH_BYTES = 2**16, 2**24
_DATABASE_SHARE = 3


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
    action_table: Any = None
    """The same for the table of actions."""
    known_actions: ActionTable | None = None
    """A policy's table. It stands in where there is no other, and any other must have its features."""
    only_features: bool = False
    """As when acting, the rows need neither action nor reward."""
    action_name: str | None = None
    """What the action's column was called, where these rows are those of a store."""

    @property
    def wanted(self) -> Wanted:
        features = self.spec.features if self.spec and self.remembered else None
        actions = self.known_actions.features if self.known_actions else None
        return Wanted(features, actions, every_row=self.only_features and features is not None)

    @property
    def stated(self) -> ReadOptions:
        """For use before the columns are known, when it is too early to tell what fits."""
        if self.remembered is None:
            return self.options
        is_for_tables = self.remembered.format in (*PLAIN_FORMATS, "decisions")
        table_options = self.remembered.read_option if is_for_tables else {}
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
class InputBatch:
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


def list_inputs(source: Any, request: Request, memory: int | None = None) -> Listing:
    """Find the files and their formats. Empty files and second deliveries are left out.

    `memory` is the budget in bytes, of which a database that runs in this process gets a share.
    """
    if isinstance(source, Iterator) and not hasattr(source, "__arrow_c_stream__"):
        source = _started(source)
    if isinstance(source, Input):
        return Listing([source])
    if queries := _queries(source, request.options.query):
        share = memory and memory // _DATABASE_SHARE
        inputs = [
            Input(number, str(query), "table", partial(_run_query, query, share))
            for number, query in enumerate(queries)
        ]
        return Listing(inputs)
    if is_location(source):
        return _list_files(source, request)
    schema = source.schema if isinstance(source, pa.Table) else pa.schema([])
    return Listing(
        [Input(0, "the table", "table", lambda _: content_of(frame_batches(source), schema))]
    )


def _queries(source: Any, sql: str | None) -> list[Query]:
    """None unless the source is one or more databases."""
    if isinstance(source, Query):
        return [source]
    if not is_location(source):
        if sql:
            raise OptionError("query is for a database, and these rows are in memory already.")
        return []
    urls = source if isinstance(source, list | tuple) else [source]
    if sql:
        return [Query(url, sql) for url in urls]
    if url := next(filter(is_database, urls), None):
        raise _needs_query(Location(url))
    return []


def _needs_query(database: object) -> OptionError:
    return OptionError(
        f'{database} is a database. Give it as LOGS, with --query "SELECT * FROM ...", and join '
        "any table of rewards in that query."
    )


def _run_query(query: Query, memory: int | None, options: ReadOptions) -> Content:
    return Content(batches=query.batches(TableOptions.of(options).timezone, memory))


def _list_files(source: Any, request: Request) -> Listing:
    options = request.options
    listed = list_files(source, options.storage_option, request.filesystem)
    # Whoever names the action's field in DSJSON means to read it as the JSON Lines that it is.
    is_plain = (
        options.action not in ((), ("action",))
        or getattr(request.remembered, "format", "") == "jsonl"
    )
    formats = [format for format in known_formats() if not (is_plain and format.name == "dsjson")]
    for format in formats:
        listed = format.choose(listed) if format.choose else listed
    listed, warnings = distinct(listed)
    if not listed:
        raise LogError(f"There are no rows to read. {' '.join(warnings)}")
    forced = format_named(options.format) if options.format not in (None, "table") else None
    inputs = []
    for number, file in enumerate(listed):
        # A Delta table is never read as the Parquet that it holds.
        format = forced if forced and not file.is_delta_table else _detect(file, formats)
        inputs.append(Input(number, file.name, format.name, partial(format.read, file), file))
    return Listing(inputs, warnings)


def _started(items: Iterator[Any]) -> Any:
    """Paths, as from `Path.glob`, and records as a list. A stream of batches stays a stream."""
    first = next(items, None)
    if first is None:
        raise LogError("There are no rows to read: the source is empty.")
    if is_location(first):
        return sorted([first, *items], key=lambda path: natural_order(str(path)))
    is_record = isinstance(first, dict) and any(
        isinstance(value, str | int | float) for value in first.values()
    )
    return [first, *items] if is_record else chain([first], items)


def _detect(file: LogFile, formats: Sequence[Format]) -> Format:
    with named_errors(file.name):
        found = next((format for format in formats if format.detect(file)), None)
    if dialect_of(file.head(16)) and (found is None or found.name in PLAIN_FORMATS):
        raise _needs_query(file.name)
    if found is not None:
        return found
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
