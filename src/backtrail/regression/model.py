"""One model of plain arrays, to which constants, linear models, trees and their sums all reduce."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from backtrail.episodes import Column
from backtrail.regression.forest import Forest


@dataclass(frozen=True, eq=False)
class Lookup:
    """A number for each level of one category: an indicator, a rank or a mean outcome."""

    category: int
    """Which column of the coded categories it reads."""
    table: Column
    """float32, by code. A code past the end counts as code 0, which is an unknown level."""

    def __call__(self, categories: Column) -> Column:
        codes = categories[:, self.category]
        return self.table[np.where(codes < len(self.table), codes, 0)]


def design(numbers: Column, categories: Column | None, lookups: Sequence[Lookup]) -> Column:
    """The float32 matrix that a model reads: the numbers, then one column for each look-up."""
    if categories is None or not lookups:
        return np.ascontiguousarray(numbers, np.float32)
    looked_up = np.stack([lookup(categories) for lookup in lookups], axis=1)
    return np.concatenate([numbers, looked_up], axis=1, dtype=np.float32)


def indicators(categories: Column | None, most: int = 32, fewest: int = 5) -> tuple[Lookup, ...]:
    """0/1 look-ups for each category's `most` commonest levels, among those with `fewest` rows."""
    lookups = []
    for category, codes in enumerate(() if categories is None else categories.T):
        counts = np.bincount(codes)
        for level in np.sort(np.argsort(-counts, kind="stable")[:most]):
            if fewest <= counts[level] < len(codes):
                table = np.arange(level + 2) == level
                lookups.append(Lookup(category, table.astype(np.float32)))
    return tuple(lookups)


@dataclass(frozen=True, eq=False)
class AdditiveModel:
    """`intercept + x @ linear + the sum of the forests at x`, where x is the `design` of a row."""

    intercept: Column
    """Shape (outputs,)."""
    linear: Column
    """Shape (columns, outputs)."""
    forests: tuple[Forest, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    """They give the last columns of x."""

    def __post_init__(self) -> None:
        if self.linear.ndim != 2 or self.linear.shape[1:] != self.intercept.shape:
            raise ValueError("the intercept and the coefficients do not fit together")
        if self.numbers < 0 or any(each.table.ndim != 1 for each in self.lookups):
            raise ValueError("the look-ups do not fit the coefficients")
        for forest in self.forests:
            outside = (forest.column < 0) | (forest.column >= max(self.columns, 1))
            if outside.any() or forest.loadings.shape[1] != self.outputs:
                raise ValueError("a forest does not fit the model's columns and outputs")

    @classmethod
    def constant(cls, values: Column, columns: int) -> "AdditiveModel":
        return cls(np.asarray(values, float), np.zeros((columns, len(values))))

    @property
    def outputs(self) -> int:
        return len(self.intercept)

    @property
    def columns(self) -> int:
        return len(self.linear)

    @property
    def numbers(self) -> int:
        """How many of the columns are coded numbers."""
        return self.columns - len(self.lookups)

    @property
    def parameters(self) -> int:
        leaves = sum(forest.value[forest.is_leaf].size for forest in self.forests)
        return self.outputs + int(np.count_nonzero(self.linear)) + leaves

    def __call__(self, numbers: Column, categories: Column | None = None) -> Column:
        """Shape (rows, outputs), from coded columns."""
        return self.predict(design(numbers, categories, self.lookups))

    def predict(self, x: Column) -> Column:
        """Shape (rows, outputs), from a matrix whose look-ups have been made."""
        x = np.ascontiguousarray(x, np.float32)
        outputs = self.intercept + x @ self.linear
        for forest in self.forests:
            outputs += forest(x)
        return np.asarray(outputs)

    def reading(self, lookups: Sequence[Lookup]) -> "AdditiveModel":
        """A model that was fitted on `design(numbers, categories, lookups)`, for coded columns.

        Look-ups that it makes no use of are dropped.
        """
        numbers = self.columns - len(lookups)
        used = np.asarray(self.linear.any(axis=1))
        used[:numbers] = True
        for forest in self.forests:
            used[forest.column[~forest.is_leaf]] = True
        places = np.maximum(np.cumsum(used) - 1, 0)
        forests = tuple(_moved(forest, places) for forest in self.forests)
        kept = tuple(each for each, keep in zip(lookups, used[numbers:], strict=True) if keep)
        return AdditiveModel(self.intercept, self.linear[used], forests, kept)

    def times(self, matrix: Column) -> "AdditiveModel":
        """The model whose outputs are these outputs @ `matrix`."""
        return self.mapped(lambda values: values @ matrix)

    def mapped(self, change: Callable[[Column], Column]) -> "AdditiveModel":
        """The model whose outputs are a linear function of these, along their last axis."""
        forests = tuple(replace(each, loadings=change(each.loadings)) for each in self.forests)
        return AdditiveModel(change(self.intercept), change(self.linear), forests, self.lookups)

    def plus(self, offsets: Column | float) -> "AdditiveModel":
        return replace(self, intercept=self.intercept + offsets)

    def to_arrays(self) -> dict[str, Column]:
        arrays = {"intercept": self.intercept, "linear": self.linear}
        arrays["categories"] = np.array([lookup.category for lookup in self.lookups], np.int32)
        arrays |= {f"table.{place}": lookup.table for place, lookup in enumerate(self.lookups)}
        for place, forest in enumerate(self.forests):
            arrays |= {f"forest.{place}.{f.name}": getattr(forest, f.name) for f in fields(Forest)}
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Column]) -> "AdditiveModel":
        """Raises `KeyError` or `ValueError` if they are not a model's."""
        forests: list[Forest] = []
        while f"forest.{len(forests)}.roots" in arrays:
            prefix = f"forest.{len(forests)}."
            forests.append(Forest(**{f.name: arrays[prefix + f.name] for f in fields(Forest)}))
        lookups = tuple(
            Lookup(int(category), arrays[f"table.{place}"])
            for place, category in enumerate(arrays["categories"])
        )
        return cls(arrays["intercept"], arrays["linear"], tuple(forests), lookups)


def weighted_sum(terms: Iterable[tuple[float, AdditiveModel]]) -> AdditiveModel:
    """The sum of weight times model, as one model. They share their numbers and outputs."""
    terms = list(terms)
    numbers, outputs = terms[0][1].numbers, terms[0][1].outputs
    terms = [(weight, model) for weight, model in terms if weight]
    lookups = {_content(each): each for _, model in terms for each in model.lookups}
    place_of = {content: numbers + place for place, content in enumerate(lookups)}
    intercept, linear = np.zeros(outputs), np.zeros((numbers + len(lookups), outputs))
    forests = []
    for weight, model in terms:
        places = np.array([*range(numbers), *(place_of[_content(e)] for e in model.lookups)], int)
        intercept += weight * model.intercept
        np.add.at(linear, places, weight * model.linear)
        for forest in model.forests:
            forests.append(replace(_moved(forest, places), loadings=weight * forest.loadings))
    return AdditiveModel(intercept, linear, tuple(forests), tuple(lookups.values()))


def _content(lookup: Lookup) -> tuple[int, bytes]:
    return lookup.category, lookup.table.tobytes()


def _moved(forest: Forest, places: Column) -> Forest:
    """The forest for a design in which column c has moved to `places[c]`."""
    if not len(places):
        return forest
    return replace(forest, column=places[forest.column].astype(np.int32))
