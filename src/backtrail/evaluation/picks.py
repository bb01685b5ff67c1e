"""A policy's chances of labels, gathered a block of rows at a time.

Over many labels, a row keeps only a few draws from its chances. Sums over them are unbiased, their
noise is part of each row's term, and for a greedy policy they are exact.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from backtrail.episodes import Column, Episodes
from backtrail.policy import Distribution

_CELLS = 2_000_000
_DRAWS = 4


def blocks_of_rows(rows: int, width: int) -> Iterator[slice]:
    size = max(_CELLS // max(width, 1), 1)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


class Picks:
    def __init__(self, episodes: Episodes, is_sparse: bool, seed: int) -> None:
        self.action, self.labels = episodes.action, episodes.spec.actions.size
        count = episodes.rows + len(episodes.after_rows)
        self.chance = np.zeros(episodes.rows)
        """Of each row's logged action, exactly."""
        self.is_sparse = is_sparse
        if is_sparse:
            self.drawn, self.luck = np.full((count, _DRAWS), -1, np.int32), _luck(count, seed)
        else:
            self.dense = np.zeros((count, self.labels), np.float32)

    def add(self, places: Column, distribution: Distribution, columns: Column) -> None:
        """`columns` has the log's position of each of the distribution's labels, or -1."""
        own = np.flatnonzero(places < len(self.action))
        known, position = columns >= 0, np.full(self.labels, -1)
        position[columns[known]] = np.flatnonzero(known)
        taken = np.full(len(places), -1)
        taken[own] = position[self.action[places[own]]]
        self.chance[places[own]] = distribution.propensity_of(taken)[own]
        if not self.is_sparse:
            self.dense[places[:, None], columns[known]] = distribution.probabilities[:, known]
        elif distribution.choice is not None:
            self.drawn[places] = columns[distribution.choice, None]
        else:
            self.drawn[places] = columns[_draw(distribution.probabilities, self.luck[places])]

    def by_label(self) -> Any:
        return _counted(self.drawn, self.labels) if self.is_sparse else self.dense


def taking(labels: Column, episodes: Episodes, is_sparse: bool, seed: int) -> Any:
    """The chances of taking these labels, or an even draw where they are not allowed."""
    count, size = episodes.rows + len(episodes.after_rows), episodes.spec.actions.size
    labels, allowed = np.broadcast_to(labels, count), episodes.observations_allowed()
    barred = np.zeros(0, int)
    if allowed is not None:
        barred = np.flatnonzero(~allowed[np.arange(count), labels] & allowed.any(axis=1))
    if not is_sparse:
        chances = labels[:, None] == np.arange(size)
        if allowed is not None:
            chances[barred] = allowed[barred]
        return chances / chances.sum(axis=1, keepdims=True, dtype=np.float32)
    drawn, luck = np.repeat(labels[:, None].astype(np.int32), _DRAWS, axis=1), _luck(count, seed)
    for part in blocks_of_rows(len(barred), size):
        assert allowed is not None
        drawn[barred[part]] = _draw(allowed[barred[part]], luck[barred[part]])
    return _counted(drawn, size)


def _luck(count: int, seed: int) -> Column:
    """The same for every policy, so that two which act alike get the same draws."""
    return np.random.default_rng([seed, 10]).uniform(1e-6, 1 - 1e-6, count)


def _draw(odds: Column, luck: Column) -> Column:
    """A systematic sample of each row's positions."""
    sums = np.cumsum(odds.ravel(), dtype=float)
    ends = sums[odds.shape[1] - 1 :: odds.shape[1]]
    starts = np.append(0, ends[:-1])
    shares = (luck[:, None] + np.arange(_DRAWS)) / _DRAWS
    found = np.searchsorted(sums, starts[:, None] + shares * (ends - starts)[:, None], "right")
    return np.asarray(found % odds.shape[1])


def _counted(drawn: Column, labels: int) -> Any:
    known = drawn >= 0
    starts = np.append(0, np.cumsum(known.sum(axis=1)))
    shares = np.full(starts[-1], 1 / _DRAWS, np.float32)
    chances = csr_array((shares, drawn[known], starts), shape=(len(drawn), labels))
    chances.sum_duplicates()
    return chances
