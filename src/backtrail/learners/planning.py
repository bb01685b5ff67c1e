"""Fitted Q iteration: from each row's reward to a target that includes the best play afterwards."""

import numpy as np

from backtrail.episodes import Column, discounted_sums, step_discounts
from backtrail.episodes.targets import value_range
from backtrail.learners.nuisance import regress
from backtrail.learners.rows import CodedRows
from backtrail.regression import Model

_ITERATIONS = 5
_TRACE = 0.6
"""The lambda of Q(lambda). It carries values several steps back in each iteration."""
_TABLE_VISITS = 25


def looks_ahead(rows: CodedRows, gamma: float) -> bool:
    """Whether anything that follows a decision counts towards its value."""
    return bool(step_discounts(rows.episodes, gamma)[rows.episodes.has_target].any())


class Planner:
    """The value of each state under the best policy, for one reward."""

    def __init__(self, rows: CodedRows, reward: Column, gamma: float, untried: Model) -> None:
        """`reward` is NaN where it is unknown."""
        episodes = rows.episodes
        self._rows, self._reward = rows, reward
        self._known = episodes.has_target & ~np.isnan(reward)
        self._weight = rows.weight * self._known
        self._discount = np.where(episodes.has_target, step_discounts(episodes, gamma), 0)
        self._range = value_range(reward[self._known], self._discount[self._known])
        self._action, self._open = _choices(rows, untried)

    def advantages(self, boost: bool) -> Column:
        """r + gamma V(next state) - V(state) for each row, or NaN where that is unknown."""
        states = self._rows.states
        is_tabular = states is not None and len(self._rows) >= _TABLE_VISITS * len(states)
        values = self._from_table() if is_tabular and boost else self._from_regressions(boost)
        return np.where(self._known, self._target(values) - values[: len(self._rows)], np.nan)

    def _target(self, values: Column) -> Column:
        following = self._rows.episodes.following
        return np.where(self._known, self._reward + self._discount * values[following], 0)

    def _best(self, usual: Column, advantages: Column) -> Column:
        best = np.where(self._open, advantages, -np.inf).max(axis=1)
        return np.asarray(np.clip(usual + best, *self._range))

    @property
    def _level(self) -> float:
        """The one value that fits all states best."""
        ending = self._weight @ (1 - self._discount)
        return float(self._weight @ np.nan_to_num(self._reward) / ending) if ending else 0.0

    def _from_regressions(self, boost: bool) -> Column:
        rows, episodes = self._rows, self._rows.episodes
        x, own_x = rows.x_and_context, rows.x_and_context[: len(rows)]
        continues = episodes.following == np.arange(1, len(rows) + 1)
        values, taken = np.full(len(x), self._level), np.full(len(rows), self._level)
        held_out = rows.early_stopping
        for iteration in range(min(_ITERATIONS, episodes.lengths.max() + 1)):
            # The first target is the logged return. Later ones correct it for the logger's mistakes.
            trace = self._discount * continues * (_TRACE if iteration else 1)
            errors = np.where(self._known, self._target(values) - taken, 0)
            y = taken + discounted_sums(errors, trace, episodes.last_rows)
            usual = regress(own_x, y, self._weight, held_out, boost).predict(x)[:, 0]
            left, advantages = y - usual[: len(rows)], np.zeros(self._open.shape)
            for action in np.unique(self._action):
                own = np.flatnonzero(self._action == action)
                model = regress(x[own], left[own], self._weight[own], held_out[own], boost)
                advantages[:, action] = model.predict(x)[:, 0]
            values = self._best(usual, advantages)
            taken = usual[: len(rows)] + advantages[np.arange(len(rows)), self._action]
        return values

    def _from_table(self) -> Column:
        """Value iteration, with each advantage lowered by part of its standard error."""
        states, actions, weight = self._rows.states, self._open.shape[1], self._weight
        assert states is not None
        state = states.of[: len(self._rows)]
        visits = np.bincount(state, weight, len(states))
        values = np.full(len(states.of), self._level)
        for _ in range(200):
            y = self._target(values)
            usual = np.bincount(state, weight * (y - self._level), len(states))
            usual = self._level + usual / np.maximum(visits, 1e-100)
            table = states.advantages(self._action, actions, y, weight)
            before, values = values, self._best(usual[states.of], table[states.of])
            if np.ptp(values - before) <= 1e-3 * np.ptp(values):
                break
        return values


def _choices(rows: CodedRows, untried: Model) -> tuple[Column, Column]:
    """Each row's action, and the actions open in each observation, among a few groups of them."""
    is_open = rows.predict(untried) < 0.5
    if rows.allowed is not None:
        is_open &= rows.allowed
        is_open |= rows.allowed & ~is_open.any(axis=1, keepdims=True)
    group_of = rows.group_of
    groups = range(group_of.max() + 1)
    is_open = np.stack([is_open[:, group_of == group].any(axis=1) for group in groups], axis=1)
    return group_of[rows.action], is_open | ~is_open.any(axis=1, keepdims=True)
