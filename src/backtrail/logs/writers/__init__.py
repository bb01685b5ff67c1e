"""Tables and logs written for other programs."""

from backtrail.logs.writers.table import escape_note, table_format, write_table

__all__ = ["escape_note", "table_format", "write_table"]
