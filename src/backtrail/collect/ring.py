"""Numbered places that are reused in a ring, and multiply when all are taken."""

import numpy as np
from numpy.typing import NDArray

from backtrail.episodes import Column

Places = NDArray[np.int64]


class Ring:
    """Hands out free places, starting after the one that it gave last."""

    def __init__(self, size: int) -> None:
        self.taken = np.zeros(size, bool)
        self._cursor = 0

    @property
    def size(self) -> int:
        return len(self.taken)

    def take(self, count: int) -> Places:
        """`count` free places. The ring doubles until it has them."""
        places = (~self.taken[self._cursor :]).nonzero()[0][:count] + self._cursor
        if len(places) < count:
            while self.size - np.count_nonzero(self.taken) < count:
                self.taken = widened(self.taken, 2 * self.size)
            free = np.flatnonzero(~self.taken)
            start = np.searchsorted(free, self._cursor)
            places = free.take(np.arange(start, start + count), mode="wrap")
        self.taken[places] = True
        if count:
            self._cursor = int(places[-1]) + 1
        return places

    def release(self, places: Places) -> None:
        self.taken[places] = False


def widened(array: Column, size: int, axis: int = 0) -> Column:
    """The array with zeros added along `axis`, up to `size`."""
    if array.shape[axis] >= size:
        return array
    wider = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    wider[(slice(None),) * axis + (slice(array.shape[axis]),)] = array
    return wider
