"""Fitted Q evaluation in closed form (least-squares temporal differences), cross-fitted.

Sums of products are taken once per fold. A fold's model then comes from the sums of the others.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.basis import Group, StateBasis
from backtrail.evaluation.estimators import Values
from backtrail.evaluation.ridge import FREE, chosen_penalties, starting_penalties, unroll
from backtrail.evaluation.steps import Steps

Executor = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""A map that may run in parallel."""

_SLAB = 4096


def one_by_one(function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    return [function(argument) for argument in arguments]


@dataclass(frozen=True, eq=False)
class _Design:
    """Rows of the design matrix: the state basis, then its first columns times the action's."""

    states: Column
    actions: Column
    shared: int

    def slabs(self) -> Iterator[tuple[slice, Column]]:
        width = self.states.shape[1]
        for start in range(0, len(self.states), _SLAB):
            part = slice(start, start + _SLAB)
            states, actions = self.states[part], self.actions[part]
            slab = np.empty((len(states), self.width))
            slab[:, :width] = states
            products = actions[:, :, None] * states[:, None, : self.shared]
            slab[:, width:] = products.reshape(len(states), -1)
            yield part, slab

    @property
    def width(self) -> int:
        return int(self.states.shape[1] + self.actions.shape[1] * self.shared)

    def times(self, coefficients: Column) -> Column:
        width = self.states.shape[1]
        by_action = coefficients[width:].reshape(self.actions.shape[1], self.shared)
        products = (self.states[:, : self.shared] @ by_action.T) * self.actions
        return np.asarray(self.states @ coefficients[:width] + products.sum(axis=1))


def _own_sums(task: tuple[_Design, Column, Column]) -> tuple[Column, Column]:
    design, weight, reward = task
    gram, moments = np.zeros((design.width, design.width)), np.zeros(design.width)
    for part, slab in design.slabs():
        root = np.sqrt(weight[part])
        slab *= root[:, None]
        gram += slab.T @ slab
        moments += (root * reward[part]) @ slab
    return gram, moments


def _onward_sums(task: tuple[_Design, _Design, Column]) -> Column:
    design, following, weight = task
    onward = np.zeros((design.width, design.width))
    for (part, slab), (_, next_slab) in zip(design.slabs(), following.slabs(), strict=True):
        slab *= weight[part, None]
        onward += slab.T @ next_slab
    return onward


class ValueFitter:
    """Holds the sums that do not depend on the policy, so that further policies cost little.

    `actions` is the basis of the logged actions. With no columns, it fits the logger's own value.
    """

    def __init__(
        self, steps: Steps, basis: StateBasis, actions: Column, weight: Column, executor: Executor
    ) -> None:
        self.steps, self.basis, self.actions, self.executor = steps, basis, actions, executor
        room = (256 if steps.sequential else 640) // max(actions.shape[1], 1)
        self.shared = int(np.clip(room, 1, np.count_nonzero(basis.groups < Group.STEPS)))
        by_action = np.tile(basis.groups[: self.shared] + len(Group), actions.shape[1])
        self.groups = np.concatenate([basis.groups, by_action])
        # Scaled so that the weights sum to the number of rows that they are worth.
        fitted = weight[steps.fit_rows]
        self.weight = weight * (fitted.sum() / max(fitted @ fitted, 1e-300))
        tasks = [
            (self._design(r, actions), self.weight[r], steps.reward[r]) for r in steps.fold_rows
        ]
        grams, moments = zip(*executor(_own_sums, tasks), strict=True)
        self.grams, self.moments = np.array(grams), np.array(moments)

    def _design(self, places: Column, actions: Column) -> _Design:
        return _Design(self.basis.values[places], actions[places], self.shared)

    def fit(self, expected: Column) -> Values:
        """The values of the policy whose mean action basis at each observation is `expected`."""
        steps, tasks = self.steps, []
        for fold in steps.fold_rows:
            rows = fold[steps.discount[fold] > 0]
            following = self._design(steps.following[rows], expected)
            weight = self.weight[rows] * steps.discount[rows]
            tasks.append((self._design(rows, self.actions), following, weight))
        onwards = np.array(self.executor(_onward_sums, tasks))
        penalties = self._penalties(expected, onwards.sum(axis=0))
        # Off-policy backups can run away. Stiffer models cannot, since the constant one is stable.
        for floor in (0, 1e-3, 1e-2, 1e-1, 1):
            stiff = np.where(self.groups == FREE, 0, floor * len(steps.fit_rows)) + penalties
            values = self._cross_fit(expected, onwards, stiff)
            if not steps.sequential or feasible(values):
                break
        return Values(steps, np.nan_to_num(values.q), np.nan_to_num(values.v))

    def _penalties(self, expected: Column, onward: Column) -> Column:
        """Those that best suit the regression on the targets of a first, rough fit."""
        steps, rows = self.steps, self.steps.fit_rows
        gram, moments = self.grams.sum(axis=0), self.moments.sum(axis=0)
        penalties, weight = starting_penalties(self.groups), self.weight[rows]
        if not weight.any():
            return penalties
        rough = unroll(gram + np.diag(penalties), onward, moments, steps.remaining)
        following = self._design(steps.following[rows], expected).times(rough)
        target = steps.reward[rows] + steps.discount[rows] * following
        if not np.isfinite(target).all():
            return penalties
        mean = np.average(target, weights=weight)
        centred = moments + onward @ rough - mean * gram[0]
        squares = float(weight @ (target - mean) ** 2)
        return chosen_penalties(gram, centred[:, None], squares, weight.sum(), self.groups)

    def _cross_fit(self, expected: Column, onwards: Column, penalties: Column) -> Values:
        steps = self.steps
        q, v = np.zeros(len(steps)), np.zeros(len(expected))
        fold_of = steps.fold[steps.observation_rows]
        totals = [sums.sum(axis=0) for sums in (self.grams, onwards, self.moments)]
        for fold in range(len(onwards)):
            base = totals[0] - self.grams[fold] + np.diag(penalties)
            onward, moments = totals[1] - onwards[fold], totals[2] - self.moments[fold]
            held_out = np.flatnonzero(fold_of == fold)
            for places, coefficients in self._solutions(base, onward, moments, held_out):
                for part in np.array_split(places, 1 + len(places) // (8 * _SLAB)):
                    rows = part[part < len(steps)]
                    v[part] = self._design(part, expected).times(coefficients)
                    q[rows] = self._design(rows, self.actions).times(coefficients)
        return Values(steps, q, v)

    def _solutions(
        self, base: Column, onward: Column, moments: Column, places: Column
    ) -> Iterator[tuple[Column, Column]]:
        """Observations and their coefficients: one set for all, or one per count of steps left."""
        horizon = self.steps.remaining
        if horizon is None:
            yield places, unroll(base, onward, moments, None)
            return
        step = self.steps.observation_step[places]
        last = min(int(step.max(initial=0)), horizon - 1)
        coefficients = unroll(base, onward, moments, horizon - last)
        backup, reward = np.linalg.solve(base, onward), np.linalg.solve(base, moments)
        for at in range(last, -1, -1):
            yield places[step == at], coefficients
            coefficients = reward + backup @ coefficients


def feasible(values: Values) -> bool:
    """Whether nearly all fitted values are ones that the logged rewards could add up to."""
    if not values.steps.known.any():
        return False
    low, high = values.steps.value_range
    margin = 0.25 * (high - low) + 1e-6 * max(abs(low), abs(high)) + 1e-300
    return bool(((values.v >= low - margin) & (values.v <= high + margin)).mean() > 0.98)
