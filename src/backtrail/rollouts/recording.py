"""Where recorded episodes go."""

import os
from collections.abc import Callable
from functools import cache

from backtrail.episodes import Episodes
from backtrail.spec import OptionError, ReadOptions
from backtrail.storage import Location


def roles_of(has_agents: bool) -> ReadOptions:
    """A policy that learns from several agents remembers to ask for the agent."""
    return ReadOptions.parse({"agent": "agent"} if has_agents else {})


def open_recording(
    path: str | os.PathLike[str], compression: str, append: bool
) -> Callable[[Episodes], None]:
    """Writes each block as one more file. Two runs share a folder only if that is asked for."""
    from backtrail.logs.store import StoreWriter

    @cache
    def writer(has_agents: bool) -> StoreWriter:
        return StoreWriter(path, roles_of(has_agents), compression)

    writer(False)  # A bad path or compression is refused before anything is played.
    if not append and any(not name.startswith(".") for name in Location(path).entries() or ()):
        raise OptionError(
            f"{Location(path)} already holds episodes. Record to a new folder, or add to this "
            "one with --append."
        )
    return lambda episodes: writer(episodes.agent is not None).append(episodes)
