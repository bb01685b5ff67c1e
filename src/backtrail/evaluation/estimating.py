"""One policy on one log: its weights, and its value by every estimator for each outcome."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation import estimators
from backtrail.evaluation.choices import Choices
from backtrail.evaluation.estimators import FITTED, MARGINALISED, SEQUENTIAL, Values, Weights
from backtrail.evaluation.fitted_q import Backup
from backtrail.evaluation.intervals import Estimate
from backtrail.evaluation.markov import Memory
from backtrail.evaluation.nuisances import Nuisances
from backtrail.evaluation.own_effects import Departures
from backtrail.evaluation.pooling import Pooled, Pooler

LOGGER = "the logging policy"
_RARE = 0.02
_FEWEST_RARE_ROWS = 10
_WORST_OF_LOGGED = 3.0
"""In deviations of own effects: how bad the logged actions may be that a policy singles out."""
_CURVATURE = 0.5
"""The share that may be wrong of what a linear model adds to the value of an action's neighbours."""


@dataclass(frozen=True, eq=False)
class Reweighting:
    """How the log is weighted to speak for a policy. Without usable propensities, it cannot be."""

    models: Nuisances
    name: str
    choices: Choices | None
    """None for the logging policy itself."""
    like: "Reweighting | None" = None
    """A policy whose ridge penalties will do for this one too, which saves choosing them."""
    pooler: Pooler | None = None
    """None unless similar actions can be pooled."""
    pooled: Pooled | None = None
    source: "Reweighting | None" = None
    """The plain weighting that a pooled one was made from."""
    _values: dict[str, Values] = field(default_factory=dict)
    _departures: dict[str, Departures] = field(default_factory=dict)
    _memories: dict[str, Memory] = field(default_factory=dict)

    @property
    def is_logger(self) -> bool:
        return self.choices is None

    @property
    def smoothed(self) -> bool:
        return self.choices is not None and self.choices.smoothed

    @property
    def possible(self) -> bool:
        return self.is_logger or self.models.behaviour.propensity is not None

    @property
    def plain(self) -> "Reweighting":
        return self.source or self

    def pooling(self, own_share: float) -> "Reweighting":
        """With pooled weights, which take this share of each action's own effect from its own rows."""
        if self.choices is None:
            return self
        without, with_own = self._pooled
        rivals = (self.weights.ratio, with_own.ratio)
        pooled = replace(without.towards(with_own, own_share), rivals=rivals)
        return replace(self, pooled=pooled, source=self, _memories={})

    @cached_property
    def _pooled(self) -> tuple[Pooled, Pooled]:
        assert self.pooler is not None and self.choices is not None
        return self.pooler.pool(self.choices)

    @property
    def _flow(self) -> Column:
        """Ratios that are never negative, for the models that take them as weights."""
        if self.pooled is None:
            return self.weights.ratio
        return np.where(self.models.steps.known, self.pooled.smooth, 1.0)

    @cached_property
    def weights(self) -> Weights:
        steps, propensity = self.models.steps, self.models.behaviour.propensity
        if self.choices is None:
            return Weights(steps, np.ones(len(steps)))
        if propensity is None:
            return Weights(steps, np.zeros(len(steps)))
        if self.pooled is not None:
            return Weights(steps, np.where(steps.known, self.pooled.ratio, 1.0))
        return Weights(steps, self.ratio(self.choices.chance, propensity))

    def ratio(self, chance: Column, propensity: Column) -> Column:
        ratio = np.minimum(chance / np.maximum(propensity, 1e-100), 1e100)
        return np.where(self.models.steps.known, ratio, 1.0)

    @cached_property
    def occupancy(self) -> Column:
        """The policy's discounted share of each row's state, over the log's share."""
        models, steps = self.models, self.models.steps
        if not self.possible:
            return np.zeros(len(steps))
        if self.is_logger and (not steps.cut or (models.timed and not steps.uncovered_share)):
            return np.asarray(steps.reach * steps.stand_in)
        if not steps.sequential:
            return steps.balance
        return models.occupancy_fitter.fit(self._flow)

    def row_weights(self, estimator: str) -> Column:
        """What a doubly robust estimator multiplies each row's residual by."""
        steps = self.models.steps
        if estimator == SEQUENTIAL and (steps.sequential or self.pooled is None):
            with np.errstate(invalid="ignore"):
                weights = self.weights.running * steps.reach * steps.stand_in
            return np.asarray(np.nan_to_num(weights, posinf=1e100))
        return np.asarray(self.occupancy * self.weights.ratio)

    @cached_property
    def unlogged(self) -> float:
        """The share of the policy's choices that the logger never makes, as far as the log shows."""
        models, steps, behaviour = self.models, self.models.steps, self.models.behaviour
        if self.choices is None or behaviour.propensity is None:
            return 0.0
        if not models.discrete or not steps.known.any():
            return 0.0
        if self.pooled is not None:
            return self.pooled.outside + self.pooled.passed_over
        chances = self.choices.by_label[: len(steps)]
        away = 1 - chances @ models.is_logged.astype(np.float32)
        if behaviour.chances is not None:
            # A fitted chance is never 0, so it takes rows to show that a small one is real.
            rare = behaviour.chances < min(_RARE, 0.1 / chances.shape[1])
            rare &= behaviour.blank[:, None]
            witnesses = (rare * models.actions * (chances > 0)).sum()
            if witnesses < _FEWEST_RARE_ROWS:
                away = np.maximum(away, (chances * rare).sum(axis=1))
        away = np.where(behaviour.propensity >= 1 - 1e-6, 1 - self.choices.chance, away)
        weight = steps.known * steps.row_weight
        return float(np.average(np.where(away > 1e-5, away, 0.0), weights=weight))

    @cached_property
    def _backup(self) -> Backup:
        assert self.choices is not None
        return self.models.value_fitter.backup(self.choices.expected[:])

    def values(self, outcome: str) -> Values:
        if outcome not in self._values:
            self._values[outcome] = self._fit(outcome)
        return self._values[outcome]

    def departures(self, outcome: str) -> Departures:
        if outcome not in self._departures:
            assert self.pooler is not None
            self._departures[outcome] = self.pooler.departures(self.values(outcome).residual)
        return self._departures[outcome]

    def memory(self, outcome: str) -> Memory:
        if self.is_logger or not self.possible or not self.models.steps.sequential:
            return Memory()
        if outcome not in self._memories:
            test, values = self.models.markov_test, self.values(outcome)
            self._memories[outcome] = test.memory(values, self._flow, self.occupancy)
        return self._memories[outcome]

    def _fit(self, outcome: str) -> Values:
        models, steps = self.models, self.models.steps
        reward = models.outcome(outcome).values
        if self.choices is None:
            return models.logger_values(reward) if steps.cut else Values.zero(steps, reward)
        if not steps.sequential and (table := models.by_label(outcome)) is not None:
            return Values(steps, reward, reward, self.choices.by_label @ table)
        if not steps.sequential:
            return models.model(outcome).values(self.choices)
        if not (models.confounding and models.discrete) or steps.remaining is not None:
            return self._sums_of(reward, outcome)
        # Q is the trees' part of the reward, plus a linear model of all the rest.
        model = models.model(outcome)
        own, onward = model.boost_of_logged, model.boost_of(self.choices)
        rest = self._sums_of(reward - own + steps.discount * onward[steps.following], outcome)
        return Values(steps, reward, rest.q + own, rest.v + onward, rest.penalties)

    def _sums_of(self, reward: Column, outcome: str) -> Values:
        reward = np.where(self.models.steps.known, reward, 0.0)
        penalties = None if self.like is None else self.like.values(outcome).penalties
        return self.models.value_fitter.fit(self._backup, reward, penalties)


