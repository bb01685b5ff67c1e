"""The models of one log that no policy enters: bases, propensities and outcome regressions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.evaluation.action_basis import ActionBasis
from backtrail.evaluation.basis import (
    Group,
    StateBasis,
    column_limit,
    history_columns,
    standardised,
    state_basis,
)
from backtrail.evaluation.behaviour import action_noise, behaviour_of
from backtrail.evaluation.columns import ranked_columns
from backtrail.evaluation.context import context_of, small_group_bias
from backtrail.evaluation.estimators import Values
from backtrail.evaluation.fitted_q import Executor, ValueFitter, one_by_one
from backtrail.evaluation.intervals import Resampler
from backtrail.evaluation.markov import MarkovTest, step_matters
from backtrail.evaluation.occupancy import OccupancyFitter
from backtrail.evaluation.outcome_model import OutcomeModel
from backtrail.evaluation.propensity_weights import PropensityWeights
from backtrail.evaluation.steps import Steps
from backtrail.spec import DiscreteActions, OptionError, spell, suggest

REWARD = "reward"
LOGGED_REWARD, DECISIONS = ":reward", ":decisions"
"""Outcomes that limits need: the reward in the user's sign, and 1 for every decision."""
SHARE = "share:"
_SPARSE = 24
_TREE_INPUTS = 128
_RAREST_OBSERVATION = 0.02


@dataclass(frozen=True, eq=False)
class Outcome:
    """A result of each decision, and 0 on rows that are not known."""

    values: Column
    """Where some were not observed, each is a doubly robust stand-in with the right mean."""
    seen: Column
    """The observed values alone."""
    importance: Column | None = None
    """Whether each row was observed, over the chance of that. None if all were."""


