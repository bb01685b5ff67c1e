"""Models of how much better each label is than the others, from the score matrix."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import CodedRows
from backtrail.learners.stack import CONSTANT, LINEAR, TABLE, TREES, Member, Stack, fit_stack
from backtrail.learners.trees import GrowingTrees
from backtrail.regression import Lookup, Model, fit_ridge, fit_sparse, weighted_sum

_FEWEST_ROWS = 20
"""An action with fewer gets no model of its own."""
_MOST_BOOSTED = 32
_WEIGHT_CAP = 5.0


@dataclass(frozen=True, eq=False)
class Advantages:
    """The outcome of each row less what is usual in its state, which is most of its variance."""

    rows: CodedRows
    action: Column
    """A column of `scores`, or -1 for an action that has none."""
    taken: Column
    """Of the action taken."""
    scores: Column
    """Of every action, doubly robust: shape (rows, actions)."""
    propensity: Column
    weight: Column
    allowed: Column | None = None

    @property
    def actions(self) -> int:
        return int(self.scores.shape[1])

    @cached_property
    def rows_of(self) -> list[Column]:
        usable = self.weight > 0
        return [np.flatnonzero(usable & (self.action == action)) for action in range(self.actions)]

    @cached_property
    def contrasts(self) -> Column:
        """Scores less their mean over the logged actions, so that a rare action's noise stays its own."""
        counts = np.array([len(own) for own in self.rows_of])
        return np.asarray(self.scores - self.scores @ counts[:, None] / max(counts.sum(), 1))

    @cached_property
    def balance(self) -> Column:
        """Weights under which each action's rows look like all rows, capped."""
        inverse = 1 / self.propensity
        for own in filter(len, self.rows_of):
            inverse[own] = np.minimum(inverse[own] / inverse[own].mean(), _WEIGHT_CAP)
        return np.asarray(self.weight * inverse)


def stack_labels(advantages: Advantages, kinds: Collection[str]) -> Stack:
    """The stack's outputs sum to zero over the actions."""
    rows, allowed = advantages.rows, advantages.allowed
    members = [Member(CONSTANT, CONSTANT, partial(_constant, advantages))]
    if rows.x.shape[1] and advantages.actions > 1:
        members += [
            Member("ridge", LINEAR, partial(_linear, fit_ridge, advantages)),
            Member("sparse linear", LINEAR, partial(_linear, fit_sparse, advantages)),
            Member("ridge by action", LINEAR, partial(_ridge_by_action, advantages)),
            Member(TREES, TREES, partial(_trees, advantages, GrowingTrees(rows))),
        ]
        if rows.states is not None:
            members.append(Member(TABLE, TABLE, partial(_table, advantages)))
    members = [member for member in members if member.kind in (CONSTANT, *kinds)]
    counted = np.ones((1, advantages.actions), bool) if allowed is None else allowed

    def centred(values: Column) -> Column:
        return np.asarray(values - np.mean(values, axis=1, keepdims=True, where=counted))

    weights = advantages.weight[:, None] * counted
    return fit_stack(rows, members, centred, centred(advantages.scores), weights)


def shrunk_means(means: Column, counts: Column, variance: float) -> Column:
    """Means of `counts` values each, drawn towards their common mean as far as they are noisy."""
    if not counts.any():
        return np.zeros(len(means))
    common = counts @ means / counts.sum()
    spread = counts @ (means - common) ** 2 / counts.sum()
    noise = variance * (np.count_nonzero(counts) - 1) / counts.sum()
    # What is left of the spread after the noise, but never so little that all means tie.
    between = max(spread - noise, spread / 4)
    return np.asarray(common + (means - common) * counts * between / (counts * between + variance))


def _means(advantages: Advantages, held_out: Column) -> Column:
    weight = advantages.weight * ~held_out
    weights = weight[:, None] * (True if advantages.allowed is None else advantages.allowed)
    means = (weights * advantages.contrasts).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-100)
    inverses = [weight[own] / advantages.propensity[own] for own in advantages.rows_of]
    counts = np.array([each.sum() ** 2 / max(each @ each, 1e-100) for each in inverses])
    surprise = advantages.taken - means[advantages.action]
    return shrunk_means(means, counts, weight @ surprise**2 / max(weight.sum(), 1e-100) + 1e-100)