@dataclass(frozen=True, eq=False)
class PolicyValue:
    """A policy's value for one outcome."""

    policy: Reweighting
    outcome: str
    values: Values

    @classmethod
    def of(cls, policy: Reweighting, outcome: str) -> "PolicyValue":
        return cls(policy, outcome, policy.values(outcome))

    def terms(self, estimator: str) -> Column:
        """One per episode. Their mean is a doubly robust estimate."""
        return estimators.doubly_robust_terms(self.policy.row_weights(estimator), self.values)

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """Those that can lead a verdict, if they are finite."""
        resampler, start = self.policy.models.resampler, self.values.start
        if not self.policy.possible:
            return {FITTED: resampler.mean(start)}
        with np.errstate(over="ignore", invalid="ignore"):
            found = {name: resampler.mean(self.terms(name)) for name in (SEQUENTIAL, MARGINALISED)}
        marginal = found[MARGINALISED]
        # To first order, refitting Q on a resample moves its value as the marginalised terms move.
        fitted = Estimate(resampler.mean(start).value, marginal.deviations, marginal.units)
        found[FITTED] = marginal if self.policy.is_logger and not self.values.steps.cut else fitted
        return {name: each for name, each in found.items() if np.isfinite(each.value)}

    @cached_property
    def all_estimates(self) -> dict[str, Estimate]:
        if not self.policy.possible:
            return self.estimates
        resampler = self.policy.models.resampler
        weighted = estimators.weighted_estimates(self.policy.weights, self.values, resampler)
        return self.estimates | weighted

    @cached_property
    def room_for_pooling(self) -> float:
        """For one decision: the bias to allow for, where neighbours or the model stand in."""
        if (pooled := self.policy.pooled) is None:
            return 0.0
        found = self.policy.departures(self.outcome)
        logged = pooled.borrowed * _WORST_OF_LOGGED * np.hypot(found.level, found.clear_slopes)
        steps = self.values.steps
        q, weight = self.values.q[steps.known], steps.row_weight[steps.known]
        modelled = np.average(pooled.calibration[steps.known] * (q - q.mean()), weights=weight)
        unmatched = pooled.unmatched * self.values.residual[steps.known].std()
        return float(
            logged + pooled.new_doubt * found.level + unmatched + _CURVATURE * abs(modelled)
        )

    @property
    def error_of_own_slopes(self) -> float:
        """For one decision: the chance error from own slopes that the pooled weights do not measure."""
        if (pooled := self.policy.pooled) is None:
            return 0.0
        found = self.policy.departures(self.outcome)
        slopes = np.hypot(found.other_slopes, pooled.new * found.clear_slopes)
        return float(pooled.concentration * slopes)

    @property
    def memory(self) -> Memory:
        return self.policy.memory(self.outcome)
