"""Arithmetic on towers of one hidden layer, a form that every model of a catalogue can take."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from backtrail.coding import NUMBERS
from backtrail.episodes import Column
from backtrail.policy import Tower, Towers
from backtrail.regression import AdditiveModel, weighted_sum

Inputs = Mapping[str, Column]
"""Coded rows or actions."""

_SLAB = 8192
_KEPT_VARIANCE = 0.999
_MOST_UNITS = 768


def tower_of(hidden: AdditiveModel, weight: Column, bias: Column | float = 0.0) -> Tower:
    """relu(hidden) @ weight + bias"""
    return Tower(hidden, ((weight, np.zeros(weight.shape[1]) + bias),))


def passing(model: AdditiveModel) -> Tower:
    """The tower whose outputs are the model's, since v = relu(v) - relu(-v)."""
    both = np.hstack([np.eye(model.outputs), -np.eye(model.outputs)])
    return tower_of(model.times(both), both.T)


def constant(values: Column, inputs: Inputs) -> Tower:
    no_units = AdditiveModel.constant(np.zeros(0), inputs[NUMBERS].shape[1])
    return tower_of(no_units, np.zeros((0, len(values))), values)


def times(tower: Tower, matrix: Column, plus: Column | float = 0.0) -> Tower:
    [(weight, bias)] = tower.layers
    return tower_of(tower.model, weight @ matrix, bias @ matrix + plus)


def side_by_side(towers: Sequence[Tower]) -> Tower:
    from scipy.linalg import block_diag

    weights, biases = zip(*(tower.layers[0] for tower in towers), strict=True)
    ends = np.cumsum([len(weight) for weight in weights])
    placed = np.split(np.eye(ends[-1]), ends[:-1])
    hidden = weighted_sum((1, t.model.times(own)) for t, own in zip(towers, placed, strict=True))
    return tower_of(hidden, block_diag(*weights), np.concatenate(biases))


def product(rows: Tower, actions: Tower, labels: int) -> Towers:
    """With no effects of the actions' own."""
    return Towers(rows, actions, np.zeros((labels, len(rows.layers[0][1])), np.float32))


def total(terms: Iterable[tuple[float, Towers]]) -> Towers:
    """The sum of weight times model."""
    terms = [(weight, each) for weight, each in terms if weight]
    rows = [times(each.rows, weight * np.eye(each.own.shape[1])) for weight, each in terms]
    actions = side_by_side([each.actions for _, each in terms])
    return Towers(side_by_side(rows), actions, np.hstack([each.own for _, each in terms]))


def outputs(tower: Tower, inputs: Inputs) -> Column:
    """A slab at a time, since the hidden layer may be wide."""
    count = len(inputs[NUMBERS])
    found = np.empty((count, len(tower.layers[0][1])), np.float32)
    for start in range(0, count, _SLAB):
        found[start : start + _SLAB] = tower(taking(inputs, slice(start, start + _SLAB)))
    return found


def taking(inputs: Inputs, chosen: Column | slice) -> dict[str, Column]:
    return {name: column[chosen] for name, column in inputs.items()}


def compressed(model: Towers, rows: Inputs, actions: Inputs) -> Towers:
    """The lowest rank, and few enough units, that score such rows and actions as it does."""
    of_rows, of_actions = outputs(model.rows, rows), outputs(model.actions, actions)
    (row_root, to_rows), (action_root, to_actions) = (
        _roots(of_rows.astype(float)),
        _roots(np.vstack([of_actions, model.own]).astype(float)),
    )
    left, sizes, right = np.linalg.svd(row_root @ action_root.T, full_matrices=False)
    rank = 1 + int(np.searchsorted(np.cumsum(sizes**2), _KEPT_VARIANCE * sizes @ sizes))
    for_rows, for_actions = to_rows @ left[:, :rank], to_actions @ right[:rank].T * sizes[:rank]
    return Towers(
        _pruned(times(model.rows, for_rows), rows, sizes[:rank]),
        _pruned(times(model.actions, for_actions), actions, np.ones(rank)),
        (model.own @ for_actions).astype(np.float32),
    )


def _roots(values: Column) -> tuple[Column, Column]:
    """A square root of the columns' second moments, and its pseudo-inverse."""
    sizes, axes = np.linalg.eigh(values.T @ values / len(values))
    sizes = np.sqrt(np.maximum(sizes, 1e-10 * sizes[-1]) + 1e-300)
    return (axes * sizes).T, axes / sizes


def _pruned(tower: Tower, inputs: Inputs, scales: Column) -> Tower:
    """Without the units that count for nothing. Nightly runs pile up more, and then some must go."""
    [(weight, bias)] = tower.layers
    kept = np.flatnonzero(np.abs(weight).max(axis=1, initial=0) > 0)
    weight = weight[kept]
    if len(kept) > _MOST_UNITS:
        hidden = np.maximum(Tower(tower.model)(dict(inputs))[:, kept], 0).astype(float)
        mean, wanted = hidden.mean(axis=0), hidden @ weight
        chosen = _most_telling(hidden - mean, wanted * scales)
        gram = (hidden - mean)[:, chosen].T @ (hidden - mean)[:, chosen]
        gram += np.diag(1e-6 * np.diag(gram))
        refitted = np.linalg.solve(gram, (hidden - mean)[:, chosen].T @ wanted)
        bias = bias + mean @ weight - mean[chosen] @ refitted
        kept, weight = kept[chosen], refitted
    return tower_of(_with_outputs(tower.model, kept), weight, bias)


def _most_telling(x: Column, y: Column) -> list[int]:
    """Columns of x that explain y, by forward selection."""
    gram, moments, chosen = x.T @ x, x.T @ y, []
    floor = 1e-6 * np.diag(gram) + 1e-12
    for _ in range(_MOST_UNITS // 2):
        gains = (moments**2).sum(axis=1) * (np.diag(gram) > floor) / (np.abs(np.diag(gram)) + floor)
        if not gains[best := int(gains.argmax())]:
            break
        chosen.append(best)
        slopes = gram[:, [best]] / gram[best, best]
        gram, moments = gram - slopes * gram[best], moments - slopes * moments[best]
    return chosen


def _with_outputs(model: AdditiveModel, kept: Column) -> AdditiveModel:
    model = model.times(np.eye(model.outputs)[:, kept])
    forests = tuple(
        replace(each, value=each.value[:, used], loadings=each.loadings[used])
        for each in model.forests
        if (used := each.loadings.any(axis=1)).any()
    )
    return replace(model, forests=forests, lookups=()).reading(model.lookups)
