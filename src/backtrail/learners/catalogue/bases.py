"""The columns whose products a catalogue's models are made of: lines, splines or steps."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from backtrail.coding import CATEGORIES, NUMBERS
from backtrail.episodes import Column
from backtrail.learners.catalogue import towers
from backtrail.learners.catalogue.towers import Inputs
from backtrail.policy import Tower
from backtrail.regression import AdditiveModel, Columns, Lookup, design, grow_tree, indicators

_KNOTS = np.array([0.002, 0.035, 0.15, 0.36, 0.64, 0.85, 0.965, 0.998])
_NEAREST_KNOTS = 1e-3
_MOST_CURVES, _MOST_STEPS, _MOST_COLUMNS = 6, 16, 400
_SAMPLE = 5000


class Family(IntEnum):
    CONSTANT, LINE, CURVE, LEVEL = range(4)


@dataclass(frozen=True, eq=False)
class Basis:
    tower: Tower
    """Gives the columns for any row or action."""
    columns: Columns


@dataclass(frozen=True, eq=False)
class _Block:
    tower: Tower
    family: Family
    prior: Column | None = None
    """None if it is each column's variance, as for indicators."""


@dataclass(frozen=True, eq=False)
class Side:
    """The rows, or the actions. Every basis stays level beyond the range that was logged."""

    inputs: Inputs
    weight: Column
    most_levels: int
    has_constant: bool

    @cached_property
    def _logged(self) -> Inputs:
        logged = np.flatnonzero(self.weight)
        return towers.taking(self.inputs, logged[:: 1 + len(logged) // (20 * _SAMPLE)])

    @cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        fewest = 5 if self.has_constant else 2
        return indicators(self._logged.get(CATEGORIES), self.most_levels, fewest)

    @cached_property
    def design(self) -> Column:
        return design(self.inputs[NUMBERS], self.inputs.get(CATEGORIES), self.lookups)

    @cached_property
    def _numbers(self) -> dict[int, Column]:
        """A sorted sample of each number that varies."""
        ordered = np.sort(self._logged[NUMBERS], axis=0)
        sample = ordered[np.linspace(0, len(ordered) - 1, min(_SAMPLE, len(ordered))).astype(int)]
        return {j: own for j, own in enumerate(sample.T) if own[-1] - own[0] > _NEAREST_KNOTS}

    @cached_property
    def constant(self) -> Basis:
        return self._basis([], with_levels=False)

    @cached_property
    def linear(self) -> Basis:
        ranges = {j: own[[0, -1]] for j, own in self._numbers.items()}
        lines = (self._through(j, ends, ends[:, None]) for j, ends in ranges.items())
        return self._basis(_Block(line, Family.LINE) for line in lines)

    @cached_property
    def splines(self) -> Basis:
        """A number's normal score, and then ever shorter waves in its rank."""
        from scipy.special import ndtri

        blocks, most = (
            [],
            min(_MOST_CURVES, max(_MOST_COLUMNS // 2 // (len(self._numbers) or 1), 1)),
        )
        for j, own in self._numbers.items():
            knots = _apart(np.quantile(own, _KNOTS, method="nearest"), own)
            rank = (
                (np.searchsorted(own, knots) + np.searchsorted(own, knots, "right")) / 2 / len(own)
            )
            waves = np.cos(np.pi * rank[:, None] * np.arange(min(most + 1, len(knots))))
            waves[:, 1] = ndtri(rank)
            at_rows = np.stack([np.interp(own, knots, wave) for wave in waves.T], axis=1)
            waves = waves @ np.linalg.pinv(np.linalg.qr(at_rows, "r"), 1e-4)
            blocks.append(_Block(self._through(j, knots, waves[:, 1:2]), Family.LINE))
            if curves := waves.shape[1] - 2:
                curve = self._through(j, knots, waves[:, 2:])
                blocks.append(_Block(curve, Family.CURVE, 1 / np.arange(1, curves + 1) ** 1.5))
        return self._basis(blocks)

    @cached_property
    def steps(self) -> Basis:
        """Whether a number is above each of its quantiles."""
        blocks, count = [], self.inputs[NUMBERS].shape[1]
        most = min(_MOST_STEPS, max(_MOST_COLUMNS // (len(self._numbers) or 1), 1))
        for j, own in self._numbers.items():
            middles = (np.arange(most + 1) + 0.5) / (most + 1)
            points = _apart(np.quantile(own, middles, method="nearest"), own)
            tree = grow_tree(points[:, None], np.tri(len(points), len(points) - 1, -1))
            nothing = AdditiveModel.constant(np.zeros(len(points) - 1), count)
            model = replace(nothing, forests=(replace(tree, column=tree.column + j),))
            blocks.append(_Block(towers.tower_of(model, np.eye(model.outputs)), Family.CURVE))
        return self._basis(blocks)

    def _through(self, number: int, knots: Column, values: Column) -> Tower:
        """Broken lines with these values at the knots, from hinges relu(knot - x)."""
        linear = np.zeros((self.inputs[NUMBERS].shape[1], len(knots)))
        linear[number] = -1
        slopes = np.diff(values, axis=0) / np.diff(knots.astype(float))[:, None]
        bends = np.diff(slopes, axis=0, prepend=0, append=0)
        return towers.tower_of(AdditiveModel(knots.astype(float), linear), bends, values[-1])

    def _levels(self) -> Iterable[_Block]:
        for category in dict.fromkeys(lookup.category for lookup in self.lookups):
            own = tuple(lookup for lookup in self.lookups if lookup.category == category)
            yield _Block(looking_up(own, self.inputs), Family.LEVEL)

    def _basis(self, numbers: Iterable[_Block], with_levels: bool = True) -> Basis:
        one = _Block(towers.constant(np.ones(int(self.has_constant)), self.inputs), Family.CONSTANT)
        blocks = [one, *numbers, *(self._levels() if with_levels else ())]
        tower = towers.side_by_side([each.tower for each in blocks])
        values = towers.outputs(tower, self.inputs)
        sizes = [len(each.tower.layers[0][1]) for each in blocks]
        block = np.repeat(np.arange(len(blocks)), sizes)
        shares = (self.weight / self.weight.sum()).astype(np.float32)
        mean = shares @ values * (block > 0)
        values -= mean
        variance = np.einsum("i,ij,ij->j", shares, values, values) + 1e-12
        values /= np.sqrt(variance)
        own = zip(blocks, np.split(variance, np.cumsum(sizes)[:-1]), strict=True)
        priors = [v / v.max(initial=0) if each.prior is None else each.prior for each, v in own]
        columns = Columns(
            values,
            np.unique(block, return_inverse=True)[1],
            np.repeat([each.family for each in blocks], sizes),
            np.concatenate(priors, dtype=np.float32),
        )
        return Basis(towers.times(tower, np.diag(variance**-0.5), -mean * variance**-0.5), columns)


def looking_up(lookups: tuple[Lookup, ...], inputs: Inputs) -> Tower:
    """An output for each look-up."""
    count, numbers = len(lookups), inputs[NUMBERS].shape[1]
    lowest = np.array([each.table.min() for each in lookups], float)
    model = AdditiveModel(-lowest, np.eye(numbers + count, count, -numbers), (), lookups)
    return towers.tower_of(model, np.eye(count), lowest)


def _apart(knots: Column, ordered: Column) -> Column:
    """Those that are not nearly the same, or else the two ends."""
    knots = knots[np.append(True, np.diff(knots) > _NEAREST_KNOTS)]
    return knots if len(knots) > 1 else ordered[[0, -1]]
