"""What products of a few columns cannot hold: matches, large categories, and each action's own effect."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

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

    def of_large_categories(self, personal: bool) -> Iterator[Towers]:
        """A brand's effects on kinds of row, and a town's taste for kinds of action."""
        rows, pairs = self.rows, self.pairs
        for category in _large(pairs.actions):
            codes = pairs.actions.inputs[CATEGORIES][rows.action, category]
            basis, effects = self._by_level(codes, int(codes.max()) + 2, personal)
            if effects.size:
                of_actions = _by_code(category, effects, pairs.actions)
                yield towers.product(basis, of_actions, pairs.labels)
        z = pairs.actions.linear.columns.values
        for category in _large(pairs.rows) if personal else ():
            codes = rows.categories[: len(rows), category]
            found = fit_random_effects(
                codes, codes.max() + 2, lambda j: z[rows.action, j], z.shape[1], self.y, self.weight
            )
            if found:
                self.y = self.y - sum(own[codes] * z[rows.action, j] for j, own in found.items())
                of_rows = _by_code(category, np.stack([*found.values()], axis=1), pairs.rows)
                of_actions = towers.times(
                    pairs.actions.linear.tower, np.eye(z.shape[1])[:, [*found]]
                )
                yield towers.product(of_rows, of_actions, pairs.labels)

    def of_actions(self, personal: bool) -> Towers:
        """Each action's own intercept, and its slopes in the row's features in which actions differ."""
        pairs, one = self.pairs, np.ones(len(self.y))
        codes = pairs.catalogue.inputs[KNOWN][self.rows.action]
        intercepts = shrunk_effects(codes, pairs.labels, one, self.y, self.weight, _TIE_BREAK)
        self.y = self.y - intercepts[codes]
        basis, slopes = self._by_level(codes, pairs.labels, personal)
        rows = towers.side_by_side([pairs.rows.constant.tower, basis])
        own = np.column_stack([intercepts, slopes]).astype(np.float32)
        nothing = towers.constant(np.zeros(own.shape[1]), pairs.actions.inputs)
        return replace(towers.product(rows, nothing, pairs.labels), own=own)

    def _by_level(self, codes: Column, levels: int, personal: bool) -> tuple[Tower, Column]:
        """Some functions of the row, and each level's slopes in them."""
        side, rows = self.pairs.rows, self.rows
        basis = side.splines if personal else side.constant
        if len(rows) * basis.columns.values.shape[1] > _MOST_CELLS:
            basis = side.linear
        x = towers.outputs(basis.tower, towers.taking(rows.inputs, slice(len(rows))))
        found = fit_random_effects(
            codes, levels, lambda j: x[:, j], x.shape[1], self.y, self.weight
        )
        self.y = self.y - sum(own[codes] * x[:, j] for j, own in found.items())
        effects = np.array([*found.values()]).reshape(-1, levels).T
        return towers.times(basis.tower, np.eye(x.shape[1])[:, [*found]]), effects


def _large(side: Side) -> list[int]:
    columns = side.inputs[CATEGORIES].T if CATEGORIES in side.inputs else ()
    return [at for at, codes in enumerate(columns) if len(np.unique(codes)) > MOST_INDICATORS]


def _by_code(category: int, effects: Column, side: Side) -> Tower:
    return looking_up(
        tuple(Lookup(category, own.astype(np.float32)) for own in effects.T), side.inputs
    )
