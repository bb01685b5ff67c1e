"""Fitting a coding from statistics that blocks of a log give apart and that merge."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from backtrail.coding.coding import Coding
from backtrail.episodes import Column, Episodes, EpisodeSource, extend_actions, step_discounts
from backtrail.spec import Feature, LogSpec

MAX_VOCABULARY = 10_000
"""Beyond its most frequent categories, a feature's values count as unknown."""
_SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class Moments:
    """Per entry: how many values, their mean, their sum of squared deviations and their range."""

    count: Column
    mean: Column
    squares: Column
    low: Column
    high: Column

    @classmethod
    def of(cls, values: Column) -> "Moments":
        """Of (rows, entries) with NaN for missing."""
        present = ~np.isnan(values)
        count = present.sum(axis=0)
        mean = np.where(present, values, 0).sum(axis=0) / np.maximum(count, 1)
        squares = (np.where(present, values - mean, 0) ** 2).sum(axis=0)
        low = np.fmin.reduce(values, axis=0, initial=np.inf)
        return cls(count, mean, squares, low, np.fmax.reduce(values, axis=0, initial=-np.inf))

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share, shift = other.count / np.maximum(count, 1), other.mean - self.mean
        squares = self.squares + other.squares + shift**2 * self.count * share
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Moments(count, self.mean + shift * share, squares, low, high)

    @property
    def deviation(self) -> Column:
        return np.asarray(np.sqrt(self.squares / np.maximum(self.count, 1)))


@dataclass(frozen=True)
class Statistics:
    """What a coding needs to know of some episodes. Add those of the parts to get the whole's."""

    numbers: Moments
    missing: Column
    categories: dict[str, Counter[str]]
    outcomes: Moments
    """Of the reward, of 1 - discount, and of their sum, which gives their covariance."""

    @classmethod
    def of(cls, episodes: Episodes, spec: LogSpec, gamma: float) -> "Statistics":
        """For the features in `spec`, which may be fewer or narrower than the episodes' own."""
        sample = _sample(episodes.rows, _SAMPLE_ROWS)
        logged = {feature.name: feature for feature in episodes.spec.features}
        sampled, missing, categories = [np.zeros((len(sample), 0))], [np.zeros(0, bool)], {}
        for feature in spec.features:
            column = episodes.features[feature.name]
            if feature.kind == "category":
                categories[feature.name] = _count(column, logged[feature.name])
            elif feature.kind != "image":
                entries = column.reshape(len(column), logged[feature.name].size)[:, : feature.size]
                sampled.append(entries[sample])
                missing.append(np.asarray(np.isnan(entries).any(axis=0)))
        usable = episodes.has_target if episodes.has_target.any() else slice(None)
        reward, loss = episodes.reward[usable], 1 - step_discounts(episodes, gamma)[usable]
        return cls(
            Moments.of(_without_outliers(np.concatenate(sampled, axis=1, dtype=float))),
            np.concatenate(missing),
            categories,
            Moments.of(np.stack([reward, loss, reward + loss], axis=1)),
        )

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.numbers + other.numbers,
            self.missing | other.missing,
            {name: counts + other.categories[name] for name, counts in self.categories.items()},
            self.outcomes + other.outcomes,
        )

    def coding(self, spec: LogSpec) -> Coding:
        numbers = self.numbers
        reach = np.maximum(numbers.high - numbers.mean, numbers.mean - numbers.low)
        # A feature that is nearly always zero has a tiny deviation; its rare values must not be huge.
        scale = np.maximum(numbers.deviation, reach / 10)
        reward_scale, value_offset = self._value_scaler()
        return Coding(
            features=tuple(self._with_vocabulary(f, ()) for f in spec.features),
            actions=spec.actions,
            centre=tuple(numbers.mean.tolist()),
            scale=tuple(np.where(numbers.high > numbers.low, scale, 1.0).tolist()),
            flagged=tuple(np.flatnonzero(self.missing).tolist()),
            reward_scale=reward_scale,
            value_offset=value_offset,
        )

    def extend(self, coding: Coding, spec: LogSpec) -> Coding:
        """An earlier coding with new categories and actions added at the end. Scalers stay frozen."""
        features = tuple(self._with_vocabulary(f, f.categories) for f in coding.features)
        actions = extend_actions(coding.actions, spec.actions)
        return coding.replace(features=features, actions=actions)

    def _with_vocabulary(self, feature: Feature, known: tuple[str, ...]) -> Feature:
        if feature.kind != "category":
            return feature
        counts = self.categories.get(feature.name, Counter())
        by_count = sorted(counts.keys() - set(known), key=lambda text: (-counts[text], text))
        new = sorted(by_count[: MAX_VOCABULARY - len(known)])
        return feature.model_copy(update={"categories": (*known, *new)})

    def _value_scaler(self) -> tuple[float, float]:
        """The one value that best fits every state, and the spread of the errors that it leaves."""
        reward, loss, _ = self.outcomes.mean
        of_reward, of_loss, of_sum = self.outcomes.deviation**2
        offset = reward / loss if loss > 1e-4 else 0.0
        variance = of_reward + offset**2 * of_loss - offset * (of_sum - of_reward - of_loss)
        scale = float(np.sqrt(max(variance, 0)))
        return (scale if scale > 1e-6 * abs(reward) else abs(float(reward)) or 1.0), float(offset)


def fit_coding(logs: EpisodeSource, gamma: float = 0.99) -> Coding:
    """The vocabularies and scalers of these logs' features. `gamma` sets the scale of values."""
    return coding_of(map(logs.block, range(len(logs.block_rows))), logs.spec, gamma)


def coding_of(blocks: Iterable[Episodes], spec: LogSpec, gamma: float) -> Coding:
    """For the features in `spec`, which may be fewer than the episodes' own."""
    parts = (Statistics.of(block, spec, gamma) for block in blocks)
    return reduce(Statistics.__add__, parts).coding(spec)


def _sample(rows: int, most: int) -> Column:
    if rows <= most:
        return np.arange(rows)
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def _count(codes: Column, feature: Feature) -> Counter[str]:
    counts = np.bincount(codes + 1, minlength=len(feature.categories) + 1)[1:]
    return Counter({feature.categories[i]: int(counts[i]) for i in np.flatnonzero(counts)})


def _without_outliers(values: Column) -> Column:
    """Pull values far outside the bulk in to a fence, so that they do not flatten all the others."""
    if not values.size:
        return values
    # A stride would see only one step of episodes that all have the same length.
    ordered = np.sort(values[_sample(len(values), 10_000)], axis=0)
    top = np.maximum((~np.isnan(ordered)).sum(axis=0) - 1, 0)
    tail = np.minimum(np.ceil(top * 0.01).astype(int), top // 2)
    entries = np.arange(values.shape[1])
    low, high = ordered[tail, entries], ordered[top - tail, entries]
    margin = np.where(high > low, 10 * (high - low), 1e100)
    return np.asarray(np.clip(values, np.nan_to_num(low) - margin, np.nan_to_num(high) + margin))
