"""Regression on the products of a row's columns and its action's columns: y = x' W z.

The products are never formed. Each pass over the rows gives every product's moment at once, and
between passes their Gram matrix is taken to be the Kronecker product of the two sides' own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.episodes import Column

_PASSES, _SETTLED, _LONGEST_STEP = 15, 2e-3, 1.5
_SOFTENING = 0.05
"""Added to the eigenvalues before whitening, so that near copies of a column stay near copies."""
_PRIOR_SIZES = np.array([0, 0.1, 0.3, 1, 3, 10, 30, 100, 1e3, 1e4, 1e6], np.float32)[:, None, None]
"""Variances of a block's coefficients, as multiples of that of their estimates."""
_ROUNDS, _RATE = 25, 0.5
_MOST_LEANINGS = 16


@dataclass(frozen=True, eq=False)
class Columns:
    """One side's columns, of mean 0 and variance 1 but for a constant."""

    values: Column
    block: Column
    """Columns of one block, such as a category's levels, matter or not together."""
    family: Column
    """Blocks of one family, such as the numbers, are about as likely to matter."""
    prior: Column
    """The relative variance of each column's coefficients."""


@dataclass(frozen=True, eq=False)
class Taken:
    """The logged actions. Robinson's (1988) centring: a description of the action taken, less the
    one that the logging policy usually gives such a row, cannot stand in for the row's own level."""

    action: Column
    actions: int
    weight: Column
    leanings: Column
    """Shape (rows, a few): a constant, and the functions of a row that the logging policy follows."""

    @classmethod
    def of(cls, action: Column, weight: Column, x: Column, z: Column) -> "Taken":
        """The leanings are the canonical variates of x and z that chance does not explain."""
        plain = cls(action, len(z), weight, np.ones((len(action), 1), np.float32))
        shares = plain.shares
        row_root, action_root = (
            _whitening(_gram(x, shares)),
            _whitening(_gram(z, plain.action_shares)),
        )
        cross = row_root @ (plain.sums(x * shares[:, None]).T @ z) @ action_root
        directions, sizes, _ = np.linalg.svd(cross, full_matrices=False)
        by_chance = 1.2 * np.sqrt(shares @ shares) * np.sqrt(cross.shape).sum()
        found = x @ (row_root @ directions[:, sizes > by_chance][:, :_MOST_LEANINGS])
        return cls(action, len(z), weight, np.hstack([plain.leanings, found]))

    def among(self, rows: Column) -> "Taken":
        """As if the log had only these rows."""
        return replace(self, weight=self.weight * rows)

    @cached_property
    def shares(self) -> Column:
        return np.asarray(self.weight / self.weight.sum(), np.float32)

    @cached_property
    def action_shares(self) -> Column:
        return np.bincount(self.action, self.shares, self.actions)

    @cached_property
    def _indicators(self) -> Any:
        """Sparse, of shape (actions, rows)."""
        from scipy.sparse import csc_array

        rows = len(self.action)
        entries = np.ones(rows, np.float32), self.action, np.arange(rows + 1)
        return csc_array(entries, shape=(self.actions, rows))

    @cached_property
    def _slopes(self) -> Column:
        """Shape (leanings, actions): the regression of each action's indicator on the leanings."""
        weighted = self.leanings * self.weight[:, None]
        found = np.linalg.lstsq(weighted.T @ self.leanings, (self._indicators @ weighted).T)[0]
        return np.asarray(found, np.float32)

    def usual(self, by_action: Column) -> Column:
        """`leanings @ usual(v)` is the mean of v over the actions that each row might have got."""
        return np.asarray(self._slopes @ by_action)

    def products(self, of_rows: Column, of_actions: Column, rows: Any = slice(None)) -> Column:
        """For each of these rows, its vector times the centred vector of its action."""
        own = np.einsum("ij,ij->i", of_rows, of_actions[self.action[rows]])
        usual = np.einsum("ij,ij->i", of_rows @ self.usual(of_actions).T, self.leanings[rows])
        return np.asarray(own - usual)

    def sums(self, by_row: Column) -> Column:
        """By action, less the sum that the logging policy would usually give it."""
        return np.asarray(self._indicators @ by_row - self._slopes.T @ (self.leanings.T @ by_row))


