"""A policy as one SELECT, in the SQL that DuckDB, PostgreSQL and SQLite share."""

from backtrail.export.sql.query import export_sql

__all__ = ["export_sql"]