def _constant(advantages: Advantages, held_out: Column) -> Model:
    return advantages.rows.constant(_means(advantages, held_out))


def _linear(regress: Callable[..., Model], advantages: Advantages, held_out: Column) -> Model:
    """The DR-learner: a regression of each action's scores on the features."""
    rows, contrasts = advantages.rows, advantages.contrasts
    x, weight = rows.x[: len(rows)], advantages.weight * ~held_out
    model = regress(x, contrasts, weight)
    plain_means = weight @ contrasts / max(weight.sum(), 1e-100)
    terms = [model.reading(rows.lookups).plus(_means(advantages, held_out) - plain_means)]
    if rows.large_categories and advantages.actions <= _MOST_BOOSTED:
        left = contrasts - model.predict(x)
        for category in rows.large_categories:
            terms.append(_level_effects(rows, category, left, weight))
            left = left - rows.predict(terms[-1], slice(len(rows)))
    return weighted_sum((1, term) for term in terms)


def _level_effects(rows: CodedRows, category: int, y: Column, weight: Column) -> Model:
    """A random effect of each level of a category on each column of y."""
    codes, lookups = rows.categories[: len(rows), category], []
    counts = np.bincount(codes, weight > 0)
    for column in y.T:
        means = np.bincount(codes, weight * column) / np.maximum(np.bincount(codes, weight), 1e-100)
        effects = _random_effects(means, counts, weight @ column**2 / max(weight.sum(), 1e-100))
        lookups.append(Lookup(category, effects.astype(np.float32)))
    linear = np.vstack([np.zeros((rows.numbers.shape[1], y.shape[1])), np.eye(y.shape[1])])
    return Model(np.zeros(y.shape[1]), linear, (), tuple(lookups))


def _random_effects(means: Column, counts: Column, variance: float) -> Column:
    """Means drawn towards zero, all the way if they vary no more than noise does."""
    excess = (counts * means**2).sum() - variance * np.count_nonzero(counts)
    between = max(excess, 0) / max(counts.sum(), 1)
    return np.asarray(means * counts * between / (counts * between + variance + 1e-100))


def _ridge_by_action(advantages: Advantages, held_out: Column) -> Model:
    """The T-learner: a regression of the outcome on each action's own rows."""
    rows, intercept = advantages.rows, _means(advantages, held_out)
    linear = np.zeros((rows.x.shape[1], advantages.actions))
    for action, own in enumerate(advantages.rows_of):
        if len(own := own[~held_out[own]]) >= _FEWEST_ROWS:
            model = fit_ridge(rows.x[own], advantages.taken[own], advantages.balance[own])
            intercept[action], linear[:, action] = model.intercept[0], model.linear[:, 0]
    return Model(intercept, linear).reading(rows.lookups)


def _trees(advantages: Advantages, grow: GrowingTrees, held_out: Column) -> Model:
    """With two actions, trees of their one contrast, which all rows inform. Else, trees by action."""
    rows, actions = advantages.rows, advantages.actions
    parts: dict[int, tuple[Column, Column, Column]] = {}
    if actions == 2:
        own = np.flatnonzero(advantages.weight)
        parts[1] = own, advantages.scores[:, 1] - advantages.scores[:, 0], advantages.weight
    else:
        commonest = np.argsort([-len(own) for own in advantages.rows_of])[:_MOST_BOOSTED]
        parts = {
            k: (advantages.rows_of[k], advantages.taken, advantages.balance) for k in commonest
        }
    means, terms = _means(advantages, held_out), []
    if actions == 2:
        means -= means[0]
    for action, (own, y, weight) in parts.items():
        if (model := grow(action, own, y, weight, held_out)).forests:
            terms.append(model.times(np.eye(actions)[[action]]))
            means[action] = 0
    return weighted_sum((1, term) for term in [rows.constant(means), *terms])


def _table(advantages: Advantages, held_out: Column) -> Model:
    """Each state's own departure from the actions' means, where states are few."""
    means, states = _means(advantages, held_out), advantages.rows.states
    assert states is not None
    weight = advantages.balance * ~held_out * (advantages.action >= 0)
    left = advantages.taken - means[advantages.action]
    table = states.advantages(np.maximum(advantages.action, 0), advantages.actions, left, weight)
    return states.model(table).plus(means)
