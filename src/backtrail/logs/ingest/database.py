"""DuckDB, for joining. Queries are fixed text: users' names never enter them."""

import os
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import duckdb


def connect() -> "duckdb.DuckDBPyConnection":
    """A connection that sees only the tables which are registered with it."""
    connection = _database(os.getpid()).cursor()
    connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
    return connection


@lru_cache(maxsize=1)
def _database(process: int) -> "duckdb.DuckDBPyConnection":
    """One for each process, since it is slow to start. It reads no files and downloads nothing."""
    import duckdb

    return duckdb.connect(
        config={"autoinstall_known_extensions": False, "enable_external_access": False}
    )
