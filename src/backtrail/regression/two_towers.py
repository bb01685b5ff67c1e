"""A small two-tower network, y = f(x) . g(z), fitted by Adam in NumPy."""

from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column
from backtrail.regression.interactions import Taken

_HIDDEN, _RANK = 48, 12
_BATCH, _RATE, _DECAY, _AVERAGING = 512, 0.01, 0.05, 0.03
_UPDATES, _MOST_CHECKS, _PATIENCE = 60, 40, 4
"""Updates between two checks of the held-out error, and counts of such checks."""
_SPARSITY, _SPARSITY_ROWS = 0.8, 30_000
"""The pull on inputs that do not matter. With more rows than this, less is needed."""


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

    def initialise(self, x: Column, rng: np.random.Generator) -> None:
        length = np.sqrt(np.mean(x[:2000] ** 2) * x.shape[1]) + 1e-6
        self.first[:] = rng.normal(0, 0.5 / length, self.first.shape)
        self.bias[:] = rng.uniform(-1, 1, _HIDDEN)
        self.second[:] = rng.normal(0, 0.3 / np.sqrt(_HIDDEN), self.second.shape)

    def shrink_inputs(self, pull: float) -> None:
        """A step of the group lasso on each input's weights, which eases as they grow."""
        lengths = np.sqrt(np.einsum("ij,ij->i", self.first, self.first))[:, None]
        self.first[:] *= np.maximum(1 - pull / (lengths * (1 + lengths) + 1e-9), 0)

    def set_gradient(self, into: "Perceptron", x: Column, hidden: Column, slope: Column) -> None:
        """`slope` is that of the loss in the outputs."""
        inner = slope @ self.second.T * (np.abs(hidden) < 1)
        into.first[:], into.bias[:] = x.T @ inner, inner.sum(axis=0)
        into.second[:], into.offset[:] = hidden.T @ slope, slope.sum(axis=0)


def fit_two_towers(
    x: Column, z: Column, y: Column, fitting: Taken, checking: Taken, seed: int
) -> tuple[Perceptron, Perceptron]:
    """The towers of rows and of actions, as they were when the error on `checking` was least.

    y has variance 1, and mean 0 in every state.
    """
    rng, inputs = np.random.default_rng([seed, 20]), (x.shape[1], z.shape[1])
    size = sum((count + 1 + _RANK) * _HIDDEN + _RANK for count in inputs)
    values, gradient, momentum, squares = np.zeros((4, size), np.float32)
    towers, slopes = _towers(values, inputs), _towers(gradient, inputs)
    for tower, columns in zip(towers, (x, z), strict=True):
        tower.initialise(columns, rng)
    chances, checked = np.cumsum(fitting.weight), np.flatnonzero(checking.weight)
    pull = _RATE * _SPARSITY * min(np.sqrt(_SPARSITY_ROWS / np.count_nonzero(fitting.weight)), 1)
    average, best = values.copy(), 0 * values
    errors = [float(checking.weight @ y**2)]
    for check in range(_MOST_CHECKS):
        usual = fitting.usual(towers[1](z))
        batches = np.searchsorted(chances, chances[-1] * rng.random((_UPDATES, _BATCH)))
        for update, batch in enumerate(batches, 1 + check * _UPDATES):
            given = x[batch], z[fitting.action[batch]]
            hidden = [tower.hidden(own) for tower, own in zip(towers, given, strict=True)]
            u, v = (h @ t.second + t.offset for t, h in zip(towers, hidden, strict=True))
            v -= fitting.leanings[batch] @ usual
            error = (np.einsum("ij,ij->i", u, v := v - v.mean(axis=0)) - y[batch])[:, None] / _BATCH
            towers[0].set_gradient(slopes[0], given[0], hidden[0], error * v)
            towers[1].set_gradient(slopes[1], given[1], hidden[1], error * u - (error * u).mean(0))
            momentum += 0.1 * (gradient - momentum)
            squares += 0.01 * (gradient**2 - squares)
            direction = momentum / (np.sqrt(squares / (1 - 0.99**update)) + 1e-8)
            values -= _RATE * (direction + _DECAY * values)
            for tower in towers:
                tower.shrink_inputs(pull)
            average += _AVERAGING * (values - average)
        of_rows, of_actions = _towers(average, inputs)
        predicted = checking.products(of_rows(x[checked]), of_actions(z), checked)
        errors.append(float(checking.weight[checked] @ (predicted - y[checked]) ** 2))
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