@dataclass(frozen=True, eq=False)
class Interactions:
    """`rows` has a line for each row, and `actions` one for each action. y has mean 0 in every state.

    Each way of fitting gives W, from the rows to which `taken` gives weight.
    """

    rows: Columns
    actions: Columns
    y: Column
    weight: Column

    def predict(self, taken: Taken, coefficients: Column) -> Column:
        return taken.products(self.rows.values, self.actions.values @ coefficients.T)

    def ridge(self, taken: Taken) -> Column:
        """With a penalty for each pair of blocks, by empirical Bayes."""

        def shrunk(estimates: Column, noise: Column) -> tuple[Column, Column]:
            kept = self._kept_shares(estimates, noise)
            return kept * estimates, kept

        return self._denoised(taken, shrunk)

    def low_rank(self, taken: Taken) -> Column:
        """With the singular values shrunk as Gavish and Donoho (2017) show is best."""

        def shrunk(estimates: Column, noise: Column) -> tuple[Column, Column]:
            left, sizes, right = np.linalg.svd(estimates, full_matrices=False)
            rows, columns = (np.quantile(noise.sum(axis=axis), 0.8) for axis in (0, 1))
            excess = np.maximum(sizes**2 - rows - columns, 0) ** 2 - 4 * rows * columns
            sizes = np.sqrt(np.maximum(excess, 0)) / (sizes + 1e-30)
            return left * sizes @ right, np.ones_like(noise)

        return self._denoised(taken, shrunk)

    def _denoised(
        self, taken: Taken, shrunk: Callable[[Column, Column], tuple[Column, Column]]
    ) -> Column:
        """Proximal gradient descent on whitened columns, where a whole step is nearly right.

        `shrunk` also gives the share of each estimate that a ridge penalty of its own would keep.
        """
        row_root = _whitening(self._row_gram)
        action_root = _whitening(_gram(self.actions.values, taken.action_shares))
        z, residual = self.actions.values @ action_root, self._standard
        found = np.zeros((len(row_root), len(action_root)), np.float32)
        for _ in range(_PASSES):
            moments, noise = _moments(self._sums(taken, residual) @ row_root, z)
            target, kept = shrunk(found + moments, noise)
            step = target - found
            change = self.predict(taken, row_root @ step @ action_root)
            curvature = taken.shares @ change**2 + (step**2 * (1 - kept) / kept).sum()
            size = min((step**2 / kept).sum() / (curvature + 1e-30), _LONGEST_STEP)
            found, residual = found + size * step, residual - size * change
            if (step**2).sum() <= _SETTLED * (found**2).sum():
                break
        return np.asarray(row_root @ found @ action_root) * self._scale

    def boosted(self, taken: Taken) -> Column:
        """Sparse: each round adds the one product that explains most, until chance could."""
        shares, z = taken.shares, self.actions.values
        row_gram, action_gram = self._row_gram, _gram(z, taken.action_shares)
        lengths = np.outer(np.diag(row_gram), np.diag(action_gram)) + 1e-6
        found, residual = np.zeros(lengths.shape, np.float32), self._standard
        by_chance = 1.3 * np.log(found.size + 3)
        for _ in range(2 * _PASSES):
            moments, noise = _moments(self._sums(taken, residual), z)
            step = np.zeros_like(found)
            for _ in range(_ROUNDS):
                evidence = moments**2 / noise
                i, j = np.unravel_index(evidence.argmax(), found.shape)
                if evidence[i, j] < by_chance:
                    break
                added = _RATE * moments[i, j] / lengths[i, j]
                step[i, j] += added
                moments -= added * np.outer(row_gram[i], action_gram[j])
            if not step.any():
                break
            change = self.predict(taken, step)
            size = min(shares @ (change * residual) / (shares @ change**2 + 1e-30), 1)
            found, residual = found + size * step, residual - size * change
        return found * self._scale

    @cached_property
    def _scale(self) -> float:
        return float(self.y.std()) or 1.0

    @cached_property
    def _standard(self) -> Column:
        """y in units at which float32 is safe."""
        return (self.y / self._scale).astype(np.float32)

    def _sums(self, taken: Taken, residual: Column) -> Column:
        return taken.sums(self.rows.values * (taken.shares * residual)[:, None])

    @cached_property
    def _row_gram(self) -> Column:
        return _gram(self.rows.values, self.weight)

    def _kept_shares(self, estimates: Column, noise: Column) -> Column:
        """How much of each estimate to believe. The prior of a block's size is fitted by family."""
        rows, actions = self.rows, self.actions
        ratios = _PRIOR_SIZES * (np.outer(rows.prior, actions.prior) * noise.mean() / noise)
        kept = ratios / (1 + ratios)
        logs = (kept * (estimates**2 / noise) - np.log1p(ratios)) / 2
        firsts = [np.unique(side.block, return_index=True)[1] for side in (rows, actions)]
        logs = np.add.reduceat(np.add.reduceat(logs, firsts[0], axis=1), firsts[1], axis=2)
        chances = np.exp(logs - logs.max(axis=0))
        family = rows.family[firsts[0], None] * 100 + actions.family[firsts[1]]
        for each in np.unique(family):
            chances[:, family == each] = _posterior(chances[:, family == each])
        return np.asarray((chances[:, rows.block][:, :, actions.block] * kept).sum(axis=0) + 1e-6)


def _posterior(likelihoods: Column) -> Column:
    """Of each size (axis 0) for each block, under the prior that EM fits to them all."""
    counted = np.append(1, np.full(len(likelihoods) - 1, 0.05))[:, None]
    prior = counted
    for _ in range(12):
        posterior = likelihoods * prior
        posterior /= posterior.sum(axis=0)
        prior = counted + posterior.sum(axis=1, keepdims=True)
    return np.asarray(posterior)


def _moments(sums: Column, z: Column) -> tuple[Column, Column]:
    """Each product's moment with the residual, and its variance if that is noise.

    The variance is clustered by action, so what is an action's own is no evidence for its features.
    """
    squares = sums**2
    of_action = squares.sum(axis=1) / (squares.sum() + 1e-30)
    noise = np.outer(squares.sum(axis=0), of_action @ z**2)
    return sums.T @ z, noise + 1e-3 * noise.mean() + 1e-30


def _gram(values: Column, weight: Column) -> Column:
    return np.asarray(values.T * (weight / weight.sum()).astype(np.float32) @ values)


def _whitening(gram: Column) -> Column:
    """Of all whitenings, the symmetric one keeps each column nearest to itself."""
    sizes, axes = np.linalg.eigh(gram)
    return np.asarray(axes / np.sqrt(np.maximum(sizes, 0) + _SOFTENING) @ axes.T, np.float32)
