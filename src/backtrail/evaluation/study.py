"""One log, with all that does not depend on the policy fitted once; and each side's estimates on it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from backtrail.episodes import Column
from backtrail.evaluation import estimators
from backtrail.evaluation.basis import (
    ActionBasis,
    StateBasis,
    column_limit,
    history_columns,
    state_basis,
)
from backtrail.evaluation.behaviour import Behaviour, action_noise, behaviour_of
from backtrail.evaluation.choices import Choices, continuous_choices, discrete_choices
from backtrail.evaluation.columns import ranked_columns
from backtrail.evaluation.contenders import Contender
from backtrail.evaluation.estimators import FITTED, MARGINALISED, SEQUENTIAL, Values, Weights
from backtrail.evaluation.fitted_q import Executor, ValueFitter, one_by_one
from backtrail.evaluation.intervals import Estimate, Resampler
from backtrail.evaluation.markov import Memory, memory_of, step_matters
from backtrail.evaluation.occupancy import OccupancyFitter
from backtrail.evaluation.steps import Steps

LOGGER = "the logging policy"


def one_thread() -> Any:
    """A context for the many small solves, which threads slow severalfold on a busy machine."""
    return threadpool_limits(1, "blas")


@dataclass(frozen=True, eq=False)
class Side:
    """A policy as the log shows it. Without usable propensities it has only fitted values."""

    name: str
    values: Values
    weights: Weights
    occupancy: Column
    estimates: dict[str, Estimate]
    is_logger: bool = False
    smoothed: bool = False
    unlogged: float = 0.0
    """The share of its choices that the logger is known never to make."""
    memory: Memory = field(default_factory=Memory)

    def row_weights(self, estimator: str) -> Column:
        """What a doubly robust estimator multiplies each row's residual by."""
        steps = self.values.steps
        if estimator == SEQUENTIAL:
            with np.errstate(invalid="ignore"):
                weights = self.weights.running * steps.reach * steps.stand_in
            return np.asarray(np.nan_to_num(weights, posinf=1e100))
        return np.asarray(self.occupancy * self.weights.ratio)