class Nuisances:
    """`with_history` adds summaries of earlier rows to the state, for policies with memory."""

    def __init__(
        self, steps: Steps, with_history: bool = False, executor: Executor | None = None
    ) -> None:
        self.steps, self.executor = steps, executor or one_by_one
        self.resampler = Resampler(steps)
        self.action_basis = ActionBasis(steps.episodes)
        self.actions = self.action_basis(steps.episodes.action)
        self.descriptions = self.action_basis.descriptions
        """None unless there are many labels."""
        self.confounding = _unlogged_chances(steps.episodes) > 0.01
        """Whether the estimate rests on the models, and not only on logged chances."""
        self.ranked = ranked_columns(steps, self.actions, column_limit(steps, self.confounding))
        if self.confounding and self.ranked.strong > _SPARSE:
            # The ranking has seen every row. Among so many columns, it would favour their noise.
            self.ranked = replace(self.ranked, strong=self.ranked.values.shape[1])
        self._outcomes: dict[str, Outcome] = {}
        self._models: dict[str, OutcomeModel] = {}
        history = None
        if with_history and steps.sequential:
            history = history_columns(steps, self.ranked, self.actions)
        # Where episodes run to their end, each step is treated apart, which assumes less. Where
        # they are cut, steps must pool to say anything of the tail, unless the step itself matters.
        self.timed = steps.remaining is None and steps.uncovered_share < 0.01
        self.basis: StateBasis = state_basis(steps, self.ranked, self.timed, history)
        if not self.timed and step_matters(self.logger_values(steps.episodes.reward)):
            self.timed = True
            self.basis = state_basis(steps, self.ranked, True, history)

        # The date is no state that an episode could be carried on from, so only one step has it.
        context, basis = context_of(steps, self.actions, self.confounding), self.basis
        if self.confounding or not steps.sequential:
            basis = basis.extended(context.shapes, Group.CONTEXT)
            basis = basis.extended(context.encoded, Group.ENCODED)
        inputs = np.hstack([context.plain, context.encoded, self.ranked.values[:, :_TREE_INPUTS]])
        self.behaviour = behaviour_of(steps, basis, inputs, self.descriptions)
        if self.confounding and self.behaviour.tendency is not None:
            # Without it, a penalised model credits the action with what led to it (Hahn et al. 2020).
            tendency = standardised(self.behaviour.tendency, steps.fit_rows)[steps.observation_rows]
            basis, inputs = (
                basis.extended(tendency, Group.PROPENSITY),
                np.hstack([tendency, inputs]),
            )
        self._one_step_basis, self._tree_inputs = basis, inputs

    @property
    def discrete(self) -> bool:
        return self.steps.episodes.spec.actions.kind == "discrete"

    @cached_property
    def is_logged(self) -> Column:
        """For each label, whether a row whose outcome counts took it."""
        episodes = self.steps.episodes
        return np.bincount(episodes.action, self.steps.known, episodes.spec.actions.size) > 0

    @cached_property
    def propensity_weights(self) -> PropensityWeights | None:
        """For actions that an action table describes, and that can therefore be pooled."""
        propensity, descriptions = self.behaviour.propensity, self.descriptions
        if propensity is None or descriptions is None or descriptions.table is None:
            return None
        return PropensityWeights.of(self.steps, propensity) if self.steps.known.any() else None

    @cached_property
    def evenness(self) -> Column:
        """Weights under which each action's rows look like all rows.

        They keep Q free of whatever the logger saw and the log lacks, so far as propensities show it.
        """
        steps, propensity = self.steps, self.behaviour.propensity
        weight = steps.balance * steps.row_weight
        if propensity is None:
            return np.asarray(weight)
        if self.propensity_weights is not None:
            return np.asarray(weight * self.propensity_weights.even)
        inverse = np.where(steps.known, 1 / np.maximum(propensity, 1e-100), 0.0)
        if not self.discrete:
            typical = np.median(inverse[steps.known]) if steps.known.any() else 1.0
            return np.asarray(weight * np.minimum(inverse / typical, 4))
        action = steps.episodes.action
        counts = np.maximum(np.bincount(action, steps.known), 1)
        mean = np.maximum(np.bincount(action, inverse) / counts, 1)
        cap = np.clip(np.sqrt(counts) / 2, 2, 10)
        return np.asarray(weight * np.minimum(inverse / mean[action], cap[action]))

    @cached_property
    def one_step_fitter(self) -> ValueFitter:
        return self._fitter(self._one_step_basis, self.evenness)

    @cached_property
    def value_fitter(self) -> ValueFitter:
        if self._one_step_basis is self.basis:
            return self.one_step_fitter
        return self._fitter(self.basis, self.evenness)

    @cached_property
    def occupancy_fitter(self) -> OccupancyFitter:
        return OccupancyFitter(self.steps, self.basis, self.timed)

    @cached_property
    def markov_test(self) -> MarkovTest:
        features = self.ranked.values
        return MarkovTest(self.steps, self.basis, features, self.actions, self.evenness, self.timed)

    @cached_property
    def small_group_bias(self) -> Column:
        if self.descriptions is not None and self.descriptions.table is not None:
            return np.zeros(self.actions.shape[1])
        return small_group_bias(self.steps, self.actions)

    @cached_property
    def bandwidth(self) -> Column:
        """A share of the logger's own noise, which shrinks as rows grow."""
        noise = action_noise(self.steps, self._one_step_basis)[1]
        return np.asarray(noise * max(len(self.steps.fit_rows), 1) ** (-1 / (4 + len(noise))))

    def _fitter(self, basis: StateBasis, weight: Column) -> ValueFitter:
        steps, shared = self.steps, None
        if self.propensity_weights is not None:
            # Pooling balances every product of a feature with a description, so it wants them all.
            room = np.clip(len(steps.fit_rows) // 25, 128, 400 if steps.sequential else 1200)
            wanted = 1 + max(self.ranked.strong, min(self.ranked.values.shape[1], 12))
            shared = min(int(room) // self.actions.shape[1], wanted)
        return ValueFitter(steps, basis, self.actions, weight, self.executor, shared)

    def logger_values(self, reward: Column) -> Values:
        steps = self.steps
        none = np.zeros((len(steps.observation_rows), 0), np.float32)
        weight = steps.balance * steps.row_weight
        fitter = ValueFitter(steps, self.basis, none, weight, self.executor)
        return fitter.fit(fitter.backup(none), np.where(steps.known, reward, 0.0))

    def outcome(self, name: str) -> Outcome:
        if name not in self._outcomes:
            self._outcomes[name] = self.completed(self._logged_outcome(name))
        return self._outcomes[name]

    def model(self, name: str) -> OutcomeModel:
        if name not in self._models:
            self._models[name] = self.regress(self.outcome(name).values)
        return self._models[name]

    def regress(self, target: Column, boost: bool = True) -> OutcomeModel:
        """With logged chances, trees only narrow the interval, so they must explain more to join."""
        least_gain = 0.0 if self.confounding or not self.discrete else 0.05
        target = np.where(self.steps.known, target, 0.0)
        fitter = self.one_step_fitter
        return OutcomeModel.fit(
            fitter, target, self._tree_inputs, least_gain if boost else None, self.confounding
        )

    def _logged_outcome(self, name: str) -> Column:
        """NaN where it is unknown."""
        episodes = self.steps.episodes
        if name in (REWARD, LOGGED_REWARD):
            observed = True if episodes.observed is None else episodes.observed
            sign = episodes.sign if name == LOGGED_REWARD else 1
            return np.where(observed, sign * episodes.reward, np.nan)
        if name == DECISIONS:
            return np.ones(episodes.rows)
        if name in episodes.outcomes:
            return episodes.outcomes[name]
        if name.startswith(SHARE):
            return np.asarray(self._indicator(name)[episodes.action])
        if name == "cost":
            raise OptionError("The log has no cost. Give one with --cost or --action-cost.")
        hint = suggest(name, [REWARD, *episodes.outcomes], "outcomes")
        raise OptionError(f"There is no outcome {name!r}. {hint} --outcomes names further ones.")

    def _indicator(self, share: str) -> Column:
        actions, label = self.steps.episodes.spec.actions, share.removeprefix(SHARE)
        if not isinstance(actions, DiscreteActions):
            raise OptionError(f"{share!r} needs discrete actions, and these are {actions.kind}.")
        labels = [spell(known) for known in actions.labels]
        if label not in labels:
            raise OptionError(f"There is no action {label!r}. {suggest(label, labels, 'actions')}")
        return np.asarray(np.arange(actions.size) == labels.index(label), float)

    def by_label(self, name: str) -> Column | None:
        """A share or a cost for each label, if the label alone decides it."""
        episodes = self.steps.episodes
        if name.startswith(SHARE) and name not in episodes.outcomes:
            return self._indicator(name)
        if name != "cost" or not self.discrete:
            return None
        cost = self._logged_outcome(name)
        table = np.full(episodes.spec.actions.size, cost.max())
        table[episodes.action] = cost
        return table if np.array_equal(table[episodes.action], cost) else None

    def completed(self, logged: Column) -> Outcome:
        """Unknown outcomes are taken to be missing at random, given features and action."""
        known = self.steps.known
        observed, values = ~np.isnan(logged), np.where(known, np.nan_to_num(logged), 0.0)
        if observed[known].all():
            return Outcome(values, values[known])
        chance = np.clip(self.regress(observed * 1.0).logged, _RAREST_OBSERVATION, 1)
        fitter = self._fitter(self._one_step_basis, self.evenness * observed / chance)
        predicted = OutcomeModel.fit(fitter, values, self._tree_inputs, 0.0, True).logged
        importance = observed / chance
        stand_ins = np.where(known, predicted + importance * (values - predicted), 0.0)
        return Outcome(stand_ins, values[known & observed], importance)


def _unlogged_chances(episodes: Episodes) -> float:
    """The share of rows without a propensity, or without a reward."""
    if episodes.propensity is None:
        return 1.0
    unobserved = False if episodes.observed is None else ~episodes.observed
    return float((np.isnan(episodes.propensity) | unobserved).mean())
