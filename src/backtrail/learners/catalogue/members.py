"""Models of a row and an action's features, and their stack."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.catalogue import towers
from backtrail.learners.catalogue.bases import Basis, Side
from backtrail.learners.catalogue.pairs import Pairs
from backtrail.learners.rows import FOLDS
from backtrail.learners.stack import CONSTANT, EARLIER, LINEAR, TOWERS, TREES, Share, shares_of
from backtrail.policy import Tower, Towers
from backtrail.regression import AdditiveModel, Interactions, Perceptron, fit_two_towers

NOTHING = "no effect of features"
_NETWORK_ROWS, _PROMISING = 2000, 0.15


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
    """The stack, and each member's kind and weight."""
    rows, actions, ridge, boosted = (
        pairs.rows,
        pairs.actions,
        Interactions.ridge,
        Interactions.boosted,
    )
    members = {NOTHING: _given(pairs, CONSTANT, pairs.nothing)}
    if earlier is not None:
        members[EARLIER] = _given(pairs, EARLIER, earlier)
    if actions.linear.columns.values.size and pairs.fold.max() == FOLDS - 1 and pairs.y.any():
        if not kinds:
            members["ridge"] = _regressed(pairs, CONSTANT, ridge, rows.constant, actions.splines)
        if LINEAR in kinds:
            members["ridge"] = _regressed(pairs, LINEAR, ridge, rows.linear, actions.linear)
            members["sparse linear"] = _regressed(
                pairs, LINEAR, boosted, rows.linear, actions.linear
            )
        if TREES in kinds:
            members[TREES] = _regressed(pairs, TREES, boosted, rows.steps, actions.steps)
        if TOWERS in kinds:
            members["splines"] = _regressed(pairs, LINEAR, ridge, rows.splines, actions.splines)
            members |= _network(pairs, [each.held_out for each in members.values()])
    shares = shares_of([each.held_out for each in members.values()], pairs.y, pairs.weight)
    own = list(zip(members.items(), shares.tolist(), strict=True))
    model = towers.total((share, each.model()) for (_, each), share in own if share)
    return model, {name: Share(each.kind, share) for (name, each), share in own}


def _given(pairs: Pairs, kind: str, model: Towers) -> Fitted:
    return Fitted(kind, pairs.predict(model), lambda: model)


def _regressed(
    pairs: Pairs,
    kind: str,
    solve: Callable[[Interactions, Column], Column],
    rows: Basis,
    actions: Basis,
) -> Fitted:
    problem, held_out = pairs.interactions(rows, actions), np.zeros(len(pairs.y))
    for own in pairs.fold == np.arange(FOLDS)[:, None]:
        held_out[own] = problem.predict(solve(problem, pairs.weight * ~own))[own]
    return Fitted(
        kind, held_out, lambda: pairs.product(rows, solve(problem, pairs.weight), actions)
    )


def _network(pairs: Pairs, others: list[Column]) -> dict[str, Fitted]:
    """The mean of a network for each fold. It is slow, so it is dropped if the first adds little."""
    x, z, scale = pairs.rows.design, pairs.actions.design, float(pairs.y.std())
    if len(x) < _NETWORK_ROWS or not x.size:
        return {}
    y, held_out, models = (pairs.y / scale).astype(np.float32), np.zeros(len(x)), []
    for own in pairs.fold == np.arange(FOLDS)[:, None]:
        of_rows, of_actions = fit_two_towers(x, z, pairs.taken, y, pairs.weight, own, pairs.seed)
        held_out[own] = scale * pairs.taken.products(of_rows(x[own]), of_actions(z), own)
        shares = shares_of([*others, held_out], pairs.y, pairs.weight * own)
        if not models and (shares[-1] < _PROMISING or not held_out.any()):
            return {TOWERS: Fitted(TOWERS, held_out * np.nan, lambda: pairs.nothing)}
        sides = _as_tower(of_rows, pairs.rows), _as_tower(of_actions, pairs.actions)
        models.append((scale / FOLDS, towers.product(*sides, pairs.labels)))
    return {TOWERS: Fitted(TOWERS, held_out, lambda: towers.total(models))}


def _as_tower(network: Perceptron, side: Side) -> Tower:
    """clip(h, -1, 1) = relu(h + 1) - relu(h - 1) - 1"""
    first, bias, second = (a.astype(float) for a in (network.first, network.bias, network.second))
    hidden = AdditiveModel(np.append(bias + 1, bias - 1), np.hstack([first, first]))
    offset = network.offset - second.sum(axis=0)
    return towers.tower_of(hidden.reading(side.lookups), np.vstack([second, -second]), offset)
