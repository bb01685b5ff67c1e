"""Files to episodes and back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from backtrail.logs.entry import read
    from backtrail.logs.ingest.action_table import read_action_table
    from backtrail.logs.log import Logs
    from backtrail.logs.reading import read_for
    from backtrail.logs.rows import Rows, raw_rows, read_rows
    from backtrail.logs.writers import write_table

__all__ = [
    "Logs",
    "Rows",
    "raw_rows",
    "read",
    "read_action_table",
    "read_for",
    "read_rows",
    "write_table",
]

# Names load on first use, since acting on a dict needs few of them.
_HOMES = {
    "log": ("Logs",),
    "ingest.action_table": ("read_action_table",),
    "entry": ("read",),
    "reading": ("read_for",),
    "rows": ("Rows", "raw_rows", "read_rows"),
    "writers": ("write_table",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
