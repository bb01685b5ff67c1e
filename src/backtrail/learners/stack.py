"""Stacking: the weighted sum of several models that best predicts held-out users."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import FOLDS, CodedRows
from backtrail.regression import AdditiveModel, stacking_weights, weighted_sum

CONSTANT, LINEAR, TREES, TABLE = "constant", "linear", "trees", "table"
SPLINES, TOWERS = "splines", "two towers"
EARLIER, STACK = "earlier policy", "stack"


@dataclass(frozen=True)
class Member:
    """One way to fit each action's value."""

    name: str
    kind: str
    fit: Callable[[int | None], AdditiveModel]
    """Without the rows of that fold, or for None on all rows."""


def averaged(by_fold: Callable[[], list[AdditiveModel]]) -> Callable[[int | None], AdditiveModel]:
    """A `fit` for trees, which need held-out rows to stop: for all rows, the mean over the folds."""
    by_fold = cache(by_fold)

    def fit(fold: int | None) -> AdditiveModel:
        if fold is None:
            return weighted_sum((1 / FOLDS, model) for model in by_fold())
        return by_fold()[fold]

    return fit


class Share(NamedTuple):
    """A member's part in a stack."""

    kind: str
    weight: float


@dataclass(frozen=True, eq=False)
class Stack:
    model: AdditiveModel
    shares: Mapping[str, Share]
    """By member."""
    held_out: Mapping[str, Column]
    """Each member's outputs at every row, from a fit that did not see the row's user."""
    gains: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """For single decisions: the gain from acting by those outputs, and its standard error."""

    @property
    def predictions(self) -> Column:
        """The stack's own, likewise."""
        terms = (self.shares[name].weight * each for name, each in self.held_out.items())
        return np.asarray(sum(terms))

    def times(self, matrix: Column) -> "Stack":
        """The stack whose outputs are these outputs @ `matrix`."""
        held_out = {name: each @ matrix.astype(np.float32) for name, each in self.held_out.items()}
        return replace(self, model=self.model.times(matrix), held_out=held_out)

    def plus(self, offset: float) -> "Stack":
        held_out = {name: each + offset for name, each in self.held_out.items()}
        return replace(self, model=self.model.plus(offset), held_out=held_out)


def fit_stack(
    rows: CodedRows,
    members: list[Member],
    compared: Callable[[Column], Column],
    target: Column,
    weights: Column,
) -> Stack:
    """The weights minimise the squared error between `compared(held-out outputs)` and `target`."""
    held_out = {member.name: _held_out_outputs(rows, member) for member in members}
    shares = shares_of([compared(each) for each in held_out.values()], target, weights)
    terms = [(share, each.fit(None)) for share, each in zip(shares, members, strict=True) if share]
    own = zip(members, shares.tolist(), strict=True)
    return Stack(weighted_sum(terms), {m.name: Share(m.kind, w) for m, w in own}, held_out)


def shares_of(predictions: list[Column], target: Column, weights: Column) -> Column:
    """Each member's weight. One that would get little gets none, so that it need not be kept."""
    shares = stacking_weights(np.stack(predictions, axis=1), target, weights)
    shares[shares < 0.01] = 0
    return np.asarray(shares / shares.sum())


def _held_out_outputs(rows: CodedRows, member: Member) -> Column:
    chosen = [np.flatnonzero(rows.fold == fold) for fold in range(FOLDS)]
    outputs = [rows.predict(member.fit(fold), own) for fold, own in enumerate(chosen)]
    return np.concatenate(outputs, dtype=np.float32)[np.argsort(np.concatenate(chosen))]
