"""Fitted Q evaluation in closed form (least-squares temporal differences), cross-fitted.

Sums of products are taken once per fold. A fold's model then comes from the sums of the others.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.basis import Group, StateBasis
from backtrail.evaluation.design import Design, split_prediction
from backtrail.evaluation.estimators import Values
from backtrail.evaluation.ridge import FREE, chosen_penalties, starting_penalties, unroll
from backtrail.evaluation.steps import Steps

Executor = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""A map that may run in parallel."""


def one_by_one(function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    return [function(argument) for argument in arguments]


def _gram(task: tuple[Design, Column]) -> Column:
    design, weight = task
    return design.gram(weight)


def _with_next_states(task: tuple[Design, Column, Design]) -> Column:
    design, weight, following = task
    return design.cross(weight, following.state_columns, following.states.shape[1])


def _with_next_actions(task: tuple[Design, Column, Design]) -> Column:
    design, weight, following = task
    return design.cross(weight, following.by_action, following.width - following.states.shape[1])


@dataclass(frozen=True, eq=False)
class Backup:
    """What the Bellman equation needs of one policy, whatever the reward."""

    expected: Column
    """The policy's mean action basis at each observation."""
    onwards: Column
    """By fold: the products of each row's design with that of its next state, discounted."""


class ValueFitter:
    """Holds the sums that depend on neither policy nor reward, so that further ones cost little.

    `actions` is the basis of the logged actions. With no columns, it fits the logger's own value.
    `shared` is how many of the state's columns interact with each of those.
    """

    def __init__(
        self,
        steps: Steps,
        basis: StateBasis,
        actions: Column,
        weight: Column,
        executor: Executor,
        shared: int | None = None,
    ) -> None:
        self.steps, self.basis, self.actions, self.executor = steps, basis, actions, executor
        if shared is None:
            shared = (256 if steps.sequential else 640) // max(actions.shape[1], 1)
        self.shared = int(np.clip(shared, 1, np.count_nonzero(basis.groups < Group.STEPS)))
        by_action = np.tile(basis.groups[: self.shared] + len(Group), actions.shape[1])
        self.groups = np.concatenate([basis.groups, by_action])
        # Scaled so that the weights sum to the number of rows that they are worth.
        fitted = weight[steps.fit_rows]
        self.weight = weight * (fitted.sum() / max(fitted @ fitted, 1e-300))
        self._logged = [(rows, self.design(rows, actions)) for rows in steps.fold_rows]
        tasks = [(design, self.weight[rows]) for rows, design in self._logged]
        self.grams = np.array(executor(_gram, tasks))

    def design(self, places: Column, actions: Column) -> Design:
        return Design(self.basis.values[places], actions[places], self.shared)

    def regress(self, target: Column, undersmooth: bool) -> Column:
        """By fold: the coefficients of a ridge regression of `target`, fitted on the other folds.

        What is shrunk out of a confounder's effect turns into bias, so one can `undersmooth` those.
        """
        moments, gram = self._moments(target), self.grams.sum(axis=0)
        chosen = self._penalties(target[self.steps.fit_rows], moments.sum(axis=0))
        main = np.isin(self.groups, (Group.STRONG, Group.WEAK, Group.CONTEXT))
        penalties = np.diag(np.where(main & undersmooth, chosen / 8, chosen))
        return np.array(
            [
                np.linalg.solve(gram - own_gram + penalties, moments.sum(axis=0) - own_moments)
                for own_gram, own_moments in zip(self.grams, moments, strict=True)
            ]
        )

    def links(self, target: Column) -> Column:
        """(the action's columns, the shared ones): each product's link to the target, as a z score."""
        gram, weight = self.grams.sum(axis=0), self.weight
        centred = target - np.average(target, weights=weight)
        noise = np.diag(gram) * np.average(centred**2, weights=weight)
        links = self._moments(centred).sum(axis=0) / np.sqrt(np.maximum(noise, 1e-300))
        return np.asarray(links[len(self.basis.groups) :].reshape(-1, self.shared))

    def backup(self, expected: Column) -> Backup:
        """Most of it is shared. Only rows that lead to another choice than the commonest cost time."""
        usual = np.median(expected[:: 1 + len(expected) // 1000], axis=0)
        by_state = self._onward_states
        by_action = usual[:, None] * by_state[:, :, None, : self.shared]
        by_action = by_action.reshape(*by_state.shape[:2], usual.size * self.shared)
        if (unusual := expected - usual).any():
            by_action += self._onward_sums(_with_next_actions, unusual, unusual.any(axis=1))
        return Backup(expected, np.concatenate([by_state, by_action], axis=2))

    @cached_property
    def _onward_states(self) -> Column:
        everywhere = np.ones(len(self.basis.values), bool)
        return self._onward_sums(_with_next_states, np.zeros((len(everywhere), 0)), everywhere)

    def _onward_sums(self, sums: Callable[[Any], Column], actions: Column, used: Column) -> Column:
        steps = self.steps
        weight = self.weight * steps.discount * used[steps.following]
        tasks = [
            (design, weight[rows], self.design(steps.following[rows], actions))
            for rows, design in self._logged
        ]
        return np.array(self.executor(sums, tasks))

    def fit(self, backup: Backup, reward: Column, penalties: Column | None = None) -> Values:
        """The values of a policy, as sums of `reward`. Penalties take as long to choose as that."""
        steps, moments = self.steps, self._moments(reward)
        if penalties is None:
            penalties = self._bellman_penalties(backup, reward, moments.sum(axis=0))
        # Off-policy backups can run away. Stiffer models cannot, since the constant one is stable.
        for floor in (0, 1e-3, 1e-2, 1e-1, 1):
            stiff = np.where(self.groups == FREE, 0, floor * len(steps.fit_rows)) + penalties
            values = Values(steps, reward, *self._cross_fit(backup, moments, stiff))
            if feasible(values):
                break
        return Values(steps, reward, np.nan_to_num(values.q), np.nan_to_num(values.v), penalties)

    def split(self, places: Column, coefficients: Column) -> tuple[Column, Column]:
        return split_prediction(self.basis.values, places, coefficients, self.shared)

    def _moments(self, target: Column) -> Column:
        weighted = self.weight * target
        return np.array([design.sums(weighted[rows]) for rows, design in self._logged])

    def _penalties(self, target: Column, moments: Column) -> Column:
        """Those that best suit the regression of a target, which is given for the rows fitted on."""
        gram, weight = self.grams.sum(axis=0), self.weight[self.steps.fit_rows]
        if not weight.any() or not np.isfinite(target).all():
            return starting_penalties(self.groups)
        mean = np.average(target, weights=weight)
        centred, squares = moments - mean * gram[0], float(weight @ (target - mean) ** 2)
        return chosen_penalties(gram, centred[:, None], squares, weight.sum(), self.groups)

    def _bellman_penalties(self, backup: Backup, reward: Column, moments: Column) -> Column:
        """Those that best suit the targets of a first, rough fit."""
        steps, rows, onward = self.steps, self.steps.fit_rows, backup.onwards.sum(axis=0)
        base = self.grams.sum(axis=0) + np.diag(starting_penalties(self.groups))
        rough = unroll(base, onward, moments, steps.remaining)
        level, effects = self.split(steps.following[rows], rough)
        following = level + (effects * backup.expected[steps.following[rows]]).sum(axis=1)
        target = reward[rows] + steps.discount[rows] * following
        return self._penalties(target, moments + onward @ rough)

    def _cross_fit(
        self, backup: Backup, moments: Column, penalties: Column
    ) -> tuple[Column, Column]:
        steps = self.steps
        q, v = np.zeros(len(steps)), np.zeros(len(backup.expected))
        fold_of = steps.fold[steps.observation_rows]
        by_fold = (self.grams, backup.onwards, moments)
        totals = [sums.sum(axis=0) for sums in by_fold]
        for fold, parts in enumerate(zip(*by_fold, strict=True)):
            gram, onward, source = (total - part for total, part in zip(totals, parts, strict=True))
            base, held_out = gram + np.diag(penalties), np.flatnonzero(fold_of == fold)
            for places, coefficients in self._solutions(base, onward, source, held_out):
                level, effects = self.split(places, coefficients)
                v[places] = level + (effects * backup.expected[places]).sum(axis=1)
                own = places < len(steps)
                rows = places[own]
                q[rows] = level[own] + (effects[own] * self.actions[rows]).sum(axis=1)
        return q, v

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
    low, high = values.steps.value_range(values.reward)
    margin = 0.25 * (high - low) + 1e-6 * max(abs(low), abs(high)) + 1e-300
    return bool(((values.v >= low - margin) & (values.v <= high + margin)).mean() > 0.98)
