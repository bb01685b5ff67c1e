"""Observations laid out for someone else's learner, in NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from backtrail.coding import CATEGORIES, FIRST_CATEGORY, IMAGE, NUMBERS, Coding
from backtrail.episodes import Column, Episodes
from backtrail.spec import Feature, LogError, warn


@dataclass(frozen=True)
class _StoredColumn:
    """Stored compactly and widened batch by batch. The last entry stands for no observation."""

    values: Column
    one_hot: int | None = None
    factor: float = 1.0

    def take(self, index: Column) -> Column:
        taken = self.values.take(index, axis=0)
        if self.one_hot is not None:
            return np.asarray(taken[..., None] == np.arange(self.one_hot), np.float32)
        taken = taken.astype(np.float32, copy=False)
        return taken if self.factor == 1 else taken * np.float32(self.factor)


@dataclass(frozen=True)
class Observations:
    """The entries of `Episodes.observations`. Index -1 gives zeros."""

    parts: dict[str, _StoredColumn]
    joined: bool

    def take(self, index: Column) -> Any:
        taken = {name: part.take(index) for name, part in self.parts.items()}
        if not self.joined:
            return taken
        if len(taken) == 1:
            return taken.popitem()[1]
        flat = [values.reshape(*index.shape, -1) for values in taken.values()]
        return np.concatenate([np.zeros((*index.shape, 0), np.float32), *flat], axis=-1)


class ObservationLayout:
    """How `features` become `obs`: in the log's units, or else as `coding` scales them."""

    def __init__(
        self,
        features: tuple[Feature, ...],
        *,
        joined: bool = True,
        missing: float | None = None,
        coding: Coding | None = None,
    ) -> None:
        self._features, self._joined, self._coding = features, joined, coding
        self._missing = missing
        self._warned: set[str] = set()

    def of(self, episodes: Episodes) -> Observations:
        if self._coding is not None:
            return Observations(_scaled(episodes, self._coding), joined=True)
        parts = {}
        for numeric, run in groupby(self._features, lambda f: f.kind not in ("category", "image")):
            features = list(run)
            if numeric and self._joined:
                parts[features[0].name] = self._numbers(episodes, features)
            else:
                parts |= {feature.name: self._alone(episodes, feature) for feature in features}
        return Observations(parts, self._joined)

    def _alone(self, episodes: Episodes, feature: Feature) -> _StoredColumn:
        if feature.kind == "category":
            return self._category(episodes, feature)
        if feature.kind == "image":
            return _StoredColumn(_padded(_pieces(episodes, feature), 0))
        return self._numbers(episodes, [feature])

    def _numbers(self, episodes: Episodes, features: list[Feature]) -> _StoredColumn:
        count = episodes.rows + len(episodes.after_rows)
        widths = [feature.size for feature in features]
        values = np.zeros((count + 1, sum(widths)), np.float32)
        pieces = zip(*(_pieces(episodes, feature) for feature in features), strict=True)
        for offset, columns in zip((0, episodes.rows), pieces, strict=False):
            # Slabs stay in cache while they are filled column by column.
            for start in range(0, len(columns[0]), 4096):
                slabs = [column[start : start + 4096] for column in columns]
                # Agents with shorter vectors share a column with others.
                flat = [s.reshape(len(s), -1)[:, :n] for s, n in zip(slabs, widths, strict=True)]
                np.concatenate(flat, axis=1, out=values[offset + start :][: len(slabs[0])])
        if (absent := np.isnan(values)).any():
            values[absent] = self._missing or 0.0
            if self._missing is None:
                names = np.repeat([feature.name for feature in features], widths)
                self._warn_once(
                    f"Missing values of {', '.join(np.unique(names[absent.any(axis=0)]))} are 0 in "
                    "the batches. Choose another number, or NaN, with missing=."
                )
        shape = features[0].shape if len(features) == 1 else ()
        return _StoredColumn(values.reshape(count + 1, *shape) if shape else values)

    def _category(self, episodes: Episodes, feature: Feature) -> _StoredColumn:
        codes = _padded(_pieces(episodes, feature), -1)
        logged = next(f for f in episodes.spec.features if f.name == feature.name)
        if logged.categories != feature.categories:
            place_of = {text: place for place, text in enumerate(feature.categories)}
            places = np.array([*(place_of.get(text, -1) for text in logged.categories), -1])
            if ((places[codes] < 0) & (codes >= 0)).any():
                self._warn_once(f"New categories of {feature.name!r} are all zeros in the batches.")
            codes = places[codes]
        return _StoredColumn(codes, one_hot=len(feature.categories))

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


def features_of(observations: Any, features: tuple[Feature, ...]) -> dict[str, Column]:
    """A batch's joined or named observations as the columns of `Episodes` again."""
    widths = [len(f.categories) if f.kind == "category" else f.size for f in features]
    if isinstance(observations, Mapping):
        parts = [np.asarray(observations[feature.name]) for feature in features]
    else:
        flat = np.reshape(observations, (len(observations), -1))
        if flat.shape[1] != sum(widths):
            raise LogError(
                f"The batch's observations have {flat.shape[1]} values, not {sum(widths)}."
            )
        parts = np.split(flat, np.cumsum(widths)[:-1], axis=1)
    return {
        feature.name: np.where(part.any(axis=1), part.argmax(axis=1), -1)
        if feature.kind == "category"
        else part.reshape(len(part), *feature.shape)
        for feature, part in zip(features, parts, strict=True)
    }


def _scaled(episodes: Episodes, coding: Coding) -> dict[str, _StoredColumn]:
    count = episodes.rows + len(episodes.after_rows)
    coded = coding.encode(episodes.observations(), count, episodes.spec.features)
    parts = (
        {NUMBERS: _StoredColumn(_padded([coded[NUMBERS]], 0))} if coding.numeric_features else {}
    )
    for place, (name, vocabulary) in enumerate(coding.vocabularies.items()):
        codes = _padded([coded[CATEGORIES][:, place]], -1)
        parts[f"{CATEGORIES}:{name}"] = _StoredColumn(
            codes, one_hot=FIRST_CATEGORY + len(vocabulary)
        )
    for name in coded:
        if name.startswith(IMAGE):
            parts[name] = _StoredColumn(_padded([coded[name]], 0), factor=1 / 255)
    return parts


def _pieces(episodes: Episodes, feature: Feature) -> list[Column]:
    after = [episodes.after[feature.name]] if len(episodes.after_rows) else []
    return [episodes.features[feature.name], *after]


def _padded(pieces: list[Column], blank: int) -> Column:
    return np.concatenate([*pieces, np.full((1, *pieces[0].shape[1:]), blank, pieces[0].dtype)])
