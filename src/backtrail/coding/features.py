"""Raw features to model inputs: scalers for numbers, and vocabularies for categories."""

import unicodedata
from collections.abc import Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from backtrail.episodes import Column
from backtrail.spec import Feature, Frozen, LogError, spell, suggest

NUMBERS, CATEGORIES, IMAGE = "numbers", "categories", "image:"
"""Names of coded columns. An image's is `IMAGE` followed by the feature's name."""

Counts = MutableMapping[str, int]
"""A `Counter`, or another mapping in which an absent key counts as 0."""

UNKNOWN, MISSING, FIRST_CATEGORY = 0, 1, 2
CLIP = 20.0
"""Scaled numbers stay within this, so that one wild value cannot wreck a network."""
_FEW_NUMBERS = 24
_PADDING = " \u00a0\u202f\ufeff\0"


class FeatureCoding(Frozen):
    """How some features become the arrays that a model reads.

    `numbers` holds every number, boolean and vector entry in feature order as
    `(x - centre) / scale`, with 0 for a missing one, and then a 0/1 flag for each entry in
    `flagged`. `categories` holds one code per category feature: `UNKNOWN`, `MISSING`, or
    `FIRST_CATEGORY` plus the position in the feature's vocabulary.
    """

    features: tuple[Feature, ...]
    centre: tuple[float, ...]
    scale: tuple[float, ...]
    flagged: tuple[int, ...]

    @model_validator(mode="after")
    def _check_scalers(self) -> Self:
        entries = sum(f.size for f in self.features if f.kind not in ("category", "image"))
        fits = len(self.centre) == len(self.scale) == entries
        if not (fits and all(0 <= place < entries for place in self.flagged)):
            raise ValueError("the scalers do not fit the features")
        return self

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns that `encode` gives."""
        images = [IMAGE + feature.name for feature in self._images]
        return [NUMBERS, *([CATEGORIES] if self.vocabularies else []), *images]

    @cached_property
    def _images(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind == "image"]

    @cached_property
    def numeric_features(self) -> list[Feature]:
        return [f for f in self.features if f.kind not in ("category", "image")]

    @cached_property
    def vocabularies(self) -> dict[str, dict[str, int]]:
        return {
            feature.name: {text: FIRST_CATEGORY + i for i, text in enumerate(feature.categories)}
            for feature in self.features
            if feature.kind == "category"
        }

    @cached_property
    def _tidy_spellings(self) -> dict[str, dict[str, str]]:
        return {
            name: {_tidy(text): text for text in reversed(vocabulary)}
            for name, vocabulary in self.vocabularies.items()
        }

    def category(self, name: str, value: Any) -> str | None:
        """A value of a category feature as the vocabulary spells it, or None if it is missing.

        Padding and the way in which accents are composed make no difference, as in a CSV file.
        """
        if value is None or value != value:
            return None
        if (text := spell(value)) in self.vocabularies[name]:
            return text
        return self._tidy_spellings[name].get(text := _tidy(text), text or None)

    @cached_property
    def _scaler(self) -> tuple[Column, ...]:
        # Shaped as one row, which spares a single decision the cost of broadcasting.
        centre, scale = np.array([self.centre]), np.array([self.scale])
        limits = centre - CLIP * scale, centre + CLIP * scale
        return centre, 1 / scale, *limits, np.array(self.flagged, np.intp)

    def __eq__(self, other: object) -> bool:
        # The default would also compare the cached arrays.
        return isinstance(other, FeatureCoding) and all(
            getattr(self, name) == getattr(other, name, None) for name in type(self).model_fields
        )

    def __hash__(self) -> int:
        return hash((self.features, self.centre, self.scale))

    def encode(
        self,
        columns: Mapping[str, Column],
        rows: int,
        features: Sequence[Feature] | None = None,
        unseen: Counts | None = None,
    ) -> dict[str, Column]:
        """Coded observation columns. `numbers` is always there, if only with no entries.

        With `features`, the columns are a log's, and categories are positions in its vocabulary;
        without, they are the values themselves. `unseen` counts unknown categories by feature.
        """
        for feature in self.features:
            if feature.name not in columns:
                hint = suggest(feature.name, columns, "columns")
                raise LogError(f"The policy needs the feature {feature.name!r}. {hint}")
        logged = {feature.name: feature for feature in features or ()}
        coded = {NUMBERS: self._numbers(columns, rows, logged)}
        if self.vocabularies:
            coded[CATEGORIES] = np.empty((rows, len(self.vocabularies)), np.int32)
        for place, name in enumerate(self.vocabularies):
            codes = self._codes(name, columns[name], logged.get(name))
            coded[CATEGORIES][:, place] = codes
            if unseen is not None and (count := np.count_nonzero(codes == UNKNOWN)):
                unseen[name] += int(count)
        for feature in self._images:
            coded[IMAGE + feature.name] = _pixels(columns[feature.name], feature)
        return coded

    def encode_values(
        self, rows: Sequence[Mapping[str, Any]], unseen: Counts | None = None
    ) -> dict[str, Column]:
        """The same as `encode`, from a few parsed rows. A missing value is None or NaN."""
        numbers: list[Any] = []
        codes: list[int] = []
        for row in rows:
            for feature in self.numeric_features:
                value = row[feature.name]
                numbers += value if type(value) is list else [value]
            for name, vocabulary in self.vocabularies.items():
                codes.append(MISSING if row[name] is None else vocabulary.get(row[name], UNKNOWN))
                if codes[-1] == UNKNOWN and unseen is not None:
                    unseen[name] += 1
        coded: dict[str, Column]
        if len(rows) == 1 and len(numbers) <= _FEW_NUMBERS:
            coded = {NUMBERS: np.array([self._scale_few(numbers)], np.float32)}
        else:
            values = np.array(numbers, float).reshape(len(rows), len(self.centre))
            coded = {NUMBERS: self.scale_numbers(values)}
        if self.vocabularies:
            coded[CATEGORIES] = np.array(codes, np.int32).reshape(len(rows), len(self.vocabularies))
        for feature in self._images:
            images = np.array([row[feature.name] for row in rows], np.uint8)
            coded[IMAGE + feature.name] = images.reshape(len(rows), *feature.shape)
        return coded

    def _codes(self, name: str, column: Column, logged: Feature | None) -> Column:
        vocabulary = self.vocabularies[name]

        def code(value: Any) -> int:
            text = self.category(name, value)
            return MISSING if text is None else vocabulary.get(text, UNKNOWN)

        if logged is not None and logged.kind == "category":
            texts = [*logged.categories, None]  # A missing value's -1 picks the last.
            if len(texts) > len(column):
                met, column = np.unique(column, return_inverse=True)
                texts = [texts[place] for place in met.tolist()]
            return np.array([*map(code, texts)], np.int32).take(column)
        return np.fromiter(map(code, column.tolist()), np.int32, len(column))

    def _numbers(
        self, columns: Mapping[str, Column], rows: int, logged: Mapping[str, Feature]
    ) -> Column:
        parts = [_entries(columns[f.name], f, logged.get(f.name)) for f in self.numeric_features]
        coded = np.empty((rows, len(self.centre) + len(self.flagged)), np.float32)
        # Slabs keep the float64 working copy small and in cache.
        for start in range(0, rows if parts else 0, 8192):
            slab = slice(start, start + 8192)
            values = np.concatenate([part[slab] for part in parts], axis=1, dtype=float)
            coded[slab] = self.scale_numbers(values)
        return coded

    def _scale_few(self, entries: Sequence[Any]) -> list[float]:
        """`scale_numbers` for one short row, where each call to NumPy costs more than the sums."""
        scaled = []
        for x, (centre, inverse, low, high) in zip(entries, self._scalers, strict=True):
            is_missing = x is None or x != x
            scaled.append(
                0.0
                if is_missing
                else ((low if x < low else high if x > high else x) - centre) * inverse
            )
        for place in self.flagged:
            scaled.append(entries[place] is None or entries[place] != entries[place])
        return scaled

    @cached_property
    def _scalers(self) -> list[list[float]]:
        return list(np.concatenate(self._scaler[:4]).T.tolist())

    def scale_numbers(self, values: Column) -> Column:
        """`numbers` from raw float64 entries of shape (rows, entries), which it overwrites."""
        centre, inverse_scale, lowest, highest, flagged = self._scaler
        missing = np.isnan(values)
        # Clipping first keeps the largest floats from overflowing.
        np.minimum(values, highest, out=values)
        np.maximum(values, lowest, out=values)
        values -= centre
        values *= inverse_scale
        if np.count_nonzero(missing):
            values[missing] = 0
        if len(flagged):
            return np.concatenate([values, missing.take(flagged, 1)], axis=1, dtype=np.float32)
        return values.astype(np.float32)


def _entries(column: Column, feature: Feature, logged: Feature | None) -> Column:
    """A numeric feature as (rows, size)."""
    if logged is not None and logged.kind == "category":
        raise LogError(f"The policy takes {feature.name!r} as a {feature.kind}, but it holds text.")
    width = int(np.prod(column.shape[1:])) if column.ndim > 2 else (*column.shape, 1)[1]
    entries = column.reshape(len(column), width)
    # Agents with shorter vectors share a column with others, padded with missing values.
    if width > feature.size and np.isnan(entries[:, feature.size :]).all():
        return entries[:, : feature.size]
    if width != feature.size:
        raise LogError(
            f"The feature {feature.name!r} has {width} values per row; the policy takes {feature.size}."
        )
    return entries


def _pixels(column: Column, feature: Feature) -> Column:
    if column.shape[1:] != feature.shape:
        raise LogError(
            f"The image {feature.name!r} has shape {column.shape[1:]}; the policy takes {feature.shape}."
        )
    return column.astype(np.uint8, copy=False)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip(_PADDING)
