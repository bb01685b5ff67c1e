"""A coding that changes nothing, for a rule that reads the log's own columns."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.coding.coding import Coding
from backtrail.coding.features import NUMBERS, Counts
from backtrail.episodes import Column, Episodes
from backtrail.spec import Feature, LogError, suggest

RAW = "raw:"
"""Followed by a feature's name, the name of its column."""


class RawCoding(Coding):
    """Numbers stay in their units, and categories are their text, with None for a missing one."""

    @cached_property
    def columns(self) -> list[str]:
        return [NUMBERS, *(RAW + feature.name for feature in self.features)]

    def encode(
        self,
        columns: Mapping[str, Column],
        rows: int,
        features: Sequence[Feature] | None = None,
        unseen: Counts | None = None,
    ) -> dict[str, Column]:
        logged = {feature.name: feature for feature in features or ()}
        coded: dict[str, Column] = {NUMBERS: np.zeros((rows, 0), np.float32)}
        for feature in self.features:
            if (column := columns.get(name := feature.name)) is None:
                hint = suggest(name, columns, "columns")
                raise LogError(f"The rule needs the column {name!r}. {hint}")
            kind = logged[name].kind if name in logged else None
            if kind == "category":
                column = np.array([*logged[name].categories, None], object)[column]
            elif kind == "boolean" and feature.kind == "category":
                column = np.array([False, True, None])[np.nan_to_num(column, nan=2).astype(int)]
            coded[RAW + name] = column
        return coded

    def encode_values(
        self, rows: Sequence[Mapping[str, Any]], unseen: Counts | None = None
    ) -> dict[str, Column]:
        types = {"category": object, "image": np.uint8}
        columns = {
            f.name: np.array([row[f.name] for row in rows], types.get(f.kind, float)).reshape(
                len(rows), *f.shape
            )
            for f in self.features
        }
        return self.encode(columns, len(rows))

    def encode_observations(
        self, episodes: Episodes, unseen: Counts | None = None
    ) -> dict[str, Column]:
        """Extra columns can be read too. A final observation has those of the row before it."""
        rows = np.concatenate([np.arange(episodes.rows), episodes.after_rows])
        columns = episodes.observations() | {k: v[rows] for k, v in episodes.extras.items()}
        for feature in self.features:
            if feature.name in episodes.features and feature not in episodes.spec.features:
                columns[feature.name] = _filled(columns[feature.name], rows)
        return self.encode(columns, len(rows), episodes.spec.features)


def _filled(column: Column, rows: Column) -> Column:
    missing = column < 0 if column.dtype.kind == "i" else np.isnan(column)
    own = np.arange(len(rows))
    return column[np.where(missing.reshape(len(rows), -1).any(axis=1), rows, own)]
