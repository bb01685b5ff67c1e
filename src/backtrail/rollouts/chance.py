"""Random numbers that depend only on seed, agent and step, whatever else runs beside them."""

import math
from collections.abc import Sequence

import numpy as np

from backtrail.episodes import Column
from backtrail.episodes.hashing import mix

_EDGE = 2.0**-53


def stream_of(seed: int, agent: int) -> int:
    return int(mix(mix(seed, 0x5EED), agent))


def uniform(streams: Sequence[int], steps: Sequence[int], count: int) -> Column:
    """`count` numbers strictly between 0 and 1 for each stream at its step."""
    places = np.array(steps)[:, None] * count + np.arange(count)
    hashes = mix(np.array(streams, np.uint64)[:, None], places)
    return ((hashes >> np.uint64(12)) + 0.5) / 2.0**52


def drift(fresh: Column, before: Column, correlation: float) -> Column:
    """Uniform numbers that stay near those `before`, which are NaN at an episode's start.

    As normal scores they follow an Ornstein-Uhlenbeck process, so each alone is still uniform.
    """
    from scipy.special import ndtr, ndtri

    scores = correlation * ndtri(before) + math.sqrt(1 - correlation**2) * ndtri(fresh)
    return np.where(np.isnan(before), fresh, np.clip(ndtr(scores), _EDGE, 1 - _EDGE))
