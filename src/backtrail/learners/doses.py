"""Models of the response to one continuous action, by the R-loss (Nie and Wager 2021).

The response is a polynomial in the dose, whose coefficients depend on the features.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.nuisance import cross_fit
from backtrail.learners.rows import FOLDS, CodedRows
from backtrail.learners.stack import (
    CONSTANT,
    EARLIER,
    LINEAR,
    TREES,
    Member,
    Stack,
    averaged,
    fit_stack,
)
from backtrail.learners.trees import boost_folds
from backtrail.regression import AdditiveModel, fit_ridge, fit_sparse, weighted_sum

_DEGREE = 6
_PERSONAL_DEGREE = 3
"""Higher coefficients are the same for everyone."""


@dataclass(frozen=True, eq=False)
class DoseBasis:
    """Polynomials whose departures from what the logger would usually give are orthonormal."""

    on_grid: Column
    """Shape (doses, polynomials)."""
    surprise: Column
    """Shape (rows, polynomials): at the logged dose, less the mean in that state."""

    @classmethod
    def of(cls, rows: CodedRows) -> "DoseBasis":
        grid, x, weight = rows.grid, rows.x_and_context[: len(rows)], rows.weight
        assert grid is not None
        unit = 2 * (grid - grid[0]) / (np.ptp(grid) or 1) - 1
        degree = min(_DEGREE, len(grid) - 1)
        on_grid = np.polynomial.legendre.legvander(unit, degree)[:, 1:]
        usual = np.clip(cross_fit(rows, x, unit[rows.action], weight), -1, 1)
        of_usual = np.polynomial.legendre.legvander(usual, _DEGREE)[:, 1:]
        taken = on_grid[rows.action]
        surprise = taken - fit_ridge(of_usual, taken, weight).predict(of_usual) if degree else taken
        covariance = surprise.T * weight @ surprise / max(weight.sum(), 1e-100)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance + 1e-6 * np.eye(degree))).T
        return cls(on_grid @ whitening, surprise @ whitening)


@dataclass(frozen=True, eq=False)
class DoseResponse:
    rows: CodedRows
    basis: DoseBasis
    residual: Column
    """The outcome less what is usual in its state."""
    weight: Column

    def constant(self, fold: int | None) -> AdditiveModel:
        """One curve for all. Coefficients past the square are shrunk, since they bend its ends."""
        weight, surprise = self.weight * (self.rows.fold != fold), self.basis.surprise
        gram = surprise.T * weight @ surprise
        found = np.linalg.lstsq(gram, surprise.T * weight @ self.residual)[0]
        left = weight * (self.residual - surprise @ found)
        noise = left**2 @ surprise**2 / np.maximum(np.diag(gram), 1e-100) ** 2
        found[2:] *= np.maximum(1 - 2 * noise / (found**2 + 1e-100), 0)[2:]
        return self.rows.constant(found)

    def linear(self, regress: Callable[..., AdditiveModel], fold: int | None) -> AdditiveModel:
        rows, terms = self.rows, [self.constant(fold)]
        left = self.residual - self.basis.surprise @ terms[0].intercept
        for column, placed in self._personal:
            weight = self.weight * column**2 * (rows.fold != fold)
            model = regress(rows.x[: len(rows)], _ratio(left, column), weight).reading(rows.lookups)
            left = left - column * rows.predict(model, slice(len(rows)))[:, 0]
            terms.append(model.times(placed))
        return weighted_sum((1, term) for term in terms)

    def trees(self) -> list[AdditiveModel]:
        rows, models = self.rows, [self.constant(fold) for fold in range(FOLDS)]
        left = self.residual - self.basis.surprise @ self.constant(None).intercept
        for column, placed in self._personal:
            y, weight = _ratio(left, column), self.weight * column**2
            for fold, model in enumerate(boost_folds(rows, np.arange(len(rows)), y, weight)):
                if model.forests:
                    own = np.flatnonzero(rows.fold == fold)
                    left[own] -= column[own] * rows.predict(model, own)[:, 0]
                    models[fold] = weighted_sum([(1, models[fold]), (1, model.times(placed))])
        return models

    @property
    def _personal(self) -> Iterator[tuple[Column, Column]]:
        """For each coefficient that depends on the features: its polynomial, and its place."""
        surprise = self.basis.surprise
        return zip(surprise.T[:_PERSONAL_DEGREE], np.eye(surprise.shape[1])[:, None], strict=False)


def _ratio(left: Column, surprise: Column) -> Column:
    """(r - c s)^2 is s^2 (r / s - c)^2, so a coefficient c is a weighted regression of r / s."""
    return np.divide(left, surprise, out=np.zeros(len(left)), where=np.abs(surprise) > 1e-6)


def stack_doses(
    response: DoseResponse, kinds: Collection[str], earlier: AdditiveModel | None
) -> Stack:
    """The stack has an output for each dose of the grid."""
    members = [Member(CONSTANT, CONSTANT, response.constant)]
    if response.rows.x.shape[1]:
        members += [
            Member("ridge", LINEAR, partial(response.linear, fit_ridge)),
            Member("sparse linear", LINEAR, partial(response.linear, fit_sparse)),
            Member(TREES, TREES, averaged(response.trees)),
        ]
    members = [member for member in members if member.kind in kinds]
    if earlier is not None:
        on_grid = response.basis.on_grid
        coefficients = earlier.times(np.linalg.pinv(on_grid - on_grid.mean(axis=0)).T)
        members.append(Member(EARLIER, EARLIER, lambda _: coefficients))
    stack = fit_stack(
        response.rows,
        members,
        lambda coefficients: (coefficients * response.basis.surprise).sum(axis=1),
        response.residual,
        response.weight,
    )
    return stack.times(response.basis.on_grid.T)
