"""Database servers, through their ADBC drivers. Nothing is ever committed."""

import importlib
import importlib.util
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from backtrail.interop.databases.sql import Statement
from backtrail.spec import LogError, import_extra
from backtrail.storage.urls import Url
from backtrail.tables.arrays import list_lengths, untyped_field, with_lengths

_BATCH_BYTES = 2**22


def postgresql_rows(url: Url, statement: Statement) -> Iterator[pa.Table]:
    driver = import_extra("adbc_driver_postgresql.dbapi", "databases")
    with _cursor(driver.connect, url) as cursor:
        cursor.execute("SET TRANSACTION READ ONLY")
        # The driver holds the whole result of a query with parameters, and streams any other.
        # So the times are bound to settings of the transaction, which the query then reads.
        settings = {f"backtrail.{name}": time.isoformat() for name, time in statement.times.items()}
        if settings:
            settings["TimeZone"] = statement.timezone
        for setting in settings.items():
            cursor.execute("SELECT set_config($1, $2, true)", setting).fetchall()
        cursor.adbc_statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": _BATCH_BYTES})
        cursor.execute(
            statement.spelled(lambda name: f"(current_setting('backtrail.{name}')::timestamptz)")
        )
        yield from _tables(cursor, url)


def warehouse_rows(driver: str, url: Url, statement: Statement) -> Iterator[pa.Table]:
    """The driver is the Python package `adbc_driver_NAME`, or else one that ADBC finds by name."""
    manager = import_extra("adbc_driver_manager.dbapi", "databases")
    package = f"adbc_driver_{re.sub(r'[^a-z0-9]', '_', driver)}"
    if importlib.util.find_spec(package):
        driver = importlib.import_module(package)._driver_path()
    with _cursor(partial(manager.connect, driver), url) as cursor:
        cursor.execute(statement.spelled(lambda _: "?"), statement.values or None)
        yield from _tables(cursor, url)


@contextmanager
def _cursor(connect: Callable[[str], Any], url: Url) -> Iterator[Any]:
    from adbc_driver_manager import AdbcStatusCode, Error

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot disable autocommit")
            connection = connect(url.in_full())
    except Error as error:
        if error.status_code == AdbcStatusCode.NOT_FOUND and "[Driver Manager]" in str(error):
            raise LogError(
                f"{url}: no ADBC driver for {url.scheme}:// is installed. Install the database's "
                "own, as a Python package or with ADBC's driver installer, dbc."
            ) from None
        raise ConnectionError(error) from None
    try:
        yield connection.cursor()
    finally:
        with suppress(Error):  # A connection that was lost fails again here.
            connection.close()


def _tables(cursor: Any, url: Url) -> Iterator[pa.Table]:
    reader = cursor.fetch_record_batch()
    for field in reader.schema:
        _check_type(field, url)
    header = pa.record_batch([pa.nulls(0, field.type) for field in reader.schema], reader.schema)
    for batch in chain([header], reader):
        columns = [_plain(column) for column in batch.columns]
        fields = [
            untyped_field(field.name) if _is_json(field) else pa.field(field.name, column.type)
            for field, column in zip(batch.schema, columns, strict=True)
        ]
        yield pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _is_json(field: pa.Field) -> bool:
    return isinstance(field.type, pa.JsonType)


def _is_numeric(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.OpaqueType) and kind.type_name == "numeric"


def _check_type(field: pa.Field, url: Url) -> None:
    """Refuse what would arrive as the server's own bytes, or money as a count of unknown units."""
    name = (field.metadata or {}).get(b"POSTGRESQL:type", b"").decode()
    is_opaque = isinstance(field.type, pa.OpaqueType) and not _is_numeric(field.type)
    if is_opaque or name == "money" or pa.types.is_interval(field.type):
        raise LogError(
            f"{url}: column {field.name!r} has the type {name or field.type}, which cannot be "
            "read. In the query, leave it out or make it text or a number."
        )


def _plain(column: pa.Array) -> pa.Array:
    """PostgreSQL's NUMERIC and JSON arrive as text."""
    if isinstance(column.type, pa.JsonType):
        return column.storage.cast(pa.string())
    if pa.types.is_list(column.type) and _is_numeric(column.type.value_type):
        return with_lengths(_plain(column.flatten()), list_lengths(column), column.is_null())
    if not _is_numeric(column.type):
        return column
    text = column.storage
    if not pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")), min_count=0).as_py():
        return text.cast(pa.float64())
    try:
        return text.cast(pa.int64())
    except pa.ArrowInvalid:  # An id, which must keep every digit.
        return text
