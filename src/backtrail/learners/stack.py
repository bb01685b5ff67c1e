"""Stacking: the weighted sum of several models that best predicts held-out users."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import FOLDS, CodedRows
from backtrail.regression import Model, stacking_weights, weighted_sum

CONSTANT, LINEAR, TREES, TABLE = "constant", "linear", "trees", "table"


@dataclass(frozen=True)
class Member:
    """One way to fit each action's value."""

    name: str
    kind: str
    fit: Callable[[Column], Model]
    """From a mask of the rows that are held out."""

    @property
    def stops_early(self) -> bool:
        """Such a member needs held-out rows, so its folds' models are averaged in place of a refit."""
        return self.kind == TREES


@dataclass(frozen=True, eq=False)
class Stack:
    model: Model
    weights: Mapping[str, float]
    """By member."""
    kinds: Mapping[str, str]
    held_out: Mapping[str, Column]
    """Each member's outputs at every row, from a fit that did not see the row's user."""

    @property
    def predictions(self) -> Column:
        """The stack's own, likewise."""
        return np.asarray(sum(self.weights[name] * each for name, each in self.held_out.items()))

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
    by_fold, held_out = {}, {}
    for member in members:
        by_fold[member.name] = [member.fit(rows.fold == fold) for fold in range(FOLDS)]
        held_out[member.name] = _held_out_outputs(rows, by_fold[member.name])
    predictions = np.stack([compared(each).ravel() for each in held_out.values()], axis=1)
    shares = stacking_weights(predictions, target.ravel(), weights.ravel())
    shares = np.where(shares < 0.01, 0, shares)
    shares /= shares.sum()
    terms: list[tuple[float, Model]] = []
    for member, share in zip(members, shares, strict=True):
        if member.stops_early:
            terms += [(share / FOLDS, model) for model in by_fold[member.name]]
        elif share:
            terms.append((share, member.fit(np.zeros(len(rows), bool))))
    return Stack(
        weighted_sum(terms),
        dict(zip(held_out, shares.tolist(), strict=True)),
        {member.name: member.kind for member in members},
        held_out,
    )


def _held_out_outputs(rows: CodedRows, models: list[Model]) -> Column:
    outputs = np.empty((len(rows), models[0].outputs), np.float32)
    for fold, model in enumerate(models):
        chosen = np.flatnonzero(rows.fold == fold)
        outputs[chosen] = rows.predict(model, chosen)
    return outputs
