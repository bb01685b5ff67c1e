"""Which column lies behind a failed check, so that its message can name it."""

from collections.abc import Iterator

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.spec import spell

_BINS = 20
_FEWEST_EXPECTED = 15


def untried_region(episodes: Episodes, chance: Column) -> tuple[float, str] | None:
    """The largest share of rows on which the policy's action was never logged, and where it lies.

    `chance` is the policy's chance of each row's logged action.
    """
    found: list[tuple[int, str]] = []
    tried = chance > 0
    if not tried.any():
        return None
    for name, column, labels in _columns(episodes):
        if labels is not None:
            untried = np.bincount(column + 1) * (np.bincount(column + 1, tried) == 0)
            label = ("empty", *map(repr, labels))[untried.argmax()]
            found.append((int(untried.max()), f"{name} is {label}"))
        elif len(seen := column[tried & (column == column)]):
            found.append(
                (int((column < seen.min()).sum()), f"{name} is below {_spelled(seen.min())}")
            )
            found.append(
                (int((column > seen.max()).sum()), f"{name} is above {_spelled(seen.max())}")
            )
    rows, where = max(found, default=(0, ""))
    return (rows / episodes.rows, where) if rows * tried.mean() >= _FEWEST_EXPECTED else None


def clearest_predictor(episodes: Episodes) -> str | None:
    """The column whose value alone says most about a discrete action."""
    gains = {}
    for name, column, labels in _columns(episodes):
        if labels is None:
            level = np.searchsorted(np.sort(column), column) * _BINS // len(column)
        else:
            level = column + 1
        cells, counts = np.unique(np.stack([level, episodes.action]), axis=1, return_counts=True)
        # The chance that another row of the same level took the same action.
        others = np.maximum(np.bincount(level)[cells[0]] - 1, 1)
        gains[name] = float((counts * (counts - 1) / others).sum())
    return max(gains, key=gains.__getitem__, default=None)


def _columns(episodes: Episodes) -> Iterator[tuple[str, Column, tuple[str, ...] | None]]:
    """Each one's name and values, and the labels that a category's codes stand for."""
    for feature in episodes.spec.features:
        if feature.kind in ("number", "boolean", "category"):
            labels = feature.categories if feature.kind == "category" else None
            yield repr(feature.name), episodes.features[feature.name], labels
    if episodes.time is not None:
        yield "the time", episodes.time, None
    if episodes.source is not None:
        yield "the file", episodes.source, episodes.source_names


def _spelled(value: np.generic) -> str:
    if isinstance(value, np.datetime64):
        return str(value.astype("datetime64[m]"))
    return spell(float(f"{value:.6g}"))
