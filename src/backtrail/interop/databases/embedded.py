"""SQLite and DuckDB, which run in this process. Their files are opened for reading only."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from backtrail.interop.databases.sql import Statement
from backtrail.tables.arrays import from_values, table_of

_FIRST_BATCH_ROWS, _BATCH_BYTES = 2**10, 2**21
_LEAST_FOR_DUCKDB = 2**27


def dialect_of(head: bytes) -> str | None:
    """Which of the two wrote a file that starts with these 16 bytes."""
    if head == b"SQLite format 3\0":
        return "sqlite"
    return "duckdb" if head[8:12] == b"DUCK" else None


def sqlite_rows(path: Path | None, statement: Statement) -> Iterator[pa.Table]:
    """Not through ADBC, which fails where a column's later values differ in type from its first."""
    # SQLite compares times as text. A bare date sorts before every spelling of that day's times.
    times = [f"{time:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00") for time in statement.values]
    uri = f"{path.absolute().as_uri()}?mode=ro" if path else ":memory:"
    with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as connection:
        cursor = connection.execute(statement.spelled(lambda _: "?"), times)
        names = [column[0] for column in cursor.description or ()]
        yield pa.table([pa.nulls(0)] * len(names), names)
        size = _FIRST_BATCH_ROWS
        while rows := cursor.fetchmany(size):
            columns = zip(names, zip(*rows, strict=True), strict=True)
            table = table_of([part for pair in columns for part in from_values(*pair)])
            size = max(1, _BATCH_BYTES * len(rows) // (table.nbytes + len(rows) * len(names)))
            yield table


def duckdb_rows(path: Path | None, statement: Statement) -> Iterator[pa.Table]:
    import duckdb

    with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
        config: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": scratch}
        if statement.memory:
            config["memory_limit"] = f"{max(statement.memory, _LEAST_FOR_DUCKDB)}B"
        with duckdb.connect(path or ":memory:", path is not None, config) as connection:
            connection.execute("SET enable_progress_bar = false")
            if statement.times:
                connection.execute("SET TimeZone = ?", [statement.timezone])
            result = connection.sql(statement.spelled(lambda _: "?"), params=statement.values)
            if result is None:
                yield pa.table({})
                return
            reader = result.to_arrow_reader(2**15)
            yield reader.schema.empty_table()
            yield from map(pa.table, reader)
