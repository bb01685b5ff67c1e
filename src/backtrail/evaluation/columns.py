"""Features of any kind as standardised columns, ranked by what they have to do with the outcome."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column, returns_to_go
from backtrail.evaluation.steps import Steps
from backtrail.spec import Feature

_SAMPLE = 20_000
_LEVELS = 12
"""A number with at most this many values also gets one column for each."""
CATEGORIES = 100
_PATCHES = 6


@dataclass(frozen=True, eq=False)
class Ranked:
    """The most telling columns first."""

    values: Column
    """(observations, columns)"""
    relevance: Column
    """From 0 to 1."""
    strong: int
    """How many columns stand out from chance."""
    smooth: Column
    """Whether a column takes many values."""


def ranked_columns(steps: Steps, actions: Column, limit: int) -> Ranked:
    """At most `limit` columns. `actions` is the basis of each row's logged action."""
    rows = steps.fit_rows if len(steps.fit_rows) else np.arange(len(steps))
    rows = rows[:: 1 + len(rows) // _SAMPLE]
    targets = _targets(steps, actions, rows)
    scores = np.array([_score(column[rows], targets) for column, _ in _columns(steps, rows)])
    order = np.argsort(-scores, kind="stable")[:limit]
    place = {int(number): rank for rank, number in enumerate(order)}
    values = np.empty((len(steps.observation_rows), len(order)), np.float32)
    smooth = np.zeros(len(order), bool)
    for number, (column, many) in enumerate(_columns(steps, rows)):
        if number in place:
            values[:, place[number]], smooth[place[number]] = column, many
    excess = np.maximum(scores[order], 0)
    relevance = np.sqrt((excess + 1) / (excess.max(initial=0) + 1))
    return Ranked(values, relevance, int(np.count_nonzero(excess > 2.5)), smooth)


def _targets(steps: Steps, actions: Column, rows: Column) -> Column:
    """What a useful column predicts: outcomes, how they vary by action, and the action itself."""
    chosen = actions[rows].astype(float)
    most = 6 if steps.episodes.action_table is None else 32
    chosen = chosen[:, np.argsort(-chosen.std(axis=0), kind="stable")[:most]]
    chosen -= chosen.mean(axis=0)
    outcomes = [steps.episodes.reward[rows]]
    if steps.sequential:
        outcomes += [returns_to_go(steps.episodes, min(steps.gamma, 0.9))[rows]]
        outcomes += [steps.discount[rows]]
    centred = [(outcome - outcome.mean())[:, None] for outcome in outcomes]
    targets = np.hstack([*centred, *(outcome * chosen for outcome in centred[:2]), chosen])
    targets -= targets.mean(axis=0)
    spread = targets.std(axis=0)
    return np.asarray(targets[:, spread > 1e-12] / spread[spread > 1e-12])


def _score(column: Column, targets: Column) -> float:
    """By how many standard deviations the column's link to the targets exceeds chance."""
    shapes = np.stack([column, np.abs(column)]).astype(float)
    shapes -= shapes.mean(axis=1, keepdims=True)
    links = (shapes @ targets) ** 2 / np.maximum(shapes**2 @ targets**2, 1e-12)
    return float((links.sum() - links.size) / np.sqrt(2 * max(links.size, 1)))


def _columns(steps: Steps, rows: Column) -> Iterator[tuple[Column, bool]]:
    """Each column over all observations, and whether it is smooth. `rows` set the scales."""
    episodes = steps.episodes
    observations = episodes.observations()
    for feature in episodes.spec.features:
        yield from feature_columns(feature, observations[feature.name], rows)
    if episodes.agent is not None:
        agent = np.unique(episodes.agent, return_inverse=True)[1]
        yield from _indicators(agent[episodes.episode_of_row][steps.observation_rows], rows)
    if isinstance(allowed := episodes.observations_allowed(), np.ndarray):
        for entry in allowed.T[:CATEGORIES]:
            yield from _numeric(entry.astype(float), rows)


def feature_columns(
    feature: Feature, column: Column, rows: Column
) -> Iterator[tuple[Column, bool]]:
    """Standardised numbers and indicators, and whether each is smooth. `rows` set the scales."""
    if feature.kind == "category":
        yield from _indicators(column, rows)
    else:
        for entry in _entries(column, feature).T:
            yield from _numeric(entry.astype(float), rows)


def _entries(column: Column, feature: Feature) -> Column:
    """As (observations, entries). An image gives the means of a few patches."""
    if feature.kind == "image":
        for axis in np.flatnonzero(np.array(column.shape[1:]) > _PATCHES) + 1:
            parts = np.array_split(column, _PATCHES, axis=axis)
            column = np.stack([part.mean(axis=axis, dtype=np.float32) for part in parts], axis=axis)
    return column.reshape(len(column), -1)


def _indicators(codes: Column, rows: Column) -> Iterator[tuple[Column, bool]]:
    values, counts = np.unique(codes[rows], return_counts=True)
    if len(values) > 1:
        for place in np.argsort(-counts, kind="stable")[: CATEGORIES if len(values) > 2 else 1]:
            if counts[place] > 2:
                yield 2.0 * ((codes == values[place]) - counts[place] / len(rows)), False


def _numeric(entry: Column, rows: Column) -> Iterator[tuple[Column, bool]]:
    missing = ~np.isfinite(entry)
    yield from _indicators(missing, rows)
    sample = entry[rows][~missing[rows]]
    if not sample.size or sample.min() == sample.max():
        return
    low, high = np.quantile(sample, [0.01, 0.99])
    bulk = np.clip(sample, low, high) if high > low else sample / 1.0
    # A column that is nearly always zero must not blow its rare values up.
    scale = max(bulk.std(), np.ptp(bulk) / 8)
    levels = len(np.unique(sample[:2000]))
    yield np.where(missing, 0.0, np.clip((entry - bulk.mean()) / scale, -6, 6)), levels > _LEVELS
    if 2 < levels <= _LEVELS and high > low:
        yield from _indicators(np.where(missing, np.inf, entry), rows)
