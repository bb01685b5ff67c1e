"""Tables and logs written for other programs."""

from backtrail.logs.writers.table import escape_note, table_format, write_table
from backtrail.logs.writers.targets import TARGETS, write_logs

__all__ = ["TARGETS", "escape_note", "table_format", "write_logs", "write_table"]
