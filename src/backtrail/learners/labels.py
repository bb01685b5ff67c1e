"""Models of how much better each label is than the others, from the score matrix."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import FOLDS, CodedRows
from backtrail.learners.stack import (
    CONSTANT,
    EARLIER,
    LINEAR,
    STACK,
    TABLE,
    TREES,
    Member,
    Stack,
    averaged,
    fit_stack,
)
from backtrail.learners.trees import boost_folds
from backtrail.regression import (
    AdditiveModel,
    Lookup,
    fit_ridge,
    fit_sparse,
    shrunk_effects,
    weighted_sum,
)

_FEWEST_ROWS = 20
"""An action with fewer gets no model of its own."""
_MOST_BOOSTED = 32
_LOWEST_CAP = 5.0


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

    @property
    def open(self) -> Column | bool:
        """`allowed`, or True for every row and action."""
        return True if self.allowed is None else self.allowed

    @cached_property
    def rows_of(self) -> list[Column]:
        usable = self.weight > 0
        return [np.flatnonzero(usable & (self.action == action)) for action in range(self.actions)]

    @cached_property
    def shares(self) -> Column:
        counts = np.array([len(own) for own in self.rows_of])
        return np.asarray(counts / max(counts.sum(), 1))

    @cached_property
    def contrasts(self) -> Column:
        """Scores less their mean over the logged actions, so that a rare action's noise stays its own."""
        return np.asarray(self.scores - self.scores @ self.shares[:, None])

    def contrast_taken(self, values: Column) -> Column:
        """From a value for every action, that of the action taken, less their mean likewise."""
        return np.asarray(values[np.arange(len(values)), self.action] - values @ self.shares)

    @cached_property
    def balance(self) -> Column:
        """Weights under which each action's rows look like all rows, capped by the root of their count."""
        weights = np.zeros(len(self.weight))
        for own in filter(len, self.rows_of):
            inverse = 1 / self.propensity[own]
            cap = np.median(inverse) * max(_LOWEST_CAP, np.sqrt(len(own)) / 2)
            weights[own] = np.minimum(inverse, cap) / np.minimum(inverse, cap).mean()
        return np.asarray(self.weight * weights)

    def gains(self, stack: Stack) -> dict[str, tuple[float, float]]:
        """Of the stack and each member over the logger, per decision, with errors by user."""
        user = np.unique(self.rows.users, return_inverse=True)[1]
        share, gains = self.weight / max(self.weight.sum(), 1e-100), {}
        for name, values in {**stack.held_out, STACK: stack.predictions}.items():
            best = np.where(self.open, values, -np.inf).argmax(axis=1)
            terms = self.scores[np.arange(len(best)), best] - self.taken
            mean = float(share @ terms)
            gains[name] = mean, float(np.linalg.norm(np.bincount(user, share * (terms - mean))))
        return gains


def stack_labels(
    advantages: Advantages, kinds: Collection[str], earlier: AdditiveModel | None
) -> Stack:
    rows = advantages.rows
    members = [Member(CONSTANT, CONSTANT, partial(_constant, advantages))]
    if rows.x.shape[1] and advantages.actions > 1:
        members += [
            Member("ridge", LINEAR, partial(_linear, fit_ridge, advantages)),
            Member("sparse linear", LINEAR, partial(_linear, fit_sparse, advantages)),
            Member("ridge by action", LINEAR, partial(_ridge_by_action, advantages)),
            Member(TREES, TREES, averaged(partial(_trees, advantages))),
        ]
        if not rows.is_evenly_randomised and rows.options <= _MOST_BOOSTED:
            members.append(Member("logging policy logits", TREES, partial(_leaning, advantages)))
        if rows.states is not None:
            members.append(Member("lookup table", TABLE, partial(_table, advantages)))
    members = [member for member in members if member.kind in kinds]
    if earlier is not None:
        members.append(Member(EARLIER, EARLIER, lambda _: earlier))
    return fit_stack(rows, members, advantages.contrast_taken, advantages.taken, advantages.balance)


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


def _means(advantages: Advantages, fold: int | None) -> Column:
    weight = advantages.weight * (advantages.rows.fold != fold)
    weights = weight[:, None] * advantages.open
    means = (weights * advantages.contrasts).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-100)
    inverses = [weight[own] / advantages.propensity[own] for own in advantages.rows_of]
    counts = np.array([each.sum() ** 2 / max(each @ each, 1e-100) for each in inverses])
    surprise = advantages.taken - means[advantages.action]
    return shrunk_means(means, counts, weight @ surprise**2 / max(weight.sum(), 1e-100) + 1e-100)


