"""What products of a few columns cannot hold: matches, large categories, and each action's own effect."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtrail.coding import CATEGORIES, KNOWN, FeatureCoding
from backtrail.episodes import Column
from backtrail.learners.catalogue import towers
from backtrail.learners.catalogue.bases import Side, looking_up
from backtrail.learners.catalogue.pairs import Pairs
from backtrail.learners.rows import MOST_INDICATORS, CodedRows
from backtrail.policy import Tower, Towers
from backtrail.regression import AdditiveModel, Lookup, fit_random_effects, shrunk_effects

_MOST_MATCHED = 256
_EVIDENCE = 3.5
_TIE_BREAK = 1e-4
_MOST_CELLS = 20_000_000


def matches(pairs: Pairs, of_rows: FeatureCoding) -> Iterator[Towers]:
    """Where a row's category has an action's levels, or its vector an action's size, one coefficient
    for their product does the work of a whole block."""
    y, weight = pairs.y, pairs.weight
    for rows, actions in _alike(pairs, of_rows, pairs.catalogue.coding):
        match = pairs.predict(towers.product(rows, actions, pairs.labels))
        terms = np.bincount(pairs.action, weight * match * y)
        if abs(terms.sum()) > _EVIDENCE * np.linalg.norm(terms):
            slope = terms.sum() / (weight @ match**2)
            y = y - slope * match
            yield towers.total([(slope, towers.product(rows, actions, pairs.labels))])


def _alike(
    pairs: Pairs, rows: FeatureCoding, actions: FeatureCoding
) -> Iterator[tuple[Tower, Tower]]:
    def levels(side: Side, category: int, codes: list[int]) -> Tower:
        tables = ((np.arange(code + 2) == code).astype(np.float32) for code in codes)
        return looking_up(tuple(Lookup(category, table) for table in tables), side.inputs)

    for i, ours in enumerate(rows.vocabularies.values()):
        counts = np.bincount(pairs.rows.inputs[CATEGORIES][:, i], minlength=len(ours) + 2)
        for j, theirs in enumerate(actions.vocabularies.values()):
            shared = sorted(
                ours.keys() & theirs.keys(), key=lambda text: (-counts[ours[text]], text)
            )
            if len(shared := shared[:_MOST_MATCHED]) > 2:
                yield (
                    levels(pairs.rows, i, [ours[text] for text in shared]),
                    levels(pairs.actions, j, [theirs[text] for text in shared]),
                )
    for one in _vectors(rows):
        for other in _vectors(actions):
            if one.outputs == other.outputs:
                yield towers.passing(one), towers.passing(other)


def _vectors(coding: FeatureCoding) -> Iterator[AdditiveModel]:
    """Each vector feature's entries, in its own units."""
    start, numbers = 0, len(coding.centre) + len(coding.flagged)
    for feature in coding.numeric_features:
        own = slice(start, start := start + feature.size)
        if feature.size > 1:
            linear = np.eye(numbers)[:, own] * coding.scale[own]
            yield AdditiveModel(np.array(coding.centre[own]), linear)


@dataclass(eq=False)
class Residuals:
    """What a model leaves of every logged outcome. Each method takes its effects out of `y`."""

    rows: CodedRows
    pairs: Pairs
    y: Column
    weight: Column
    personal: bool
    """Whether effects may differ from row to row."""

    @cached_property
    def _basis(self) -> tuple[Tower, Column]:
        """The functions of a row in which actions may differ, and their values."""
        side, rows = self.pairs.rows, self.rows
        basis = side.splines if self.personal else side.constant
        if len(rows) * basis.columns.values.shape[1] > _MOST_CELLS and self.personal:
            basis = side.linear
        return basis.tower, towers.outputs(
            basis.tower, towers.taking(rows.inputs, slice(len(rows)))
        )

    def of_brands(self) -> Iterator[Towers]:
        """Of each large category of the actions. It gets only what several of its actions share."""
        pairs, action, (basis, x) = self.pairs, self.rows.action, self._basis
        one = np.ones(pairs.labels)
        for category in _large(pairs.actions):
            codes, found = pairs.actions.inputs[CATEGORIES][:, category], {}
            for j, column in enumerate(x.T):
                sizes = np.bincount(action, self.weight * column**2, pairs.labels)
                slopes = np.bincount(action, self.weight * column * self.y, pairs.labels)
                slopes, weight = (
                    slopes / (sizes + 1e-100),
                    sizes / (sizes + sizes[sizes > 0].mean()),
                )
                if own := fit_random_effects(
                    codes, codes.max() + 2, lambda _: one, 1, slopes, weight
                ):
                    found[j] = own[0]
                    self.y = self.y - own[0][codes[action]] * column
            if found:
                of_actions = _by_code(category, found, pairs.actions)
                yield towers.product(_only(basis, found), of_actions, pairs.labels)

    def of_towns(self) -> Iterator[Towers]:
        """Of each large category of the rows: its taste for each of the actions' features."""
        rows, pairs, basis = self.rows, self.pairs, self.pairs.actions.linear
        z = basis.columns.values
        for category in _large(pairs.rows) if self.personal else ():
            codes = rows.categories[: len(rows), category]
            if found := self._slopes(
                codes, codes.max() + 2, lambda j: z[rows.action, j], z.shape[1]
            ):
                of_rows = _by_code(category, found, pairs.rows)
                yield towers.product(of_rows, _only(basis.tower, found), pairs.labels)

    def of_actions(self) -> Towers:
        """Each action's own intercept, and its slopes in the row's features in which actions differ."""
        pairs, (basis, x) = self.pairs, self._basis
        codes = pairs.catalogue.inputs[KNOWN][self.rows.action]
        intercepts = shrunk_effects(codes, pairs.labels, x[:, 0], self.y, self.weight, _TIE_BREAK)
        self.y = self.y - intercepts[codes]
        found = self._slopes(codes, pairs.labels, lambda j: x[:, j], x.shape[1])
        found[0] = found.get(0, 0) + intercepts
        nothing = towers.constant(np.zeros(len(found)), pairs.actions.inputs)
        return Towers(_only(basis, found), nothing, np.stack([*found.values()], axis=1))

    def _slopes(
        self, codes: Column, levels: int, column: Callable[[int], Column], columns: int
    ) -> dict[int, Column]:
        found = fit_random_effects(codes, levels, column, columns, self.y, self.weight)
        self.y = self.y - sum(own[codes] * column(j) for j, own in found.items())
        return found


def _large(side: Side) -> list[int]:
    columns = side.inputs[CATEGORIES].T if CATEGORIES in side.inputs else ()
    return [at for at, codes in enumerate(columns) if len(np.unique(codes)) > MOST_INDICATORS]


def _only(basis: Tower, columns: Iterable[int]) -> Tower:
    return towers.times(basis, np.eye(len(basis.layers[0][1]))[:, [*columns]])


def _by_code(category: int, effects: dict[int, Column], side: Side) -> Tower:
    lookups = tuple(Lookup(category, own.astype(np.float32)) for own in effects.values())
    return looking_up(lookups, side.inputs)
