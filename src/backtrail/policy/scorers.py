"""The scorers that need only NumPy: a regression, a weighted sum, and the best point of a grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from backtrail.coding import CATEGORIES, NUMBERS, Coding
from backtrail.episodes import Column, View
from backtrail.policy.scorer import Arrays, Scorer, namespace, register_scorer, restore, store
from backtrail.policy.tabulated import Tabulated
from backtrail.regression import AdditiveModel, Forest
from backtrail.spec import ContinuousActions, PolicyError


@register_scorer
@dataclass(frozen=True, eq=False)
class Regression(Scorer):
    """A constant, a linear model, trees or their sum, with each action's value in the reward's units."""

    kind = "regression"
    model: AdditiveModel
    temperature: float = 1.0

    @classmethod
    def constant(cls, values: Sequence[float] | Column, coding: Coding) -> Self:
        return cls(
            AdditiveModel.constant(np.asarray(values), len(coding.centre) + len(coding.flagged))
        )

    @cached_property
    def _tabulated(self) -> Tabulated:
        return Tabulated(self.model)

    def scores(self, inputs: Arrays) -> Any:
        numbers, categories = inputs[NUMBERS], inputs.get(CATEGORIES)
        if isinstance(numbers, np.ndarray):
            return self._tabulated(numbers, categories)
        # Scores may be large beside their differences, which float32 must keep.
        return exported(self.model.plus(-self.model.intercept.mean()), numbers, categories)

    def stored(self) -> tuple[dict[str, Any], dict[str, Column]]:
        return {"temperature": float(self.temperature)}, self.model.to_arrays()

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Column], coding: Coding
    ) -> Self:
        return cls(AdditiveModel.from_arrays(arrays), float(settings["temperature"]))

    @property
    def parameters(self) -> int:
        return self.model.parameters


def exported(model: AdditiveModel, numbers: Any, categories: Any) -> Any:
    """What the model gives, in operations that JAX and PyTorch share."""
    xp, columns = namespace(numbers), [numbers]
    for lookup in model.lookups:
        codes = categories[:, lookup.category]
        known = xp.where(codes < len(lookup.table), codes, 0)
        columns.append(floats(lookup.table, xp)[known][:, None])
    x = xp.concatenate(columns, axis=1)
    scores = floats(model.intercept, xp) + xp.zeros_like(x.sum(axis=1, keepdims=True))
    if model.linear.any():
        scores += x @ floats(model.linear, xp)
    for forest in model.forests:
        scores += _leaf_values(forest, x).sum(axis=1) @ floats(forest.loadings, xp)
    return scores


def _leaf_values(forest: Forest, x: Any) -> Any:
    xp = namespace(x)
    take = getattr(xp, "take_along_axis", None) or xp.take_along_dim
    column, left, right = (
        xp.asarray(places.astype(np.int64)) for places in (forest.column, forest.left, forest.right)
    )
    nodes = xp.broadcast_to(xp.asarray(forest.roots.astype(np.int64)), (len(x), len(forest.roots)))
    threshold = floats(forest.threshold, xp)
    for _ in range(forest.depth):
        nodes = xp.where(take(x, column[nodes], 1) <= threshold[nodes], left[nodes], right[nodes])
    return floats(forest.value, xp)[nodes]


def floats(values: Column, xp: Any) -> Any:
    return xp.asarray(values.astype(np.float32, copy=xp is not np))


@register_scorer
@dataclass(frozen=True, eq=False)
class WeightedSum(Scorer):
    """The scores of several scorers, each times its weight. None of them may have memory."""

    kind = "sum"
    weights: tuple[float, ...]
    scorers: tuple[Scorer, ...]
    temperature: float = 1.0

    def scores(self, inputs: Arrays) -> Any:
        return self.step(inputs, {}, None)[0]["scores"]

    def step(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        terms = zip(self.weights, self.scorers, strict=True)
        total = sum(float(w) * scorer.step(inputs, {}, allowed)[0]["scores"] for w, scorer in terms)
        return {"scores": total}, state

    def views(self, coding: Coding) -> Mapping[str, View]:
        current = super().views(coding)
        for scorer in self.scorers:
            if scorer.initial_state(1) or not scorer.views(coding).items() <= current.items():
                raise PolicyError("A scorer with memory cannot be part of a weighted sum.")
        return current

    def stored(self) -> tuple[dict[str, Any], dict[str, Column]]:
        arrays = {"weights": np.array(self.weights, float)}
        scorers = [store(scorer, f"{place}/", arrays) for place, scorer in enumerate(self.scorers)]
        return {"scorers": scorers, "temperature": float(self.temperature)}, arrays

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Column], coding: Coding
    ) -> Self:
        stored = enumerate(settings["scorers"])
        scorers = tuple(restore(own, f"{place}/", arrays, coding) for place, own in stored)
        return cls(tuple(arrays["weights"].tolist()), scorers, float(settings["temperature"]))

    @property
    def parameters(self) -> int:
        return sum(scorer.parameters for scorer in self.scorers)


@register_scorer
@dataclass(frozen=True, eq=False)
class Grid(Scorer):
    """A continuous action: the point to which another scorer gives the best score."""

    kind = "grid"
    sample = False
    scorer: Scorer
    points: Column
    """Shape (points, entries of the action), on the scale -1..1."""

    @classmethod
    def over(cls, scorer: Scorer, points: Column, actions: ContinuousActions) -> Self:
        """`points` are in the log's units."""
        low, high = np.array(actions.low), np.array(actions.high)
        half = np.where(high > low, (high - low) / 2, 1)
        return cls(scorer, (np.reshape(points, (len(points), -1)) - (low + high) / 2) / half)

    def step(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        outputs, state = self.scorer.step(inputs, state, None)
        best = outputs["scores"].argmax(-1)
        xp = namespace(best)
        return {"mean": (self.points if xp is np else floats(self.points, xp))[best]}, state

    def views(self, coding: Coding) -> Mapping[str, View]:
        return self.scorer.views(coding)

    def initial_state(self, rows: int) -> Arrays:
        return self.scorer.initial_state(rows)

    def stored(self) -> tuple[dict[str, Any], dict[str, Column]]:
        arrays = {"points": self.points}
        return store(self.scorer, "scorer/", arrays), arrays

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Column], coding: Coding
    ) -> Self:
        return cls(restore(settings, "scorer/", arrays, coding), arrays["points"])

    @property
    def parameters(self) -> int:
        return self.scorer.parameters
