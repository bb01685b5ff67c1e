"""Models of the response to one continuous action, by the R-loss (Nie and Wager 2021).

The response is a polynomial in the dose, whose coefficients depend on the features.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.nuisance import cross_fit
from backtrail.learners.rows import CodedRows
from backtrail.learners.stack import CONSTANT, LINEAR, TREES, Member, Stack, fit_stack
from backtrail.learners.trees import GrowingTrees
from backtrail.regression import Model, fit_ridge, fit_sparse, weighted_sum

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

    @cached_property
    def _trees(self) -> GrowingTrees:
        return GrowingTrees(self.rows)

    def constant(self, held_out: Column) -> Model:
        """One curve for all. Coefficients past the square are shrunk, since they bend its ends."""
        weight, surprise = self.weight * ~held_out, self.basis.surprise
        gram = surprise.T * weight @ surprise
        found = np.linalg.lstsq(gram, surprise.T * weight @ self.residual)[0]
        left = weight * (self.residual - surprise @ found)
        noise = left**2 @ surprise**2 / np.maximum(np.diag(gram), 1e-100) ** 2
        found[2:] *= np.maximum(1 - 2 * noise / (found**2 + 1e-100), 0)[2:]
        return self.rows.constant(found)

    def linear(self, regress: Callable[..., Model], held_out: Column) -> Model:
        x, lookups = self.rows.x[: len(self.rows)], self.rows.lookups
        return self._varying(
            lambda _, y, weight: regress(x, y, weight * ~held_out).reading(lookups), held_out
        )

    def trees(self, held_out: Column) -> Model:
        everyone = np.arange(len(self.rows))
        return self._varying(
            lambda degree, y, weight: self._trees(degree, everyone, y, weight, held_out), held_out
        )

    def _varying(self, fit: Callable[[int, Column, Column], Model], held_out: Column) -> Model:
        """One coefficient after another. (r - c s)^2 is s^2 (r / s - c)^2: a weighted regression."""
        terms, surprise = [self.constant(held_out)], self.basis.surprise
        left = self.residual - surprise @ terms[0].intercept
        for degree, column in enumerate(surprise.T[:_PERSONAL_DEGREE]):
            y = np.divide(left, column, out=np.zeros(len(left)), where=np.abs(column) > 1e-6)
            model = fit(degree, y, self.weight * column**2)
            left = left - column * self.rows.predict(model, slice(len(left)))[:, 0]
            terms.append(model.times(np.eye(surprise.shape[1])[[degree]]))
        return weighted_sum((1, term) for term in terms)


def stack_doses(response: DoseResponse, kinds: Collection[str]) -> Stack:
    """The stack has an output for each dose of the grid."""
    members = [Member(CONSTANT, CONSTANT, response.constant)]
    if response.rows.x.shape[1]:
        members += [
            Member("ridge", LINEAR, partial(response.linear, fit_ridge)),
            Member("sparse linear", LINEAR, partial(response.linear, fit_sparse)),
            Member(TREES, TREES, response.trees),
        ]
    stack = fit_stack(
        response.rows,
        [member for member in members if member.kind in (CONSTANT, *kinds)],
        lambda coefficients: (coefficients * response.basis.surprise).sum(axis=1),
        response.residual,
        response.weight,
    )
    return stack.times(response.basis.on_grid.T)
