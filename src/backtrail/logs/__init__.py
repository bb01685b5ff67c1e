"""Files to episodes and back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from backtrail.logs.formats.base import Content, Format, register_format
    from backtrail.logs.log import Logs
    from backtrail.logs.reading import read, read_for
    from backtrail.logs.rows import Rows, raw_rows, read_rows
    from backtrail.logs.writers import write_table

__all__ = [
    "Content",
    "Format",
    "Logs",
    "Rows",
    "raw_rows",
    "read",
    "read_for",
    "read_rows",
    "register_format",
    "write_table",
]

# Names load on first use, since loading a policy needs only `files`.
_HOMES = {
    "formats.base": ("Content", "Format", "register_format"),
    "log": ("Logs",),
    "reading": ("read", "read_for"),
    "rows": ("Rows", "raw_rows", "read_rows"),
    "writers": ("write_table",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
