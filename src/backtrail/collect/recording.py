"""Where recorded episodes go."""

import os
from collections.abc import Callable

from backtrail.episodes import Episodes
from backtrail.spec import OptionError


def open_recording(
    path: str | os.PathLike[str], compression: str, append: bool
) -> Callable[[Episodes], None]:
    """Writes each block as one more file. Two runs share a folder only if that is asked for."""
    from backtrail.logs import files
    from backtrail.logs.store import StoreWriter

    writer = StoreWriter(path, compression=compression)
    if not append and any(not name.startswith(".") for name in files.entries(path) or ()):
        raise OptionError(
            f"{files.redact(path)} already holds episodes. Record to a new folder, or add to this "
            "one with --append."
        )
    return writer.append
