"""Under `--idle`: which rows are old enough to show whether their user came back.

Near the log's end, a user who returns is seen at once, and one who leaves only after `idle`. Taken
as they are, those rows make it seem that nobody leaves, whatever the policy does to them.
"""

from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column, End, Episodes

_RETURNS = 0.99
"""A user counts as gone after a silence longer than this share of all gaps between decisions."""
_FEWEST_GAPS = 100
_FEWEST_ENDINGS = 30


@dataclass(frozen=True, eq=False)
class Silence:
    settled: Column | None
    """For each row, whether its outcome is known either way. None if too few are."""
    gone: int = 0
    """Open episodes that are taken to have ended."""


def settle(episodes: Episodes) -> tuple[Episodes, Silence | None]:
    """The episodes with long-silent ones ended, and what is known of their rows."""
    is_open = episodes.ends == End.OPEN
    if episodes.time is None or not is_open.any():
        return episodes, None
    age = (episodes.time.max() - episodes.time).astype(float)
    # The reader has ended every episode that is silent for longer than the oldest open one.
    certain = age[episodes.last_rows[is_open]].max()
    usual = _usual_wait(episodes, age, min(certain, age.max() / 2))
    settled = age > (certain if usual is None else usual)
    if usual is None and np.count_nonzero(settled & episodes.terminated) < _FEWEST_ENDINGS:
        return episodes, Silence(None)
    gone = is_open & settled[episodes.last_rows]
    ends = np.where(gone, End.TERMINATED, episodes.ends).astype(np.int8)
    return episodes.replace(ends=ends), Silence(settled, int(gone.sum()))


def _usual_wait(episodes: Episodes, age: Column, watched: float) -> float | None:
    """The time within which nearly all returns come, if rows watched for longer show it."""
    returns = np.flatnonzero(episodes.step > 0)
    returns = returns[age[returns - 1] >= watched]
    if len(returns) < _FEWEST_GAPS:
        return None
    wait = float(np.quantile(age[returns - 1] - age[returns], _RETURNS, method="higher"))
    return wait if wait <= watched else None
