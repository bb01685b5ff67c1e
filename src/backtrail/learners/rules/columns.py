"""What rules may ask of a row: round thresholds on its numbers, and sets of its categories."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from backtrail.coding import CLIP, UNKNOWN, Coding
from backtrail.episodes import Column
from backtrail.learners.rows import CodedRows
from backtrail.regression import Lookup

_BINS = 32
_MOST_SINGLED_OUT, _MOST_COMPARED = 6, 3


@dataclass(frozen=True, eq=False)
class Binned:
    """A column of the coded numbers, or a look-up, and the thresholds that cut it into bins."""

    source: int | Lookup
    thresholds: Column
    """float32, ascending. Bin b holds the values above threshold b - 1 and up to threshold b."""
    bins: Column


def coded(coding: Coding, column: int, raw: Column | float) -> Column:
    """What the policy makes of these values of one number."""
    centre, scale = coding.centre[column], coding.scale[column]
    clipped = np.clip(raw, centre - CLIP * scale, centre + CLIP * scale)
    return np.asarray((clipped - centre) * (1 / scale), np.float32)


def raw_numbers(rows: CodedRows) -> Iterator[Column]:
    """Each coded number in the user's units."""
    for feature in rows.coding.numeric_features:
        yield from rows.episodes.features[feature.name].reshape(len(rows), -1).T[: feature.size]


def binned_numbers(rows: CodedRows) -> list[Binned]:
    cuts = [coded(rows.coding, c, _thresholds(raw)) for c, raw in enumerate(raw_numbers(rows))]
    cuts += [np.array([0.5], np.float32)] * len(rows.coding.flagged)
    return [
        Binned(column, own, np.searchsorted(own, rows.numbers[: len(rows), column]))
        for column, own in enumerate(map(np.unique, cuts))
        if len(own)
    ]


def _thresholds(values: Column) -> Column:
    """Between all distinct values if they are few, and else near the quantiles."""
    ordered = np.sort(values[~np.isnan(values)].astype(float))
    distinct = np.unique(ordered)
    if len(distinct) <= 2 * _BINS:
        lows, highs = distinct[:-1], distinct[1:]
    else:
        places = len(ordered) * np.arange(1, _BINS) // _BINS
        leeway = len(ordered) // (8 * _BINS)
        lows = ordered[places - leeway]
        after = np.searchsorted(distinct, ordered[places + leeway], "right")
        lows, highs = lows[after < len(distinct)], distinct[after[after < len(distinct)]]
    return np.array([roundest(low, high) for low, high in zip(lows, highs, strict=True)])


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` up to, but not including, `high`."""
    if low <= 0 < high:
        return 0.0
    largest = int(np.log10(max(abs(low), abs(high))))
    for digits in range(-largest - 1, 17 - largest):
        for near in (low, (low + high) / 2):
            if low <= (rounded := round(float(near), digits)) < high:
                return rounded
    return low


def binned_categories(rows: CodedRows, scores: Column, fewest: int) -> Iterator[Binned]:
    """Common levels one at a time, and all levels in order of how they favour one action over another.

    Levels with fewer than `fewest` rows go with those that were never seen.
    """
    leading = np.argsort(-np.bincount(scores.argmax(axis=1), minlength=scores.shape[1]))
    for category, codes in enumerate(rows.categories[: len(rows)].T):
        codes = np.where(np.bincount(codes)[codes] >= fewest, codes, UNKNOWN)
        counts = np.bincount(codes)
        common = [code for code in np.argsort(-counts, kind="stable") if code and counts[code]]
        singled_out = common[: 1 if np.count_nonzero(counts) == 2 else _MOST_SINGLED_OUT]
        tables = [np.arange(len(counts)) == code for code in singled_out]
        for first, second in combinations(leading[:_MOST_COMPARED], 2) if len(common) > 3 else ():
            contrast = scores[:, first] - scores[:, second]
            # Small levels are drawn towards the mean, where the unseen ones are too.
            means = np.bincount(codes, contrast - contrast.mean()) / (counts + fewest)
            means = np.where(counts > 0, means, means[UNKNOWN])
            ranks = np.unique(means, return_inverse=True)[1]
            tables.append(ranks * min(_BINS, ranks.max() + 1) // (ranks.max() + 1))
        for table in tables:
            if table.max() > table.min():
                thresholds = np.arange(int(table.max()), dtype=np.float32) + 0.5
                lookup = Lookup(category, table.astype(np.float32))
                yield Binned(lookup, thresholds, table[codes].astype(np.intp))
