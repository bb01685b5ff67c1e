"""Scores for a catalogue: a vector for the row, times a vector for the action."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from backtrail.coding import CATEGORIES, KNOWN, NUMBERS, Coding
from backtrail.episodes import Column
from backtrail.policy.scorer import Arrays, Scorer, below, namespace, register_scorer
from backtrail.policy.scorers import exported, floats
from backtrail.policy.tabulated import Tabulated
from backtrail.regression import AdditiveModel


@dataclass(frozen=True, eq=False)
class Tower:
    """Coded features to a vector: a linear model or trees, and then any further layers."""

    model: AdditiveModel
    layers: tuple[tuple[Column, Column], ...] = ()
    """A weight of shape (inputs, outputs) and a bias each. A ReLU comes before each layer."""

    @cached_property
    def _tabulated(self) -> Tabulated:
        return Tabulated(self.model, np.float32)

    def __call__(self, inputs: Arrays) -> Any:
        numbers, categories = inputs[NUMBERS], inputs.get(CATEGORIES)
        if (xp := namespace(numbers)) is np:
            x = self._tabulated(numbers, categories).astype(np.float32, copy=False)
        else:
            x = exported(self.model, numbers, categories)
        for weight, bias in self.layers:
            x = x.clip(0) @ floats(weight, xp) + floats(bias, xp)
        return x

    @property
    def parameters(self) -> int:
        return self.model.parameters + sum(weight.size + bias.size for weight, bias in self.layers)

    def to_arrays(self, prefix: str) -> dict[str, Column]:
        arrays = self.model.to_arrays()
        for place, (weight, bias) in enumerate(self.layers):
            arrays |= {f"weight.{place}": weight, f"bias.{place}": bias}
        return {prefix + name: values for name, values in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Column]) -> "Tower":
        places = range(sum(name.startswith("weight.") for name in arrays))
        layers = tuple((arrays[f"weight.{at}"], arrays[f"bias.{at}"]) for at in places)
        return cls(AdditiveModel.from_arrays(arrays), layers)


@register_scorer
@dataclass(frozen=True, eq=False)
class Towers(Scorer):
    """`rows(row) . (actions(the action's features) + its own effect)`, in the reward's units."""

    kind = "towers"
    rows: Tower
    actions: Tower
    own: Column
    """Shape (labels at training, rank). An action that is new since then has no effect of its own."""
    temperature: float = 1.0

    def pair_scores(self, inputs: Arrays, actions: Arrays) -> Any:
        return self.rows(inputs) @ self.action_vectors(actions).T

    def action_vectors(self, actions: Arrays) -> Any:
        known = actions[KNOWN]
        return self.actions(actions) + namespace(known).asarray(self._own)[known + 1]

    @cached_property
    def _own(self) -> Column:
        """With a first row of zeros, for new actions."""
        return np.pad(self.own.astype(np.float32), ((1, 0), (0, 0)))

    def stored(self) -> tuple[dict[str, Any], dict[str, Column]]:
        arrays = self.rows.to_arrays("rows/") | self.actions.to_arrays("actions/")
        return {"temperature": float(self.temperature)}, arrays | {"own": self.own}

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Column], coding: Coding
    ) -> Self:
        rows, actions = (Tower.from_arrays(below(name, arrays)) for name in ("rows/", "actions/"))
        return cls(rows, actions, arrays["own"], float(settings["temperature"]))

    @property
    def parameters(self) -> int:
        return self.rows.parameters + self.actions.parameters + int(np.count_nonzero(self.own))
