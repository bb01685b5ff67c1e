"""Rows that a query selects from PostgreSQL, SQLite, DuckDB or a warehouse with an ADBC driver."""

from backtrail.interop.databases.embedded import dialect_of
from backtrail.interop.databases.query import Query, is_database

__all__ = ["Query", "dialect_of", "is_database"]
