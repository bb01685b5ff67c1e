"""An action table as a policy holds it: with the coding of its features, and what training saw."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from backtrail.coding.features import FeatureCoding
from backtrail.episodes import ActionTable, Column
from backtrail.spec import Label, LogError, spell, suggest

KNOWN = "known"
"""The input that gives each action's position among the labels at training, or -1 if it is new."""


@dataclass(frozen=True, eq=False, repr=False)
class Catalogue:
    """Only `table` changes after training."""

    table: ActionTable
    coding: FeatureCoding
    """Of the table's features. It has none if the policy was trained without a table."""
    trained: tuple[Label, ...]
    """The labels at training, in the order of the scorers' own effects."""
    logged: Column
    """For each of those, how many logged decisions took it."""

    @classmethod
    def of_labels(cls, key: str, labels: Sequence[Label]) -> "Catalogue":
        """For a policy that was trained without a table, and so kept no counts."""
        coding = FeatureCoding(features=(), centre=(), scale=(), flagged=())
        table = ActionTable.of(key, labels, (), {})
        return cls(table, coding, table.labels, np.zeros(len(labels), np.int64))

    def over(self, table: ActionTable) -> "Catalogue":
        for feature in self.coding.features:
            if feature.name not in table.columns:
                hint = suggest(feature.name, table.columns, "columns")
                raise LogError(
                    f"The action table has no column {feature.name!r}, which the policy was "
                    f"trained with. {hint}"
                )
        newer = replace(self, table=table)
        vars(newer)["_places"] = self._places  # A server makes one for each request.
        return newer

    @cached_property
    def _places(self) -> dict[str, int]:
        return {spell(label): place for place, label in enumerate(self.trained)}

    @cached_property
    def known(self) -> Column:
        ids = self.table.ids
        spelled: Iterable[Any] = ids if set(map(type, ids)) == {str} else map(spell, ids)
        return np.fromiter(map(self._places.get, spelled, repeat(-1)), np.int32, len(ids))

    @cached_property
    def is_as_trained(self) -> bool:
        return np.array_equal(self.known, np.arange(len(self.trained)))

    @property
    def rarities(self) -> Column:
        """1 / (1 + the times that it was logged): for a new action, and then each one at training."""
        return np.asarray(1 / (1 + np.append(0, self.logged)))

    @cached_property
    def inputs(self) -> dict[str, Column]:
        """What a scorer is given of the table's actions: `numbers`, `categories` and `known`."""
        table = self.table
        coded = self.coding.encode(table.columns, len(table.labels), table.features)
        return coded | {KNOWN: self.known}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Catalogue):
            return False
        (settings, arrays), (other_settings, other_arrays) = self.stored(), other.stored()
        return settings == other_settings and all(
            values.tobytes() == other_arrays[name].tobytes() for name, values in arrays.items()
        )

    def __hash__(self) -> int:
        return hash(self.coding)

    def stored(self) -> tuple[dict[str, Any], dict[str, Column]]:
        """JSON values and arrays. The table's labels are stored with the policy's actions."""
        about, arrays = self.table.to_arrays()
        settings = {
            "table": about | {"labels": None},
            "coding": self.coding.model_dump(mode="json"),
            "trained": None if self.trained == self.table.labels else self.trained,
        }
        return settings, arrays | {"logged": self.logged}

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Column], labels: tuple[Label, ...]
    ) -> "Catalogue":
        table = ActionTable.from_arrays(settings["table"] | {"labels": labels}, arrays)
        coding = FeatureCoding.model_validate(settings["coding"])
        return cls(table, coding, tuple(settings["trained"] or labels), arrays["logged"])
