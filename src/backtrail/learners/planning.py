"""Fitted Q iteration: from each row's reward to a target that includes the best play afterwards."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from backtrail.episodes import Column, discounted_sums, step_discounts
from backtrail.episodes.targets import value_range
from backtrail.learners.nuisance import regress
from backtrail.learners.rows import CodedRows
from backtrail.regression import AdditiveModel

_ITERATIONS = 5
_TRACE = 0.6
"""The lambda of Q(lambda). It carries values several steps back in each iteration."""
_TABLE_VISITS, _TABLE_ITERATIONS = 25, 200
_LASTING_TRACE = 0.9
_LASTING_LEVEL = 0.005

FitAdvantages = Callable[[Column, Column], tuple[Column, Column]]
"""From outcomes less what is usual in their states, and weights, to the advantage of the best action
at each observation, and that of each row's own action."""


def looks_ahead(rows: CodedRows, gamma: float) -> bool:
    """Whether anything that follows a decision counts towards its value."""
    return bool(step_discounts(rows.episodes, gamma)[rows.episodes.has_target].any())


def is_tabular(rows: CodedRows) -> bool:
    return rows.states is not None and len(rows) >= _TABLE_VISITS * len(rows.states)


class Planner:
    """The value of each state under the best policy, for one reward."""

    def __init__(
        self, rows: CodedRows, reward: Column, gamma: float, untried: AdditiveModel
    ) -> None:
        """`reward` is NaN where it is unknown."""
        episodes = rows.episodes
        self._rows, self._reward = rows, reward
        self._known = episodes.has_target & ~np.isnan(reward)
        self._weight = rows.weight * self._known
        self._discount = np.where(episodes.has_target, step_discounts(episodes, gamma), 0)
        self._range = value_range(reward[self._known], self._discount[self._known])
        self._untried = untried

    def advantages(self, boost: bool, fit: FitAdvantages | None = None) -> Column:
        """r + gamma V(next state) - V(state) for each row, or NaN where that is unknown."""
        rows = self._rows
        if fit is None and boost and is_tabular(rows):
            values, taken = self._from_table()
        else:
            values, taken = self._from_regressions(fit or partial(self._by_group, boost), boost)
        # Later errors are pure noise if the features hold the whole state. If not, they show it.
        errors = self._errors(values, taken)
        later = self._fading_sums(errors, _LASTING_TRACE) - errors
        target = self._target(values) + (later if self._depends_on_action(later) else 0)
        return np.where(self._known, target - values[: len(rows)], np.nan)

    def _errors(self, values: Column, taken: Column) -> Column:
        return np.where(self._known, self._target(values) - taken, 0)

    def _fading_sums(self, errors: Column, trace: float) -> Column:
        episodes = self._rows.episodes
        continues = episodes.following == np.arange(1, episodes.rows + 1)
        return discounted_sums(errors, trace * self._discount * continues, episodes.last_rows)

    def _depends_on_action(self, y: Column) -> bool:
        """By a chi-squared test of its means."""
        from scipy.special import chdtrc

        group, y = self._rows.group[self._known], y[self._known] - y.mean()
        z = np.bincount(group, y) / np.sqrt(np.bincount(group, y**2) + 1e-100)
        return bool(chdtrc(len(z), z @ z) < _LASTING_LEVEL)

    def _target(self, values: Column) -> Column:
        following = self._rows.episodes.following
        return np.where(self._known, self._reward + self._discount * values[following], 0)

    @cached_property
    def _open(self) -> Column:
        return _open_groups(self._rows, self._untried)

    def _best(self, advantages: Column) -> Column:
        return np.asarray(np.where(self._open, advantages, -np.inf).max(axis=1))

    @cached_property
    def _level(self) -> float:
        """The one value that fits all states best."""
        ending = self._weight @ (1 - self._discount)
        return float(self._weight @ np.nan_to_num(self._reward) / ending) if ending else 0.0

    def _from_regressions(self, fit: FitAdvantages, boost: bool) -> tuple[Column, Column]:
        """The value of each observation, and that of each row's own action."""
        rows, x, held_out = self._rows, self._rows.x_and_context, self._rows.early_stopping
        values, taken = np.full(len(x), self._level), np.full(len(rows), self._level)
        for iteration in range(min(_ITERATIONS, rows.episodes.lengths.max() + 1)):
            # The first target is the logged return. Later ones correct it for the logger's mistakes.
            y = taken + self._fading_sums(self._errors(values, taken), _TRACE if iteration else 1)
            usual = regress(x[: len(rows)], y, self._weight, held_out, boost).predict(x)[:, 0]
            best, own = fit(y - usual[: len(rows)], self._weight)
            values, taken = np.clip(usual + best, *self._range), usual[: len(rows)] + own
        return values, taken

    def _by_group(self, boost: bool, y: Column, weight: Column) -> tuple[Column, Column]:
        """A regression for each group of actions."""
        rows, x, advantages = self._rows, self._rows.x_and_context, np.zeros(self._open.shape)
        for group in np.unique(rows.group):
            own = np.flatnonzero(rows.group == group)
            model = regress(x[own], y[own], weight[own], rows.early_stopping[own], boost)
            advantages[:, group] = model.predict(x)[:, 0]
        return self._best(advantages), advantages[np.arange(len(rows)), rows.group]

    def _from_table(self) -> tuple[Column, Column]:
        """Likewise, by value iteration in a table of shrunk means."""
        rows, states, weight = self._rows, self._rows.states, self._weight
        assert states is not None
        state = states.of[: len(rows)]
        visits = np.maximum(np.bincount(state, weight, len(states)), 1e-100)
        values = np.full(len(states.of), self._level)
        for _ in range(_TABLE_ITERATIONS):
            y = self._target(values) - self._level
            usual = self._level + np.bincount(state, weight * y, len(states)) / visits
            table = states.advantages(rows.group, self._open.shape[1], y, weight)
            best = usual[states.of] + self._best(table[states.of])
            before, values = values, np.clip(best, *self._range)
            if np.ptp(values - before) <= 1e-3 * np.ptp(values):
                break
        return values, usual[state] + table[state, rows.group]


def _open_groups(rows: CodedRows, untried: AdditiveModel) -> Column:
    """For each observation, the groups of actions that are allowed and, if any is, tried."""
    groups = range(rows.group_of.max() + 1)
    parts = []
    for block in rows.blocks(len(rows.x)):
        allowed = True if rows.allowed is None else rows.allowed[block]
        rank = allowed * (1 + (rows.predict(untried, block) < 0.5))
        by_group = np.stack([rank[:, rows.group_of == g].max(axis=1, initial=0) for g in groups], 1)
        parts.append(by_group == by_group.max(axis=1, keepdims=True))
    return np.concatenate(parts)
