"""Tables and logs written for other programs."""

from backtrail.logs.writers.targets import target_named, write_logs
from backtrail.tables.writing import write_table

__all__ = ["target_named", "write_logs", "write_table"]
