"""Where recorded episodes go."""

import os
from typing import TYPE_CHECKING

from backtrail.spec import OptionError, suggest

if TYPE_CHECKING:
    from backtrail.logs.store import StoreWriter

COMPRESSIONS = ("none", "snappy", "zstd", "gzip")


def open_recording(path: str | os.PathLike[str], compression: str, append: bool) -> "StoreWriter":
    """A writer of rolling files. Two runs share a folder only if that is asked for."""
    from backtrail.logs import files
    from backtrail.logs.store import StoreWriter

    if compression not in COMPRESSIONS:
        hint = suggest(compression, COMPRESSIONS)
        raise OptionError(f"There is no compression {compression!r}. {hint}")
    if files.exists(path):
        held = files.entries(path)
        if held is None or (held and not append):
            fix = "" if held is None else ", or add to it with --append"
            raise OptionError(f"{files.redact(path)} already exists. Record to a new folder{fix}.")
    return StoreWriter(path, compression=compression)
