"""Tables and logs written for other programs."""

from backtrail.logs.writers.targets import target_named, write_logs
from backtrail.tables.writing import escape_note, table_format, write_table

__all__ = ["escape_note", "table_format", "target_named", "write_logs", "write_table"]
