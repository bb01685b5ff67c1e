"""A small two-tower network, y = f(x) . g(z), fitted by Adam in NumPy."""

from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column
from backtrail.regression.interactions import Taken

_HIDDEN, _RANK = 48, 12
_BATCH, _RATE, _DECAY = 512, 0.01, 0.05
_UPDATES, _MOST_CHECKS, _PATIENCE = 60, 40, 3
"""Updates between two checks of the held-out error, and counts of such checks."""
_AVERAGING = 0.03


@dataclass(frozen=True, eq=False)
class Perceptron:
    """`clip(x @ first + bias, -1, 1) @ second + offset`. Being bounded, it cannot run away."""

    first: Column
    bias: Column
    second: Column
    offset: Column

    def hidden(self, x: Column) -> Column:
        return np.asarray(np.clip(x @ self.first + self.bias, -1, 1))

    def __call__(self, x: Column) -> Column:
        return np.asarray(self.hidden(x) @ self.second + self.offset)

    def set_gradient(self, into: "Perceptron", x: Column, hidden: Column, slope: Column) -> None:
        """`slope` is that of the loss in the outputs."""
        inner = slope @ self.second.T * (np.abs(hidden) < 1)
        into.first[:], into.bias[:] = x.T @ inner, inner.sum(axis=0)
        into.second[:], into.offset[:] = hidden.T @ slope, slope.sum(axis=0)


def fit_two_towers(
    x: Column, z: Column, taken: Taken, y: Column, weight: Column, held_out: Column, seed: int
) -> tuple[Perceptron, Perceptron]:
    """The towers of rows and of actions, as they were when the `held_out` rows' error was least.

    y has variance 1, and mean 0 in every state.
    """
    rng, inputs = np.random.default_rng([seed, 20]), (x.shape[1], z.shape[1])
    size = sum((count + 1 + _RANK) * _HIDDEN + _RANK for count in inputs)
    values, gradient, momentum, squares = np.zeros((4, size), np.float32)
    towers, slopes = _towers(values, inputs), _towers(gradient, inputs)
    for tower, columns in zip(towers, (x, z), strict=True):
        length = np.sqrt(np.mean(columns[:2000] ** 2) * columns.shape[1]) + 1e-6
        tower.first[:] = rng.normal(0, 0.5 / length, tower.first.shape)
        tower.bias[:] = rng.uniform(-1, 1, _HIDDEN)
        tower.second[:] = rng.normal(0, 0.3 / np.sqrt(_HIDDEN), tower.second.shape)
    chances = np.cumsum(weight * ~held_out)
    checked = np.flatnonzero(held_out)
    average, best, errors = values.copy(), 0 * values, [float(weight[checked] @ y[checked] ** 2)]
    for check in range(_MOST_CHECKS):
        usual = taken.usual(towers[1](z))
        batches = np.searchsorted(chances, chances[-1] * rng.random((_UPDATES, _BATCH)))
        for update, batch in enumerate(batches, 1 + check * _UPDATES):
            given = x[batch], z[taken.action[batch]]
            hidden = [tower.hidden(own) for tower, own in zip(towers, given, strict=True)]
            u, v = (
                h @ tower.second + tower.offset for tower, h in zip(towers, hidden, strict=True)
            )
            v -= taken.leanings[batch] @ usual if taken.leanings.shape[1] > 1 else 0
            v -= v.mean(axis=0)
            error = (np.einsum("ij,ij->i", u, v) - y[batch])[:, None] / _BATCH
            towers[0].set_gradient(slopes[0], given[0], hidden[0], error * v)
            towers[1].set_gradient(slopes[1], given[1], hidden[1], error * u - (error * u).mean(0))
            momentum += 0.1 * (gradient - momentum)
            squares += 0.01 * (gradient**2 - squares)
            direction = momentum / (np.sqrt(squares / (1 - 0.99**update)) + 1e-8)
            values -= _RATE * (direction + _DECAY * values)
            average += _AVERAGING * (values - average)
        of_rows, of_actions = _towers(average, inputs)
        predicted = taken.products(of_rows(x[checked]), of_actions(z), checked)
        errors.append(float(weight[checked] @ (predicted - y[checked]) ** 2))
        if errors[-1] == min(errors):
            best = average.copy()
        elif len(errors) - 1 - np.argmin(errors) >= _PATIENCE:
            break
    return _towers(best, inputs)


def _towers(values: Column, inputs: tuple[int, int]) -> tuple[Perceptron, Perceptron]:
    """Views of one flat array, so that an update of all weights is a few operations."""
    shapes = [s for n in inputs for s in [(n, _HIDDEN), (_HIDDEN,), (_HIDDEN, _RANK), (_RANK,)]]
    parts = np.split(values, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    arrays = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    return Perceptron(*arrays[:4]), Perceptron(*arrays[4:])