def _constant(advantages: Advantages, fold: int | None) -> AdditiveModel:
    return advantages.rows.constant(_means(advantages, fold))


def _linear(
    regress: Callable[..., AdditiveModel], advantages: Advantages, fold: int | None
) -> AdditiveModel:
    """The DR-learner: a regression of each action's scores on the features."""
    rows, contrasts = advantages.rows, advantages.contrasts
    x, weight = rows.x[: len(rows)], advantages.weight * (advantages.rows.fold != fold)
    model = regress(x, contrasts, weight)
    plain_means = weight @ contrasts / max(weight.sum(), 1e-100)
    terms = [model.reading(rows.lookups).plus(_means(advantages, fold) - plain_means)]
    if rows.large_categories and advantages.actions <= _MOST_BOOSTED:
        left = contrasts - model.predict(x)
        for category in rows.large_categories:
            terms.append(_level_effects(rows, category, left, weight))
            left = left - rows.predict(terms[-1], slice(len(rows)))
    return weighted_sum((1, term) for term in terms)


def _level_effects(rows: CodedRows, category: int, y: Column, weight: Column) -> AdditiveModel:
    """A random effect of each level of a category on each column of y."""
    codes, one = rows.categories[: len(rows), category], np.ones(len(rows))
    effects = (shrunk_effects(codes, codes.max() + 1, one, column, weight) for column in y.T)
    lookups = [Lookup(category, each.astype(np.float32)) for each in effects]
    linear = np.vstack([np.zeros((rows.numbers.shape[1], y.shape[1])), np.eye(y.shape[1])])
    return AdditiveModel(np.zeros(y.shape[1]), linear, (), tuple(lookups))


def _ridge_by_action(advantages: Advantages, fold: int | None) -> AdditiveModel:
    """The T-learner: a regression of the outcome on each action's own rows."""
    rows, intercept = advantages.rows, _means(advantages, fold)
    linear = np.zeros((rows.x.shape[1], advantages.actions))
    for action, own in enumerate(advantages.rows_of):
        if len(own := own[rows.fold[own] != fold]) >= _FEWEST_ROWS:
            model = fit_ridge(rows.x[own], advantages.taken[own], advantages.balance[own])
            intercept[action], linear[:, action] = model.intercept[0], model.linear[:, 0]
    return AdditiveModel(intercept, linear).reading(rows.lookups)


def _trees(advantages: Advantages) -> list[AdditiveModel]:
    """With two actions, trees of their one contrast, which all rows inform. Else, trees by action."""
    rows, scores, one_hot = advantages.rows, advantages.scores, np.eye(advantages.actions)
    means = [_means(advantages, fold) for fold in range(FOLDS)]
    if advantages.actions == 2:
        means = [each - each[0] for each in means]
        known, contrast = np.flatnonzero(advantages.weight), scores[:, 1] - scores[:, 0]
        boosted = {1: boost_folds(rows, known, contrast, advantages.weight)}
    else:
        boosted = {
            action: boost_folds(
                rows, advantages.rows_of[action], advantages.taken, advantages.balance
            )
            for action in np.argsort([-len(own) for own in advantages.rows_of])[:_MOST_BOOSTED]
        }
    models = []
    for fold, intercept in enumerate(means):
        grown = {action: each[fold] for action, each in boosted.items() if each[fold].forests}
        intercept[list(grown)] = 0
        terms = [model.times(one_hot[[action]]) for action, model in grown.items()]
        models.append(weighted_sum((1, term) for term in [rows.constant(intercept), *terms]))
    return models


def _leaning(advantages: Advantages, fold: int | None) -> AdditiveModel:
    """A multiple of the logger's logits. A good logger's choices say more than its rewards do."""
    rows = advantages.rows
    found = rows.predict(rows.logger, slice(len(rows)))
    usual, weight = found.mean(axis=0), advantages.balance * (rows.fold != fold)
    leaning = advantages.contrast_taken(found - usual)
    slope = fit_ridge(leaning[:, None], advantages.taken, weight).linear.item()
    terms = [(1, _constant(advantages, fold)), (max(slope, 0), rows.logger.plus(-usual))]
    return weighted_sum(terms)


def _table(advantages: Advantages, fold: int | None) -> AdditiveModel:
    """Each state's own advantages, where states are few."""
    states, action = advantages.rows.states, np.maximum(advantages.action, 0)
    assert states is not None
    weight = advantages.balance * (advantages.rows.fold != fold)
    return states.model(states.advantages(action, advantages.actions, advantages.taken, weight))
