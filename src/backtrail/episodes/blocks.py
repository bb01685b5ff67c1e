"""Episodes in blocks: cutting them up without a copy, and measuring them."""

from collections.abc import Mapping
from dataclasses import fields

import numpy as np

from backtrail.episodes.allowed import AllowedSets
from backtrail.episodes.store import _PER_AFTER, _PER_EPISODE, _PER_ROW, Column, Episodes, _pick

BLOCK_ROWS, BLOCK_BYTES = 2**16, 2**24


def nbytes(episodes: Episodes) -> int:
    values = [getattr(episodes, field.name) for field in fields(episodes)]
    values += [
        column for value in values if isinstance(value, Mapping) for column in value.values()
    ]
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray | AllowedSets))


def block_edges(episodes: Episodes, block_bytes: int = BLOCK_BYTES) -> Column:
    """The episodes at which blocks of about equal size start, and then the number of episodes."""
    count = max(-(-episodes.rows // BLOCK_ROWS), -(-nbytes(episodes) // block_bytes))
    return np.unique(np.searchsorted(episodes.offsets, np.linspace(0, episodes.rows, count + 1)))


def episode_range(episodes: Episodes, start: int, stop: int) -> Episodes:
    """Episodes `start` up to `stop`, as views of the same columns."""
    if (start, stop) == (0, len(episodes)):
        return episodes
    first, end = episodes.offsets[start], episodes.offsets[stop]
    after = slice(*np.searchsorted(episodes.after_rows, [first, end]))
    ranges = (
        (_PER_ROW, slice(first, end)),
        (_PER_EPISODE, slice(start, stop)),
        (_PER_AFTER, after),
    )
    return episodes.replace(
        offsets=episodes.offsets[start : stop + 1] - first,
        after_rows=episodes.after_rows[after] - first,
        **{name: _pick(getattr(episodes, name), part) for names, part in ranges for name in names},  # type: ignore[arg-type]
    )
