"""Fitting a coding from statistics that blocks of a log give apart and that merge."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from backtrail.coding.catalogue import Catalogue
from backtrail.coding.coding import Coding
from backtrail.coding.features import FeatureCoding
from backtrail.episodes import (
    ActionTable,
    Column,
    Episodes,
    EpisodeSource,
    extend_actions,
    step_discounts,
)
from backtrail.spec import DiscreteActions, Feature, LogSpec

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
class FeatureStatistics:
    """What scalers and vocabularies are made of."""

    numbers: Moments
    missing: Column
    categories: dict[str, Counter[str]]

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Column],
        rows: int,
        logged: Sequence[Feature],
        features: Sequence[Feature],
    ) -> "FeatureStatistics":
        """For `features`, which may be fewer or narrower than the `logged` ones of the columns."""
        sample, by_name = _sample(rows, _SAMPLE_ROWS), {own.name: own for own in logged}
        sampled, missing, categories = [np.zeros((len(sample), 0))], [np.zeros(0, bool)], {}
        for feature in features:
            column, own = columns[feature.name], by_name[feature.name]
            if feature.kind == "category":
                categories[feature.name] = _count(column, own)
            elif feature.kind != "image":
                entries = column.reshape(len(column), own.size)[:, : feature.size]
                sampled.append(entries[sample])
                missing.append(np.asarray(np.isnan(entries).any(axis=0)))
        numbers = Moments.of(_without_outliers(np.concatenate(sampled, axis=1, dtype=float)))
        return cls(numbers, np.concatenate(missing), categories)

    def __add__(self, other: "FeatureStatistics") -> "FeatureStatistics":
        return FeatureStatistics(
            self.numbers + other.numbers,
            self.missing | other.missing,
            {name: counts + other.categories[name] for name, counts in self.categories.items()},
        )

    def coding(self, features: Sequence[Feature]) -> FeatureCoding:
        numbers = self.numbers
        reach = np.maximum(numbers.high - numbers.mean, numbers.mean - numbers.low)
        # A feature that is nearly always zero has a tiny deviation; its rare values must not be huge.
        scale = np.maximum(numbers.deviation, reach / 10)
        return FeatureCoding(
            features=tuple(self.with_vocabulary(feature, ()) for feature in features),
            centre=tuple(numbers.mean.tolist()),
            scale=tuple(np.where(numbers.high > numbers.low, scale, 1.0).tolist()),
            flagged=tuple(np.flatnonzero(self.missing).tolist()),
        )

    def with_vocabulary(self, feature: Feature, known: tuple[str, ...]) -> Feature:
        if feature.kind != "category":
            return feature
        counts = self.categories.get(feature.name, Counter())
        by_count = sorted(counts.keys() - set(known), key=lambda text: (-counts[text], text))
        new = sorted(by_count[: MAX_VOCABULARY - len(known)])
        return feature.model_copy(update={"categories": (*known, *new)})


@dataclass(frozen=True)
class Statistics:
    """What a coding needs to know of some episodes. Add those of the parts to get the whole's."""

    features: FeatureStatistics
    outcomes: Moments
    """Of the reward, of 1 - discount, and of their sum, which gives their covariance."""

    @classmethod
    def of(cls, episodes: Episodes, spec: LogSpec, gamma: float) -> "Statistics":
        """For the features in `spec`, which may be fewer or narrower than the episodes' own."""
        logged = episodes.spec.features
        usable = episodes.has_target if episodes.has_target.any() else slice(None)
        reward, loss = episodes.reward[usable], 1 - step_discounts(episodes, gamma)[usable]
        return cls(
            FeatureStatistics.of(episodes.features, episodes.rows, logged, spec.features),
            Moments.of(np.stack([reward, loss, reward + loss], axis=1)),
        )

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(self.features + other.features, self.outcomes + other.outcomes)

    def coding(self, spec: LogSpec) -> Coding:
        reward_scale, value_offset = self._value_scaler()
        return Coding(
            **self.features.coding(spec.features).given(),
            actions=spec.actions,
            reward_scale=reward_scale,
            value_offset=value_offset,
        )

    def extend(self, coding: Coding, spec: LogSpec) -> Coding:
        """An earlier coding with new categories and actions added at the end. Scalers stay frozen.

        It has no action table, since that of the new logs may differ.
        """
        coding = coding.as_trained()
        features = tuple(self.features.with_vocabulary(f, f.categories) for f in coding.features)
        actions = extend_actions(coding.actions, spec.actions)
        return coding.replace(features=features, actions=actions)

    def _value_scaler(self) -> tuple[float, float]:
        """The one value that best fits every state, and the spread of the errors that it leaves."""
        reward, loss, _ = self.outcomes.mean
        of_reward, of_loss, of_sum = self.outcomes.deviation**2
        offset = reward / loss if loss > 1e-4 else 0.0
        variance = of_reward + offset**2 * of_loss - offset * (of_sum - of_reward - of_loss)
        scale = float(np.sqrt(max(variance, 0)))
        return (scale if scale > 1e-6 * abs(reward) else abs(float(reward)) or 1.0), float(offset)


def fit_coding(logs: EpisodeSource, gamma: float = 0.99) -> Coding:
    """Learn how to turn the features of some logs into the arrays that a scorer reads.

    Numbers are standardised and categories are numbered. If the logs have an action table, its
    features are coded too, and a policy made with this coding keeps the table.

    Args:
        logs: What `read` returned.
        gamma: The discount per step, which sets the scale of values for networks.

    Returns:
        The coding. Its `inputs(episodes)` gives the arrays, and `Policy.of` takes it.
    """
    blocks = range(len(logs.block_rows))
    coding = coding_of(map(logs.block, blocks), logs.spec, gamma)
    if (table := logs.block(0).action_table) is None:
        return coding
    logged = sum(np.bincount(logs.block(at).action, minlength=coding.actions.size) for at in blocks)
    return with_catalogue(coding, table, np.asarray(logged))


def with_catalogue(coding: Coding, table: ActionTable, logged: Column) -> Coding:
    """The coding with an action table. `logged` counts the decisions that took each of its labels."""
    assert isinstance(coding.actions, DiscreteActions)
    features, labels = table.features, coding.actions.labels
    table = table.describing(labels)
    statistics = FeatureStatistics.of(table.columns, len(labels), features, features)
    catalogue = Catalogue(table, statistics.coding(features), labels, np.asarray(logged, np.int64))
    return coding.model_copy(update={"catalogue": catalogue})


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
