"""Logged pairs of a row and an action, ready for a model of their features."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from backtrail.coding import KNOWN, NUMBERS
from backtrail.coding.catalogue import Catalogue
from backtrail.episodes import Column
from backtrail.learners.catalogue import towers
from backtrail.learners.catalogue.bases import Basis, Side
from backtrail.learners.catalogue.towers import Inputs
from backtrail.learners.rows import FOLDS, MOST_INDICATORS, CodedRows
from backtrail.policy import Towers
from backtrail.regression import Interactions, Taken

_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 200_000, 40_000, 2_000_000
_POPULAR = 3
"""Without propensities, an action with this many times the usual count has half the weight."""
_HEAVIEST = 3.0
_SAMPLE = 3000


@dataclass(frozen=True, eq=False)
class Pairs:
    catalogue: Catalogue
    rows: Side
    action: Column
    y: Column
    """The outcome less what is usual in its state."""
    seed: int

    @classmethod
    def of(cls, rows: CodedRows, y: Column, weight: Column) -> "Pairs":
        """Of a long log, a sample that keeps the rare large outcomes (Fithian and Hastie 2014)."""
        catalogue, rng = rows.coding.catalogue, np.random.default_rng([rows.seed, 21])
        assert catalogue is not None
        most = np.clip(_MOST_CELLS // max(rows.numbers.shape[1], 1), _FEWEST_ROWS, _MOST_ROWS)
        chances = 1.0 * (weight > 0)
        if chances.sum() > most:
            chances *= np.abs(y) + np.abs(y).mean() + 1e-100
            chances = np.minimum(chances * most / chances.sum(), 1)
        kept = np.flatnonzero(rng.random(len(y)) < chances)
        weight, action = weight[kept] / chances[kept], rows.action[kept]
        side = Side(towers.taking(rows.inputs, kept), weight / weight.mean(), MOST_INDICATORS, True)
        return cls(catalogue, side, action, y[kept], rows.seed)

    @property
    def weight(self) -> Column:
        return self.rows.weight

    @property
    def labels(self) -> int:
        return len(self.catalogue.trained)

    @cached_property
    def actions(self) -> Side:
        weight = np.bincount(self.action, self.weight, self.labels)
        return Side(self.catalogue.inputs, weight, 2 * MOST_INDICATORS, False)

    @cached_property
    def taken(self) -> Taken:
        x, z = self.rows.splines.columns.values[:, 1:], self.actions.splines.columns.values
        return Taken.of(self.action, self.weight, x, z)

    @cached_property
    def folds(self) -> list[tuple[Taken, Taken]]:
        """The rows to fit on and those to check on. Whole actions are held out, so that a model gets
        credit only for what carries over to new ones. With too few actions, there are no folds."""
        own = self.catalogue.inputs[KNOWN][self.action]
        counts = np.bincount(own)
        order = np.argsort(-counts - np.random.default_rng([self.seed, 22]).random(len(counts)))
        held_out = np.argsort(order)[own] % FOLDS == np.arange(FOLDS)[:, None]
        if np.count_nonzero(counts) <= FOLDS:
            return []
        return [(self.taken.among(~rows), self.taken.among(rows)) for rows in held_out]

    @cached_property
    def one(self) -> Towers:
        """Scores 1 for every row and action."""
        rows, actions = (towers.constant(np.ones(1), s.inputs) for s in (self.rows, self.actions))
        return towers.product(rows, actions, self.labels)

    @cached_property
    def nothing(self) -> Towers:
        return replace(self.one, actions=towers.times(self.one.actions, np.zeros((1, 1))))

    def less(self, models: list[Towers]) -> "Pairs":
        """With what these models leave of y."""
        less = replace(self, y=self.y - sum(map(self.predict, models)))
        vars(less).update(vars(self) | {"y": less.y})  # Nothing that is cached depends on y.
        return less

    def interactions(self, rows: Basis, actions: Basis) -> Interactions:
        return Interactions(rows.columns, actions.columns, self.y, self.weight)

    def product(self, rows: Basis, coefficients: Column, actions: Basis) -> Towers:
        used = np.eye(len(coefficients))[:, np.append(True, coefficients[1:].any(axis=1))]
        of_actions = towers.times(actions.tower, coefficients.T @ used)
        return towers.product(towers.times(rows.tower, used), of_actions, self.labels)

    def predict(self, model: Towers) -> Column:
        of_rows = towers.outputs(model.rows, self.rows.inputs)
        return self.taken.products(of_rows, model.action_vectors(self.catalogue.inputs))

    def compressed(self, model: Towers) -> Towers:
        """New actions must keep their scores too, so features are also tried in new combinations."""
        rng, actions = np.random.default_rng([self.seed, 23]), self.catalogue.inputs
        some = towers.taking(actions, rng.integers(self.labels, size=_SAMPLE))
        mixed: Inputs = {
            name: np.concatenate([actions[name], rng.permuted(own, axis=0)])
            for name, own in some.items()
        }
        rows = rng.permutation(len(self.rows.inputs[NUMBERS]))[: 4 * _SAMPLE]
        return towers.compressed(model, towers.taking(self.rows.inputs, rows), mixed)


def evenness(rows: CodedRows) -> Column:
    """Weights under which the log looks like an even draw, whatever the logging policy saw.

    Without them, an action that some rows nearly always get would pass for those rows' own level.
    """
    episodes, counts = rows.episodes, rows.counts
    by_count = 1 / (1 + counts[rows.action] / (_POPULAR * counts[counts > 0].mean()))
    if episodes.propensity is None:
        return np.asarray(by_count)
    offered = np.count_nonzero(counts) if episodes.allowed is None else episodes.allowed.sum(axis=1)
    inverse = 1 / np.maximum(episodes.propensity * offered, 1 / _HEAVIEST)
    return np.where(np.isnan(inverse), by_count, inverse)
