"""The mean of an outcome, given state and action: ridge on a basis, with boosted trees if they help."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.choices import Choices, MeanDescriptions
from backtrail.evaluation.descriptions import Descriptions
from backtrail.evaluation.estimators import Values
from backtrail.evaluation.fitted_q import ValueFitter
from backtrail.evaluation.steps import FOLDS
from backtrail.evaluation.trees import FoldTrees, boost, tree_rows
from backtrail.spec import DiscreteActions

_TREE_LABELS = 8
"""With more labels, the trees read the state alone, since each label would cost a pass over them."""
_SLAB = 32_768


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """Cross-fitted: no prediction for a row rests on that row's user."""

    fitter: ValueFitter
    target: Column
    coefficients: Column
    """(folds, the design's columns)"""
    inputs: Column
    """What trees read of each observation."""
    trees: FoldTrees | None = None

    @classmethod
    def fit(
        cls,
        fitter: ValueFitter,
        target: Column,
        inputs: Column,
        least_gain: float | None,
        undersmooth: bool,
    ) -> "OutcomeModel":
        """Trees join if they explain `least_gain` of the variance that is left; never, if None."""
        linear = cls(fitter, target, fitter.regress(target, undersmooth), inputs)
        steps = fitter.steps
        if least_gain is None or not len(rows := tree_rows(steps, fitter.weight)):
            return linear
        residual = (target - linear.logged)[rows]
        if residual.std() <= 0.01 * target[rows].std():
            return linear
        x = linear._tree_inputs(rows, steps.episodes.action[rows])
        weight, fold = steps.row_weight[rows], steps.fold[rows]
        trees, share = boost(
            x, target[rows], linear.logged[rows], weight, fold, least_gain, steps.seed
        )
        if trees is None:
            return linear
        return replace(linear, coefficients=share * linear.coefficients, trees=trees)

    @cached_property
    def logged(self) -> Column:
        """The prediction for each row's own action."""
        rows = np.arange(len(self.fitter.steps))
        return np.asarray(self._linear(rows, self.fitter.actions) + self.boost_of_logged)

    def by_label(self, places: Column, descriptions: Descriptions | None) -> Column:
        """(places, labels), for discrete actions."""
        level, effects = self._split(places)
        if descriptions is not None:
            effects = effects @ descriptions.values.T
        return np.asarray(level[:, None] + effects + self._boost_by_label(places))

    def values(self, choices: Choices) -> Values:
        """Those of a policy that makes a single decision."""
        places = np.arange(len(choices.expected))
        v = self._linear(places, choices.expected) + self.boost_of(choices)
        return Values(self.fitter.steps, self.target, self.logged, v)

    @cached_property
    def boost_of_logged(self) -> Column:
        """What the trees add for each row's own action."""
        steps = self.fitter.steps
        return self._boost(np.arange(len(steps)), steps.episodes.action)

    def boost_of(self, choices: Choices) -> Column:
        """What the trees add at each observation, on average over a policy's actions."""
        places = np.arange(len(choices.expected))
        if self.trees is None:
            return np.zeros(len(places))
        if choices.draws is None and self._boosts.shape[1] == 1:
            return np.asarray(self._boosts[:, 0] * choices.by_label.sum(axis=1))
        if choices.draws is None:
            return np.asarray((self._boosts * choices.by_label).sum(axis=1))
        return np.asarray(np.mean([self._boost(places, draw) for draw in choices.draws], axis=0))

    @cached_property
    def _boosts(self) -> Column:
        return self._boost_by_label(np.arange(len(self.inputs)))

    def _linear(self, places: Column, actions: Column | MeanDescriptions) -> Column:
        predictions = []
        for part in np.array_split(places, 1 + len(places) // _SLAB):
            level, effects = self._split(part)
            predictions.append(level + (effects * actions[part]).sum(axis=1))
        return np.concatenate(predictions)

    def _split(self, places: Column) -> tuple[Column, Column]:
        fitter, fold = self.fitter, self._fold(places)
        level, effects = np.empty(len(places)), np.empty((len(places), fitter.actions.shape[1]))
        for number in range(FOLDS):
            own, coefficients = fold == number, self.coefficients[number]
            level[own], effects[own] = fitter.split(places[own], coefficients)
        return level, effects

    def _boost_by_label(self, places: Column) -> Column:
        labels = self.fitter.steps.episodes.spec.actions.size
        passes = range(labels if self.trees is not None and labels <= _TREE_LABELS else 1)
        return np.stack([self._boost(places, np.full(len(places), k)) for k in passes], axis=1)

    def _boost(self, places: Column, action: Column) -> Column:
        if self.trees is None:
            return np.zeros(len(places))
        predictions = [
            self.trees.predict(self._tree_inputs(places[p], action[p]), self._fold(places[p]))
            for p in np.array_split(np.arange(len(places)), 1 + len(places) // _SLAB)
        ]
        return np.concatenate(predictions)[:, 0]

    def _fold(self, places: Column) -> Column:
        steps = self.fitter.steps
        return np.asarray(steps.fold[steps.observation_rows[places]])

    def _tree_inputs(self, places: Column, action: Column) -> Column:
        actions = self.fitter.steps.episodes.spec.actions
        if not isinstance(actions, DiscreteActions):
            centre, scale = self._action_scale
            shown = np.nan_to_num((action - centre) / scale)
        else:
            shown = action[:, None] == np.arange(actions.size * (actions.size <= _TREE_LABELS))
        return np.hstack([shown, self.inputs[places]], dtype=np.float32)

    @cached_property
    def _action_scale(self) -> tuple[Column, Column]:
        action = self.fitter.steps.episodes.action
        return np.nanmean(action, axis=0), np.maximum(np.nanstd(action, axis=0), 1e-300)