class Study:
    """`with_history` adds summaries of earlier rows to the state, for policies with memory."""

    def __init__(
        self, steps: Steps, with_history: bool = False, executor: Executor | None = None
    ) -> None:
        self.steps, self.executor = steps, executor or one_by_one
        self.resampler = Resampler(steps)
        self.action_basis = ActionBasis(steps.episodes)
        self.actions = self.action_basis(steps.episodes.action)
        self.ranked = ranked_columns(steps, self.actions, column_limit(steps))
        self.history = None
        if with_history and steps.sequential:
            self.history = history_columns(steps, self.ranked, self.actions)
        # Where episodes run to their end, each step is treated apart, which assumes less. Where
        # they are cut, steps must pool to say anything of the tail, unless the step itself matters.
        self.timed = steps.remaining is None and steps.uncovered_share < 0.01
        self.basis: StateBasis = state_basis(steps, self.ranked, self.timed, self.history)
        if not self.timed and step_matters(self._logger_values()):
            self.timed = True
            self.basis = state_basis(steps, self.ranked, True, self.history)
        self.behaviour: Behaviour = behaviour_of(steps, self.basis)

    @property
    def discrete(self) -> bool:
        return self.steps.episodes.spec.actions.kind == "discrete"

    def _logger_values(self) -> Values:
        steps = self.steps
        none = np.zeros((len(steps.observation_rows), 0), np.float32)
        return ValueFitter(steps, self.basis, none, steps.balance, self.executor).fit(none)

    @cached_property
    def evenness(self) -> Column:
        """Weights under which each action's rows look like all rows.

        They keep Q free of whatever the logger saw and the log lacks, so far as propensities show it.
        """
        steps, propensity = self.steps, self.behaviour.propensity
        if propensity is None:
            return steps.balance
        inverse = np.where(steps.known, 1 / np.maximum(propensity, 1e-100), 0.0)
        if not self.discrete:
            typical = np.median(inverse[steps.known]) if steps.known.any() else 1.0
            return np.asarray(steps.balance * np.minimum(inverse / typical, 4))
        action = steps.episodes.action
        counts = np.maximum(np.bincount(action, steps.known), 1)
        mean = np.maximum(np.bincount(action, inverse) / counts, 1)
        cap = np.clip(np.sqrt(counts) / 2, 2, 10)
        return np.asarray(steps.balance * np.minimum(inverse / mean[action], cap[action]))

    @cached_property
    def _value_fitter(self) -> ValueFitter:
        return ValueFitter(self.steps, self.basis, self.actions, self.evenness, self.executor)

    @cached_property
    def _occupancy_fitter(self) -> OccupancyFitter:
        return OccupancyFitter(self.steps, self.basis, self.timed)

    @cached_property
    def _bandwidth(self) -> Column:
        """A share of the logger's own noise, which shrinks as rows grow."""
        noise = action_noise(self.steps, self.basis)[1]
        return np.asarray(noise * max(len(self.steps.fit_rows), 1) ** (-1 / (4 + len(noise))))

    @cached_property
    def logger(self) -> Side:
        """The logged returns, with the same kind of fitted tail as a policy gets."""
        steps, ratio = self.steps, np.ones(len(self.steps))
        values, occupancy = Values.zero(steps), steps.reach * steps.stand_in
        if steps.cut:
            values = self._logger_values()
            occupancy = (
                occupancy if self.timed and not steps.uncovered_share else self._visits(ratio)
            )
        weights = Weights(steps, ratio)
        estimates = self._estimates(weights, values, occupancy)
        if not steps.cut:
            estimates[FITTED] = estimates[MARGINALISED]
        return Side(LOGGER, values, weights, occupancy, estimates, is_logger=True)

    def side(self, contender: Contender) -> Side:
        steps, propensity = self.steps, self.behaviour.propensity
        choices = self._choices(contender)
        values = self._value_fitter.fit(choices.expected)
        if propensity is None:
            nothing = np.zeros(len(steps))
            estimates = {FITTED: self.resampler.mean(values.start)}
            return Side(contender.name, values, Weights(steps, nothing), nothing, estimates)
        ratio = np.minimum(choices.chance / np.maximum(propensity, 1e-100), 1e100)
        weights = Weights(steps, np.where(steps.known, ratio, 1.0))
        occupancy, memory = self._visits(weights.ratio), Memory()
        if steps.sequential:
            memory = memory_of(
                values,
                self.basis,
                self.ranked.values,
                self.actions,
                weights.ratio,
                occupancy,
                self.evenness,
                self.timed,
            )
        return Side(
            contender.name,
            values,
            weights,
            occupancy,
            self._estimates(weights, values, occupancy),
            smoothed=choices.smoothed,
            unlogged=self._unlogged(choices),
            memory=memory,
        )

    def _choices(self, contender: Contender) -> Choices:
        episodes = self.steps.episodes
        if self.discrete:
            return discrete_choices(contender, episodes)
        basis, seed = self.action_basis, self.steps.seed
        return continuous_choices(contender, episodes, basis, self._bandwidth, seed)

    def _visits(self, ratio: Column) -> Column:
        return self._occupancy_fitter.fit(ratio) if self.steps.sequential else self.steps.balance

    def _estimates(
        self, weights: Weights, values: Values, occupancy: Column
    ) -> dict[str, Estimate]:
        found = estimators.weighted_estimates(weights, values, self.resampler)
        marginal = self.resampler.mean(
            estimators.marginalised_terms(occupancy, weights.ratio, values)
        )
        # To first order, refitting Q on a resample moves its value as the marginalised terms move.
        fitted = Estimate(float(values.start.mean()), marginal.deviations, marginal.units)
        return found | {FITTED: fitted, MARGINALISED: marginal}

    def _unlogged(self, choices: Choices) -> float:
        """Mass on labels that no row has, and on others than the one that a logger was sure of."""
        steps, propensity = self.steps, self.behaviour.propensity
        if not self.discrete or propensity is None or not steps.known.any():
            return 0.0
        taken = self.actions[steps.known].any(axis=0)
        away = 1 - choices.expected[: len(steps)] @ taken.astype(np.float32)
        away = np.where(propensity >= 1 - 1e-6, 1 - choices.chance, away)
        return float(np.where(away > 1e-5, away, 0.0)[steps.known].mean())
