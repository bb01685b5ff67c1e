"""Models of a row and an action's features, and their stack."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.catalogue import towers
from backtrail.learners.catalogue.bases import Basis, Side
from backtrail.learners.catalogue.pairs import Pairs
from backtrail.learners.rows import FOLDS
from backtrail.learners.stack import (
    CONSTANT,
    EARLIER,
    LINEAR,
    SPLINES,
    TOWERS,
    TREES,
    Share,
    shares_of,
)
from backtrail.policy import Tower, Towers
from backtrail.regression import AdditiveModel, Interactions, Perceptron, Taken, fit_two_towers

NOTHING = "no effect of features"
_NETWORK_ROWS, _NETWORK_ACTIONS, _PROMISING = 2000, 30, 0.15
_KEPT = 0.1
_Solver = Callable[[Interactions, Taken], Column]


@dataclass(frozen=True, eq=False)
class Fitted:
    kind: str
    held_out: Column
    """For each row, from a fit that did not see its action."""
    model: Callable[[], Towers]
    """Of all rows."""


def stack_features(
    pairs: Pairs, kinds: Collection[str], earlier: Towers | None
) -> tuple[Towers, dict[str, Share]]:
    members = {NOTHING: _given(pairs, CONSTANT, pairs.nothing)}
    if earlier is not None:
        members[EARLIER] = _given(pairs, EARLIER, earlier)
    if pairs.folds and pairs.actions.linear.columns.values.size:
        members |= _regressions(pairs, kinds)
        if TOWERS in kinds:
            members |= _network(pairs, [each.held_out for each in members.values()])
    useful = {
        name: m.held_out for name, m in members.items() if name == NOTHING or m.held_out.any()
    }
    weights = shares_of([*useful.values()], pairs.y, pairs.weight)
    if EARLIER in useful:  # A short log may show nothing, which is no reason to forget.
        weights = (1 - _KEPT) * weights + _KEPT * (np.arange(len(weights)) == 1)
    else:
        weights *= _trust(pairs, weights @ np.array([*useful.values()]))
    weights[0] = max(1 - weights[1:].sum(), 0)
    shares = dict.fromkeys(members, 0.0) | dict(zip(useful, weights.tolist(), strict=True))
    model = towers.total((share, members[name].model()) for name, share in shares.items() if share)
    return model, {name: Share(members[name].kind, share) for name, share in shares.items()}


def _trust(pairs: Pairs, predicted: Column) -> float:
    """The best of several models fits some noise. Full trust takes two standard errors, by action."""
    terms = np.bincount(pairs.action, pairs.weight * predicted * pairs.y)
    return float(np.clip(terms.sum() / (2 * np.linalg.norm(terms) + 1e-300), 0, 1) ** 2)


def _given(pairs: Pairs, kind: str, model: Towers) -> Fitted:
    return Fitted(kind, pairs.predict(model), lambda: model)


def _regressions(pairs: Pairs, kinds: Collection[str]) -> dict[str, Fitted]:
    rows, actions, found = pairs.rows, pairs.actions, {}

    def add(name: str, kind: str, solve: _Solver, of_rows: Basis, of_actions: Basis) -> None:
        problem, held_out = pairs.interactions(of_rows, of_actions), np.zeros(len(pairs.y))
        for fitting, checking in pairs.folds:
            held_out += problem.predict(checking, solve(problem, fitting)) * (checking.weight > 0)
        found[name] = Fitted(
            kind, held_out, lambda: pairs.product(of_rows, solve(problem, pairs.taken), of_actions)
        )

    if not kinds:
        add("ridge", CONSTANT, Interactions.ridge, rows.constant, actions.splines)
    if LINEAR in kinds:
        add("ridge", LINEAR, Interactions.ridge, rows.linear, actions.linear)
        add("sparse linear", LINEAR, Interactions.boosted, rows.linear, actions.linear)
        add("low-rank linear", LINEAR, Interactions.low_rank, rows.linear, actions.linear)
    if SPLINES in kinds:
        add(SPLINES, SPLINES, Interactions.ridge, rows.splines, actions.splines)
    if TREES in kinds:
        add(TREES, TREES, Interactions.boosted, rows.steps, actions.steps)
    return found


def _network(pairs: Pairs, others: list[Column]) -> dict[str, Fitted]:
    """The mean of a network for each fold. It is slow, so it is dropped if the first adds little."""
    x, z, scale = pairs.rows.design, pairs.actions.design, float(pairs.y.std())
    is_small = len(x) < _NETWORK_ROWS or np.count_nonzero(pairs.actions.weight) < _NETWORK_ACTIONS
    if is_small or not (x.size and z.size and scale):
        return {}
    y, held_out = (pairs.y / scale).astype(np.float32), np.zeros(len(x))
    models: list[tuple[float, Towers]] = []
    for fitting, checking in pairs.folds:
        of_rows, of_actions = fit_two_towers(x, z, y, fitting, checking, pairs.seed)
        own = np.flatnonzero(checking.weight)
        held_out[own] = scale * checking.products(of_rows(x[own]), of_actions(z), own)
        share = shares_of([*others, held_out], pairs.y, checking.weight)[-1] * held_out.any()
        if not models and share < _PROMISING:
            return {TOWERS: _given(pairs, TOWERS, pairs.nothing)}
        sides = _as_tower(of_rows, pairs.rows), _as_tower(of_actions, pairs.actions)
        models.append((scale / FOLDS, towers.product(*sides, pairs.labels)))
    return {TOWERS: Fitted(TOWERS, held_out, lambda: towers.total(models))}


def _as_tower(network: Perceptron, side: Side) -> Tower:
    """clip(h, -1, 1) = relu(h + 1) - relu(h - 1) - 1"""
    first, bias, second = (a.astype(float) for a in (network.first, network.bias, network.second))
    hidden = AdditiveModel(np.append(bias + 1, bias - 1), np.hstack([first, first]))
    offset = network.offset - second.sum(axis=0)
    return towers.tower_of(hidden.reading(side.lookups), np.vstack([second, -second]), offset)
