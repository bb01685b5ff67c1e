"""From a problem with an action table to its scorer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.catalogue import towers
from backtrail.learners.catalogue.effects import Residuals, matches
from backtrail.learners.catalogue.members import stack_features
from backtrail.learners.catalogue.pairs import Pairs, evenness
from backtrail.learners.nuisance import cross_fit
from backtrail.learners.planning import Planner
from backtrail.learners.problem import Problem
from backtrail.learners.rows import MOST_PERSONALISED, CodedRows
from backtrail.learners.stack import TOWERS, TREES, Share
from backtrail.policy import Regression, Towers, WeightedSum
from backtrail.regression import AdditiveModel, fit_random_effects, fit_ridge

_MOST_CELLS = 17_000_000
"""Of the score matrix."""


def fit_catalogue(
    problem: Problem,
    outcome: Column,
    earlier: Towers | None = None,
    earlier_own: AdditiveModel | None = None,
) -> tuple[Towers | WeightedSum, dict[str, Share]]:
    """What the actions' features predict, and then each action's own effect on what that leaves.

    Where actions are few, their own effects are the whole stack that is fitted without a table.
    """
    rows, kinds = problem.rows, set(problem.kinds) - (set() if problem.boosts else {TREES, TOWERS})
    target = _target(problem, outcome)
    known, even, y = rows.weight * ~np.isnan(target), evenness(rows), np.nan_to_num(target)
    weight = known * even
    y -= cross_fit(rows, rows.x_and_context[: len(rows)], y, weight, problem.boosts)
    pairs = Pairs.of(rows, y, weight)
    matched = list(matches(pairs, rows.coding)) if kinds else []
    if earlier is not None:
        earlier = towers.total([(1, earlier), *((-1, each) for each in matched)])
    model, members = stack_features(pairs.less(matched), kinds, earlier)
    model = _centred(towers.total((1, each) for each in [model, *matched]), pairs)
    predicted = _taken(model, rows, pairs)
    columns = min(rows.options, MOST_PERSONALISED)
    if np.count_nonzero(rows.counts) <= columns <= _MOST_CELLS / len(rows):
        own = problem.fit_labels(target - predicted, earlier_own)
        members |= {f"own effects: {n}": share for n, share in own.shares.items()}
        by_label = _of_logged(own.model, rows, float(y.std())).plus(problem.level(outcome))
        return WeightedSum((1.0, 1.0), (pairs.compressed(model), Regression(by_label))), members
    left = y - predicted
    left -= fit_ridge(rows.x[: len(rows)], left, weight).predict(rows.x[: len(rows)])[:, 0]
    residuals = Residuals(rows, pairs, left, known * _own_weights(rows, left, even), bool(kinds))
    terms = [model, *residuals.of_brands(), *residuals.of_towns(), residuals.of_actions()]
    model = pairs.compressed(towers.total((1, each) for each in terms))
    return towers.total([(1, model), (problem.level(outcome), pairs.one)]), members


def _of_logged(model: AdditiveModel, rows: CodedRows, scale: float) -> AdditiveModel:
    """A label that was never logged gets the others' mean, and loses a tie."""
    logged = rows.counts > 0
    model = model.mapped(lambda v: np.where(logged, v, v[..., logged].mean(axis=-1, keepdims=True)))
    return model.plus(-1e-4 * scale * ~logged)


def _own_weights(rows: CodedRows, left: Column, even: Column) -> Column | float:
    """An action's few rows count alike, unless what is left of their outcomes goes with their weights."""
    action, ones = rows.action, np.ones(len(even))
    surprise = even - (np.bincount(action, even) / np.maximum(np.bincount(action), 1))[action]
    if surprise.std() < 1e-3 * even.mean():
        return 1.0
    is_confounded = fit_random_effects(action, rows.options, lambda _: surprise, 1, left, ones)
    return even if is_confounded else 1.0


def _centred(model: Towers, pairs: Pairs) -> Towers:
    """So that each row's scores are its advantages over the logged actions."""
    vectors = model.action_vectors(pairs.catalogue.inputs)
    mean = np.average(vectors, axis=0, weights=pairs.actions.weight)
    return replace(model, actions=towers.times(model.actions, np.eye(len(mean)), -mean))


def _blocks(
    model: Towers, rows: CodedRows, count: int, size: int
) -> Iterator[tuple[slice, Column]]:
    for start in range(0, count, size):
        block = slice(start, min(start + size, count))
        yield block, model.rows(towers.taking(rows.inputs, block))


def _taken(model: Towers, rows: CodedRows, pairs: Pairs) -> Column:
    """The score of each row's own action."""
    vectors = model.action_vectors(pairs.catalogue.inputs)
    blocks = _blocks(model, rows, len(rows), 8192)
    return np.concatenate([(own * vectors[rows.action[at]]).sum(axis=1) for at, own in blocks])


def _target(problem: Problem, outcome: Column) -> Column:
    rows = problem.rows
    if not problem.looks_ahead or np.count_nonzero(rows.counts) <= rows.group_of.max() + 1:
        return problem.target(outcome)
    planner = Planner(rows, outcome, problem.gamma, problem.untried)
    return planner.advantages(problem.boosts, partial(_advantages, rows))


def _advantages(rows: CodedRows, y: Column, weight: Column) -> tuple[Column, Column]:
    """By a quick model: the best action's at each observation, and each row's own action's."""
    pairs = Pairs.of(rows, y, weight * evenness(rows))
    bases, model = (pairs.rows.splines, pairs.actions.splines), pairs.nothing
    if bases[1].columns.values.size:
        found = pairs.interactions(*bases).ridge(pairs.taken)
        model = pairs.compressed(pairs.product(bases[0], found, bases[1]))
    vectors, best = model.action_vectors(pairs.catalogue.inputs).T, []
    for block, own in _blocks(model, rows, len(rows.x), 2**20 // rows.options + 1):
        allowed = pairs.catalogue.table.listed if rows.allowed is None else rows.allowed[block]
        scores = own @ vectors
        best.append(scores.max(axis=1, where=allowed, initial=scores.min()))
    return np.concatenate(best), _taken(model, rows, pairs)
