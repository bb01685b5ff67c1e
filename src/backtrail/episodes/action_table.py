"""What describes each action: a column for each feature, with a row for each label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backtrail.spec import Feature, Label, spell


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ActionTable:
    """One row for each action. `Logs.action_table` has its rows in the order of the log's labels.

    Attributes:
        key: The name of the action's column, by which a table's rows are found.
        labels: Each row's action.
        features: The kind of each column that describes the actions.
        columns: Each feature's values, held as `Feature` says.
        ids: Each row's value in the key column. It is the label, but where an action's description
            changed within a log: there an earlier one is a row of its own, such as `shoe@1`.
        listed: False for the rows that the newest table lacks: actions that were logged and are
            not in it, and earlier descriptions.
        unused: The columns of the user's table that are no features, such as titles.
    """

    key: str
    labels: tuple[Label, ...]
    features: tuple[Feature, ...]
    columns: Mapping[str, NDArray[Any]]
    ids: tuple[Label, ...]
    listed: NDArray[np.bool_]
    unused: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        key: str,
        labels: Sequence[Label],
        features: Sequence[Feature],
        columns: Mapping[str, NDArray[Any]],
        unused: Sequence[str] = (),
    ) -> "ActionTable":
        """A table that lists each of these labels once."""
        return cls(
            key=key,
            labels=tuple(labels),
            features=tuple(features),
            columns=columns,
            ids=tuple(labels),
            listed=np.ones(len(labels), bool),
            unused=tuple(unused),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        names = ", ".join(feature.name for feature in self.features) or "nothing"
        return f"<ActionTable: {len(self):,} values of {self.key}, described by {names}>"

    @cached_property
    def _place_of(self) -> dict[str, int]:
        return {spell(label): place for place, label in enumerate(self.labels)}

    def places(self, labels: Sequence[Any]) -> NDArray[np.intp]:
        """Each label's row, or -1."""
        return np.array([self._place_of.get(spell(label), -1) for label in labels], np.intp)

    def describing(self, labels: Sequence[Label]) -> "ActionTable":
        """A row for each of these labels. Unknown ones have missing values, and are not listed."""
        if tuple(labels) == self.labels:
            return self
        places = self.places(labels)
        known = places >= 0
        columns = {}
        for feature in self.features:
            columns[feature.name] = missing_values(feature, len(places), self.columns[feature.name])
            columns[feature.name][known] = self.columns[feature.name][places[known]]
        ids = [
            label if place < 0 or self.ids[place] == self.labels[place] else self.ids[place]
            for label, place in zip(labels, places.tolist(), strict=True)
        ]
        listed = np.append(self.listed, False)[places]
        return replace(self, labels=tuple(labels), columns=columns, ids=tuple(ids), listed=listed)

    def current(self) -> "ActionTable":
        """Only the listed rows, which are the actions that a policy may choose from now on."""
        return self.describing([self.labels[place] for place in np.flatnonzero(self.listed)])

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """JSON values and plain arrays, from which `from_arrays` makes the table again."""
        about = {
            "key": self.key,
            "labels": self.labels,
            "features": [feature.model_dump(mode="json") for feature in self.features],
            "ids": None if self.ids == self.labels else self.ids,
            "unused": self.unused,
        }
        columns = {f"column_{i}": self.columns[x.name] for i, x in enumerate(self.features)}
        return about, columns | {"listed": self.listed}

    @classmethod
    def from_arrays(cls, about: Mapping[str, Any], arrays: Mapping[str, Any]) -> "ActionTable":
        """Raises `ValueError` or `LookupError` if the parts do not fit together."""
        labels = tuple(about["labels"])
        features = tuple(map(Feature.model_validate, about["features"]))
        columns = {feature.name: arrays[f"column_{i}"] for i, feature in enumerate(features)}
        ids, listed = tuple(about["ids"] or labels), arrays["listed"]
        fits = all(columns[x.name].shape == (len(labels), *x.shape) for x in features)
        if not fits or not len(ids) == len(listed) == len(labels):
            raise ValueError("the action table's columns differ in size")
        table = cls.of(about["key"], labels, features, columns, about["unused"])
        return replace(table, ids=ids, listed=listed)


def missing_values(feature: Feature, rows: int, like: NDArray[Any]) -> NDArray[Any]:
    return np.full((rows, *feature.shape), -1 if feature.kind == "category" else np.nan, like.dtype)
