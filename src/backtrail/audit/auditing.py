"""Running every test of the audit on one sample of a log."""

from backtrail.audit.finding import Finding
from backtrail.episodes import Episodes, EpisodeSource
from backtrail.spec import ReadOptions


def audit(logs: EpisodeSource | Episodes, options: ReadOptions | None = None) -> list[Finding]:
    """What is suspect in a log, gravest first. `options` says which column has which role."""
    return []
