"""A query as a source of rows: which driver runs it, and how its failures are told."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from urllib.parse import quote, unquote, unquote_to_bytes
from zoneinfo import ZoneInfo

import pyarrow as pa

from backtrail.interop.databases import adbc, embedded
from backtrail.interop.databases.sql import Statement, placeholders_in
from backtrail.spec import BacktrailError, LogError, OptionError
from backtrail.storage import AnyPath, Location
from backtrail.storage.urls import LOCAL_SCHEMES, SECRET_NAME, VARIABLE, Url, scrubbed

_EMBEDDED = {"sqlite": embedded.sqlite_rows, "duckdb": embedded.duckdb_rows}
_POSTGRESQL = ("postgresql", "postgres")


def is_database(source: object) -> bool:
    """Whether this is the URL of a database that can only be read with a query."""
    url = Location(source).url if isinstance(source, str | Location) else None
    return url is not None and _dialect(url) in (*_EMBEDDED, *_POSTGRESQL)


def _dialect(url: Url) -> str:
    """SQLAlchemy's URLs name a Python driver too, as in `postgresql+psycopg://`."""
    return url.scheme.lower().partition("+")[0]


@dataclass(frozen=True)
class Query:
    """SQL and the database to run it on: a URL, or the path of an SQLite or DuckDB file.

    Each `:name` of `parameters` in the SQL is bound to that time. As text it holds no password.
    """

    url: AnyPath = field(repr=False)
    sql: str
    parameters: Mapping[str, datetime] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(Location(self.url))

    @property
    def placeholders(self) -> set[str]:
        return set(placeholders_in(self.sql))

    @property
    def file(self) -> Path | None:
        """The database's file, unless it is a server or lies in memory."""
        location = Location(self.url)
        if location.url is None or _dialect(location.url) not in _EMBEDDED:
            return location.local
        written = unquote(location.url.address)
        # After three slashes SQLAlchemy reads a relative path, and most others an absolute one.
        if (relative := written.removeprefix("/")) in ("", ":memory:"):
            return None
        for path in (Path(relative).expanduser(), Path(written)):
            if path.is_file():
                return path
        raise LogError(f"{self}: no such file.")

    def batches(self, timezone: str = "UTC", memory: int | None = None) -> Iterator[pa.Table]:
        """Run the query, and stream its rows. `timezone` is that of times which name none."""
        zone = ZoneInfo(timezone)
        times = {name: time.astimezone(zone) for name, time in self.parameters.items()}
        url, rows = Location(self.url).url, 0
        if url is not None and _dialect(url) not in (*_EMBEDDED, *LOCAL_SCHEMES):
            url = _with_environment(url)
        try:
            for batch in self._run(url, Statement(self.sql, times, timezone, memory)):
                if not batch.num_columns:
                    raise OptionError(f"{self}: the query gives no columns. Give one SELECT.")
                rows += batch.num_rows
                yield batch
        except (BacktrailError, MemoryError):
            raise
        except Exception as error:  # Each driver has errors of its own, and any may quote the URL.
            what = f"the query failed after {rows:,} rows" if rows else "the query failed"
            if isinstance(error, ConnectionError):
                what = "cannot connect"
            raise LogError(f"{self}: {what}: {scrubbed(error, _secrets(url))}") from None

    def _run(self, url: Url | None, statement: Statement) -> Iterator[pa.Table]:
        if url is None or url.service or _dialect(url) in LOCAL_SCHEMES:
            return _EMBEDDED[self._dialect_of_file(self.file)](self.file, statement)
        if (dialect := _dialect(url)) in _EMBEDDED:
            return _EMBEDDED[dialect](self.file, statement)
        if dialect in _POSTGRESQL:
            return adbc.postgresql_rows(replace(url, scheme="postgresql"), statement)
        return adbc.warehouse_rows(dialect, url, statement)

    def _dialect_of_file(self, path: Path | None) -> str:
        if path is not None and os.path.isfile(path):
            with path.open("rb") as file:
                if dialect := embedded.dialect_of(file.read(16)):
                    return dialect
        # What is neither a URL nor a file may be a connection string, with its password.
        shown = "this" if {"=", "@"} & set(str(self)) else str(self)
        raise OptionError(
            "--query needs a database: a URL such as postgresql://USER@HOST/NAME, or an SQLite or "
            f"DuckDB file on this machine, and {shown} is neither."
        )


def _with_environment(url: Url) -> Url:
    """Fill in each `${VARIABLE}`, and escape a login that was pasted as it is."""

    def filled(text: str) -> str:
        if missing := [name for name in VARIABLE.findall(text) if name not in os.environ]:
            raise OptionError(f"{url} needs the environment variable {missing[0]}.")
        return VARIABLE.sub(lambda found: quote(os.environ[found[1]], safe=""), text)

    def escaped(text: str | None) -> str | None:
        return text and quote(unquote_to_bytes(filled(text)), safe="")

    query = url.query and filled(url.query)
    return Url(url.scheme, filled(url.address), escaped(url.user), escaped(url.password), query)


def _secrets(url: Url | None) -> list[str]:
    if url is None:
        return []
    pairs = [pair.partition("=") for pair in (url.query or "").split("&")]
    written = [url.password or "", *(value for name, _, value in pairs if SECRET_NAME.search(name))]
    return [*written, *map(unquote, written), os.environ.get("PGPASSWORD", "")]
