"""What batches can be made from."""

from typing import Protocol, runtime_checkable

from backtrail.episodes import Episodes, EpisodeSource
from backtrail.logs import Logs
from backtrail.spec import OptionError


@runtime_checkable
class HasLogs(Protocol):
    """A rollout, or what a collector gives."""

    def logs(self) -> Logs: ...


def as_source(given: EpisodeSource | Episodes | HasLogs) -> EpisodeSource:
    if isinstance(given, Episodes):
        return Logs.from_episodes(given)
    if isinstance(given, HasLogs):
        return given.logs()
    if not hasattr(given, "block_rows"):
        raise OptionError(f"Give what backtrail.read returns, not {type(given).__name__}.")
    return given
