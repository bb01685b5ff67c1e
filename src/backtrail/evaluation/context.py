"""What else a log knows before each decision: its time, its file, its groups and its past.

A logger may have gone by any of these, so they stand in the models beside the features.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.basis import standardised
from backtrail.evaluation.columns import CATEGORIES
from backtrail.evaluation.steps import FOLDS, Steps, fading_sums

_KNOTS = 12
_FILES = 24
_PERIODS = 200
_ENCODED_GROUPINGS = 8
_UNEVEN_WEIGHTS = 1.5
"""Inverse propensities vary, which makes the bias from small groups larger than its formula."""


@dataclass(frozen=True, eq=False)
class Context:
    """Each is (observations, columns)."""

    plain: Column
    """For trees, which find their own shapes."""
    shapes: Column
    """For linear models."""
    encoded: Column
    """For both: how each row's group acted and fared in the other folds."""


def context_of(steps: Steps, actions: Column, confounding: bool) -> Context:
    """Groups and the past cost time, so they count only if there may be `confounding`."""
    episodes, plain, shapes = steps.episodes, [], []
    if episodes.time is not None and episodes.time.min() != episodes.time.max():
        place = _quantile_of(episodes.time)
        plain += [place, *_calendar(episodes.time)]
        knots = np.linspace(0, 1, _KNOTS)
        shapes += [np.maximum(1 - np.abs(place - knot) * (_KNOTS - 1), 0) for knot in knots]
        for unit in _calendar(episodes.time):
            shapes += [unit == value for value in np.unique(unit)]
    if episodes.source is not None:
        plain.append(episodes.source)
        commonest = np.argsort(-np.bincount(episodes.source), kind="stable")[:_FILES]
        shapes += [episodes.source == number for number in commonest]
    if steps.per_decision:
        plain.append(steps.logged.step)
        shapes += [steps.logged.step == step for step in range(4)]
    encoded = []
    if confounding and len(steps.fit_rows):
        encoded = [*_past(steps, actions), *_encodings(steps, actions)]
    return Context(*(_table(steps, columns) for columns in (plain, shapes, encoded)))


def groupings(steps: Steps) -> Iterator[Column]:
    """Each row's level, for each way to group rows that has too many levels for indicators."""
    episodes = steps.episodes
    if episodes.time is not None:
        time = episodes.time
        period = time.astype("datetime64[D]") if time.dtype.kind == "M" else time
        levels = _levels(period)
        if levels.max() >= 5 * _PERIODS:
            levels = (_quantile_of(time) * _PERIODS).astype(int)
        if levels.max() >= _KNOTS:
            yield levels
    if episodes.source is not None and episodes.source.max() >= _FILES:
        yield episodes.source
    for feature in episodes.spec.features:
        column = episodes.features[feature.name]
        is_id = feature.kind == "number" and not (column[:1000] % 1 > 0).any()
        if feature.kind == "category" or is_id:
            levels = _levels(column)
            if (CATEGORIES if not is_id else _KNOTS) <= levels.max() < len(levels) / 3:
                yield levels


def _levels(column: Column) -> Column:
    return np.unique(column, return_inverse=True)[1]


def _quantile_of(values: Column) -> Column:
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[level] / len(values))


def _calendar(time: Column) -> list[Column]:
    """The day of the week and the hour, in pairs."""
    if time.dtype.kind != "M":
        return []
    hours = time.astype("datetime64[h]").astype(np.int64)
    return [hours // 24 % 7, hours % 24 // 2]


def _reward_beyond_action(steps: Steps, actions: Column) -> Column:
    """The reward, less what the action alone says of it."""
    rows, reward = steps.fit_rows, steps.episodes.reward
    x = np.column_stack([np.ones(len(rows)), actions[rows, :32]])
    slopes = np.linalg.solve(x.T @ x + np.eye(x.shape[1]) * 1e-6, x.T @ reward[rows])
    return np.asarray(reward - slopes[0] - actions[:, :32] @ slopes[1:])


def _past(steps: Steps, actions: Column) -> list[Column]:
    """The last reward of the row's episode, and the mean of all its earlier ones."""
    logged = steps.logged
    if logged.rows == len(logged):
        return []
    reward = _reward_beyond_action(steps, actions)[:, None]
    last, total = (fading_sums(logged, reward, decay)[: logged.rows, 0] for decay in (0, 1))
    return [last, total / (logged.step + 1)]


def _encodings(steps: Steps, actions: Column) -> Iterator[Column]:
    varied = np.argsort(-actions[steps.fit_rows].var(axis=0), kind="stable")
    kept = varied[: min(3, actions.shape[1] - 1)]
    targets = [_reward_beyond_action(steps, actions), *actions[:, kept].T]
    for levels in islice(groupings(steps), _ENCODED_GROUPINGS):
        for target in targets:
            yield _level_means(steps, levels, target)


def _level_means(steps: Steps, levels: Column, target: Column) -> Column:
    """The mean of each row's level in the other folds, shrunk by empirical Bayes."""
    weight = steps.row_weight
    centred = target - np.average(target, weights=weight)
    sums, counts = (_in_other_folds(steps, levels, each) for each in (weight * centred, weight))
    return np.asarray(sums / (counts + _prior_rows(levels, centred, weight)))


def _in_other_folds(steps: Steps, levels: Column, values: Column) -> Column:
    cells = levels * FOLDS + steps.fold
    return np.asarray(np.bincount(levels, values)[levels] - np.bincount(cells, values)[cells])


def _prior_rows(levels: Column, centred: Column, weight: Column) -> float:
    """The variance within levels, over that between them."""
    counts, sums = np.bincount(levels, weight), np.bincount(levels, weight * centred)
    variance = np.average(centred**2, weights=weight)
    between = ((sums**2 / np.maximum(counts, 1e-9)).sum() - len(counts) * variance) / len(levels)
    return float(max(variance - between, 0.05 * variance) / between) if between > 0 else np.inf


def small_group_bias(steps: Steps, actions: Column) -> Column:
    """For each label: how far its value is overrated, since both models shrink small groups alike.

    It is the covariance of action and reward between groups, times the share that both leave.
    """
    weight, bias = steps.row_weight, np.zeros(actions.shape[1])
    reward = _reward_beyond_action(steps, actions)
    reward -= np.average(reward, weights=weight)
    shares = np.average(actions, axis=0, weights=weight)
    for levels in islice(groupings(steps), _ENCODED_GROUPINGS):
        counts = _in_other_folds(steps, levels, weight)
        peers = _in_other_folds(steps, levels, weight * reward) / np.maximum(counts, 1e-9)
        for label in np.flatnonzero(shares > 0.05):
            taken = actions[:, label] - shares[label]
            products = weight * taken * peers
            if abs(products.sum()) > 3 * np.linalg.norm(products):
                priors = [_prior_rows(levels, each, weight) for each in (reward, taken)]
                left = np.prod([1 / (1 + counts / prior) for prior in priors], axis=0).mean()
                covariance = products.sum() / (weight @ (counts > 0))
                bias[label] += _UNEVEN_WEIGHTS * left * covariance / shares[label]
    return bias


def _table(steps: Steps, columns: list[Column]) -> Column:
    """Standardised, without constant columns. A final observation repeats the row before it."""
    if not columns or not len(steps.fit_rows):
        return np.zeros((len(steps.observation_rows), 0), np.float32)
    values = standardised(np.stack(columns, axis=1, dtype=np.float32), steps.fit_rows)
    return np.asarray(values[:, values.any(axis=0)][steps.observation_rows])
