"""One policy's decisions, ready for learning the value of each action under any outcome."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.scores import doubly_robust_scores
from backtrail.evaluation.steps import Steps
from backtrail.evaluation.study import Study, steps_of
from backtrail.learners.doses import DoseBasis, DoseResponse, stack_doses
from backtrail.learners.labels import Advantages, shrunk_means, stack_labels
from backtrail.learners.nuisance import cross_fit
from backtrail.learners.planning import Planner, is_tabular, looks_ahead
from backtrail.learners.rows import MOST_PERSONALISED, CodedRows
from backtrail.learners.stack import CONSTANT, TABLE, TREES, Stack
from backtrail.learners.support import never_taken, untried
from backtrail.regression import AdditiveModel, weighted_sum
from backtrail.spec import DiscreteActions

_MOST_JUDGED = 32


@dataclass(frozen=True, eq=False)
class Problem:
    """`kinds` names the models to stack. The constant is added to them."""

    rows: CodedRows
    gamma: float
    kinds: Collection[str]
    deadline: float | None = None
    """On the wall clock. After it, trees are left out."""

    @cached_property
    def study(self) -> Study:
        """Of every row as a decision of its own, with the labels that are not personalised as one."""
        episodes = self.rows.episodes
        if self.rows.options > MOST_PERSONALISED:
            actions = DiscreteActions(labels=tuple(range(MOST_PERSONALISED + 1)))
            episodes = episodes.replace(
                spec=episodes.spec.replace(actions=actions),
                action_table=None,
                action=np.where(self._column < 0, MOST_PERSONALISED, self._column).astype(np.int32),
                allowed=None,
                after_allowed=None,
            )
        return Study(Steps.of(episodes.replace(action_table=None), 0, None, self.rows.seed))

    @cached_property
    def looks_ahead(self) -> bool:
        return looks_ahead(self.rows, self.gamma)

    @cached_property
    def untried(self) -> AdditiveModel:
        if self.rows.coding.catalogue is not None:
            return self.rows.constant(np.zeros(self.rows.options))  # Their features speak for them.
        if not self.kinds:
            return never_taken(self.rows)
        return untried(self.rows, by_state=self.looks_ahead and is_tabular(self.rows))

    @property
    def reward(self) -> Column:
        """For each row, or NaN where it was not observed."""
        episodes = self.rows.episodes
        if episodes.observed is None:
            return episodes.reward
        return np.where(episodes.observed, episodes.reward, np.nan)

    def fit(self, outcome: Column, earlier: AdditiveModel | None = None) -> Stack:
        """Each option's value for an outcome of each row, if it is maximised from then on."""
        fit = self.fit_labels if self.rows.grid is None else self._fit_doses
        return fit(self.target(outcome), earlier).plus(self.level(outcome))

    def level(self, outcome: Column) -> float:
        known = ~np.isnan(outcome) * self.rows.weight
        return float(known @ np.nan_to_num(outcome) / max(known.sum(), 1e-100))

    def always(self, stack: Stack) -> AdditiveModel:
        """The value of taking each option at every step.

        The stack's values assume the best play afterwards, so they stand only for single decisions,
        and where there are masks or too many options to judge one by one.
        """
        rows = self.rows
        is_few = rows.grid is None and rows.allowed is None and rows.options <= _MOST_JUDGED
        if not (self.looks_ahead and is_few):
            return stack.model
        study = Study(steps_of(rows.episodes, None, self.gamma, None, rows.seed), effect_steps=0)
        values = [
            study.compare(study.taking("always", k)).value.value
            for k in np.arange(rows.options)[:, None]
        ]
        return rows.constant(np.array(values))

    def avoiding_untried(self, model: AdditiveModel) -> AdditiveModel:
        """With actions put last wherever the log never tried them."""
        spread = np.ptp(self.rows.predict(model, self.rows.some), axis=1).max()
        return weighted_sum([(1, model), (-2 * spread or -1, self.untried)])

    def target(self, outcome: Column) -> Column:
        """What each row's action is credited with: the outcome, and over episodes what follows."""
        if not self.looks_ahead:
            return outcome
        return Planner(self.rows, outcome, self.gamma, self.untried).advantages(self.boosts)

    @property
    def boosts(self) -> bool:
        return TREES in self.kinds and (self.deadline is None or time.time() < self.deadline)

    @cached_property
    def _states_have_own_actions(self) -> bool:
        """Most actions are untried in a typical state, so one state says little of another."""
        has_table = TABLE in self.kinds and self.rows.grid is None and self.rows.options > 1
        if not (has_table and self.looks_ahead and is_tabular(self.rows)):
            return False
        return bool(np.mean(self.rows.predict(self.untried, self.rows.some) > 0.5) > 0.5)

    @property
    def _kinds_used(self) -> Collection[str]:
        if self._states_have_own_actions:
            return (TABLE,)
        return {CONSTANT, *self.kinds} - (set() if self.boosts else {TREES})

    @cached_property
    def personalised(self) -> Column:
        """The labels that `advantages` has a column for."""
        return np.sort(np.argsort(-self.rows.counts, kind="stable")[:MOST_PERSONALISED])

    @cached_property
    def _column(self) -> Column:
        """For each row, the place of its label among those, or -1."""
        column_of = np.full(self.rows.options, -1)
        column_of[self.personalised] = np.arange(len(self.personalised))
        return np.asarray(column_of[self.rows.action])

    def advantages(self, target: Column) -> Advantages:
        """The score matrix of a target, less what is usual in each row's state."""
        rows, labels = self.rows, self.personalised
        matrix = self.study.scores(target, boost=self.boosts and not self.looks_ahead)
        # Large weights cost a learner more in variance than shrinking them does in bias.
        matrix = matrix.shrunk(len(rows) * rows.options)
        predicted = matrix.predicted()
        usual = predicted @ np.bincount(matrix.action, minlength=matrix.labels) / len(rows)
        scores = doubly_robust_scores(predicted, matrix.action, matrix.target, matrix.importance)
        propensity = self.study.behaviour.propensity
        return Advantages(
            rows,
            action=self._column,
            taken=np.nan_to_num(target - usual),
            scores=scores[:, : len(labels)] - usual[:, None],
            propensity=np.ones(len(rows)) if propensity is None else propensity,
            weight=rows.weight * ~np.isnan(target),
            allowed=None
            if rows.allowed is None
            else rows.allowed[np.arange(len(rows))[:, None], labels],
        )

    def fit_labels(self, target: Column, earlier: AdditiveModel | None) -> Stack:
        rows, advantages = self.rows, self.advantages(target)
        if advantages.actions == rows.options:
            stack = stack_labels(advantages, self._kinds_used, earlier)
            return stack if self.looks_ahead else replace(stack, gains=advantages.gains(stack))
        placed = (self.personalised[:, None] == np.arange(rows.options)) * 1.0
        stack = stack_labels(advantages, self._kinds_used, earlier and earlier.times(placed.T))
        weight, taken = advantages.weight / advantages.propensity, advantages.taken
        totals = np.bincount(rows.action, weight, rows.options)
        means = np.bincount(rows.action, weight * taken, rows.options) / np.maximum(totals, 1e-100)
        others = shrunk_means(means, rows.counts, taken.var())
        others[self.personalised] = 0
        return replace(stack, model=stack.model.times(placed).plus(others), held_out={})

    @cached_property
    def _dose_basis(self) -> DoseBasis:
        return DoseBasis.of(self.rows)

    def _fit_doses(self, target: Column, earlier: AdditiveModel | None) -> Stack:
        rows, y = self.rows, np.nan_to_num(target)
        weight = rows.weight * ~np.isnan(target)
        usual = cross_fit(rows, rows.x_and_context[: len(rows)], y, weight, self.boosts)
        return stack_doses(
            DoseResponse(rows, self._dose_basis, y - usual, weight), self._kinds_used, earlier
        )
