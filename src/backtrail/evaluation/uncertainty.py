"""The error of a value or a difference: sampling noise, and room for what the models may miss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.choices import Choices
from backtrail.evaluation.estimating import PolicyValue, Reweighting
from backtrail.evaluation.estimators import FITTED, MARGINALISED, SEQUENTIAL
from backtrail.evaluation.headline import Headline
from backtrail.evaluation.intervals import NORMAL, Estimate, Spread, cautious
from backtrail.evaluation.lags import ALL_LAGS, compounded_effects, lagged_effects
from backtrail.evaluation.nuisances import REWARD, Nuisances
from backtrail.evaluation.rare import allowing_for_rare_events
from backtrail.evaluation.terms import Terms

_MODEL_ALLOWANCE = 1.1
"""On the marginalised estimate's error: resampling cannot see the product of Q's and the ratio's."""
_CLEAR = 2.5
"""Standard errors by which two estimates must differ for the one that assumes less to be heard."""
_LEFT_BY_TREES = 0.05
_MOST_COMPOUNDED = 6

Change = Callable[[Reweighting, Choices], Column | float]


@dataclass(frozen=True, eq=False)
class Contrast:
    """One policy's value, or a sum of values with signs."""

    signed: tuple[tuple[int, PolicyValue], ...]
    headline: Headline

    @property
    def models(self) -> Nuisances:
        return self.signed[0][1].policy.models

    @cached_property
    def estimator(self) -> str:
        name, sides = self.headline.estimator, [side for _, side in self.signed]
        if all(side.policy.is_logger for side in sides) and not self.models.steps.cut:
            return SEQUENTIAL
        found = all(name in side.estimates or name in side.all_estimates for side in sides)
        return name if found else FITTED

    @cached_property
    def row_weights(self) -> Column:
        """What multiplies each row's residual, or its reward where the sides' models are alike."""
        weighting = self.headline.weighting
        return self._sum(lambda side: side.policy.row_weights(weighting))

    @cached_property
    def _plain(self) -> Column:
        if self.estimator in (SEQUENTIAL, MARGINALISED):
            return self._sum(lambda side: side.terms(self.estimator)) + self._blank_propensities
        return self._sum(lambda side: side.values.start)

    @cached_property
    def _lagged(self) -> Column | None:
        """The terms with the lasting effects of actions added, where the headline asks for them."""
        lags = self.headline.lags
        if self.estimator != MARGINALISED or not lags:
            return None
        return np.asarray(self._plain + self._sum(lambda side: lagged_effects(side, lags)))

    def terms(self, spread: Spread) -> Terms:
        terms = Terms.of(self.models.steps, self._plain if self._lagged is None else self._lagged)
        return terms.matching(spread)

    @cached_property
    def spread(self) -> Spread:
        if self.estimator not in (SEQUENTIAL, MARGINALISED):
            first, *others = (side.all_estimates[self.estimator] for _, side in self.signed)
            return (first - others[0] if others else first).spread()
        spread = self._noise(self._plain)
        if self.estimator == MARGINALISED:
            spread = self._with_lasting_effects(
                replace(spread, error=_MODEL_ALLOWANCE * spread.error)
            )
        room = max(self._guessed(side) for _, side in self.signed)
        room += self._pooling_room
        slopes = (x.error_of_own_slopes * _decisions(x) for _, x in self.signed if x.policy.pooled)
        spread = replace(spread, error=math.hypot(spread.error, *slopes))
        if self._less_pooled is not None:
            spread = replace(spread, rival=replace(self._less_pooled, rival=spread.rival))
        shifts = [0.0, -self._mean(self._blank_propensities).value, self._narrower_kernel()]
        shifts.append(-sum(sign * self._confounding_left(side) for sign, side in self.signed))
        return spread.widened(room - min(shifts), room + max(shifts))

    def _sum(self, part: Callable[[PolicyValue], Column]) -> Column:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(np.sum([sign * part(side) for sign, side in self.signed], axis=0))

    def _mean(self, terms: Column) -> Estimate:
        return self.models.resampler.mean(terms)

    def _noise(self, terms: Column) -> Spread:
        steps, first = self.models.steps, self.signed[0][1]
        if all(side.policy.is_logger for _, side in self.signed) and not steps.cut:
            return self._mean(terms).spread()
        weights = self.row_weights[steps.known] / len(steps.episodes)
        # Sampling weights often go by the outcome, so they belong with it.
        residuals = (first.values.residual * steps.row_weight)[steps.known]
        spread, is_reward = cautious(self._mean(terms)), first.outcome == REWARD
        return allowing_for_rare_events(spread, weights, residuals, is_reward)

    def _with_lasting_effects(self, spread: Spread) -> Spread:
        lags = self.headline.lags
        if self._lagged is None:
            return spread if lags == 0 else self._with_suspected_effects(spread)
        assert lags is not None
        lagged = cautious(self._mean(self._lagged))
        lagged = replace(lagged, error=max(lagged.error, spread.error))
        if lags == ALL_LAGS:
            is_clear = self._mean(self._lagged - self._plain).surprise() > _CLEAR
            return replace(lagged, rival=spread) if is_clear else replace(spread, rival=lagged)
        few = min(lags, _MOST_COMPOUNDED)
        excess = self._sum(lambda side: compounded_effects(side, few) - lagged_effects(side, few))
        if self._mean(excess).surprise() > _CLEAR:
            return replace(lagged, rival=cautious(self._mean(self._lagged + excess)))
        return lagged

    def _with_suspected_effects(self, spread: Spread) -> Spread:
        suspects = [(sign, side.memory) for sign, side in self.signed if side.memory.suspect]
        if not suspects:
            return spread
        rival = replace(
            spread,
            value=spread.value + sum(sign * memory.bias for sign, memory in suspects),
            error=math.hypot(spread.error, *(memory.error for _, memory in suspects)),
        )
        return replace(spread, rival=rival)

    @property
    def is_disputed(self) -> bool:
        return self._less_pooled is not None

    @cached_property
    def _less_pooled(self) -> Spread | None:
        """An estimate that assumes less than the pooled one, if one clearly disagrees with it."""
        if all(side.policy.pooled is None for _, side in self.signed):
            return None
        steps, residual = self.models.steps, self.signed[0][1].values.residual
        # Where the policy's action was never logged, the plain estimate is the model's guess.
        guessed = sum(self._guessed(replace(x, policy=x.policy.plain)) for _, x in self.signed)
        for place, (room, errors) in enumerate([(guessed, _CLEAR), (0.0, NORMAL)]):
            change = partial(_towards_rival, place)
            moves, weights = self._reweighted(change), self._sum(partial(_weighted, change=change))
            # A few matching rows may agree by chance, so the noise of all rows is a floor.
            floor = residual[steps.known].std() * np.linalg.norm(weights) / len(steps.episodes)
            gap = self._mean(moves)
            if abs(gap.value) > room + max(errors * gap.error, errors * floor, self._pooling_room):
                return cautious(self._mean(self._plain + moves))
        return None

    @cached_property
    def _pooling_room(self) -> float:
        return sum(x.room_for_pooling * _decisions(x) for _, x in self.signed if x.policy.pooled)

    def _guessed(self, side: PolicyValue) -> float:
        """Room for actions that only the model values, for smoothing, and for rounding."""
        steps, policy = self.models.steps, side.policy
        if not steps.known.any() or (policy.is_logger and not steps.cut):
            return 0.0
        reward, residual = side.values.reward[steps.known], side.values.residual[steps.known]
        guessed = policy.unlogged + 0.002 * policy.smoothed
        if not steps.sequential and self.models.by_label(side.outcome) is not None:
            guessed = 0.0
        rounding = 1e-9 * np.abs(reward).max() + 1e-6 * steps.sequential * abs(reward.mean())
        return float(_decisions(side) * (guessed * (reward.std() + residual.std()) + rounding))

    def _confounding_left(self, side: PolicyValue) -> float:
        """Trees, many columns and small groups adjust for most of a confounder, but not for all."""
        models, steps, choices = self.models, self.models.steps, side.policy.choices
        if (
            choices is None
            or steps.sequential
            or not models.confounding
            or not choices.chance.any()
        ):
            return 0.0
        if models.by_label(side.outcome) is not None:
            return 0.0
        value, weight = side.values.v[: len(steps)], steps.row_weight
        # How much better off the rows that followed the policy were to begin with.
        head_start = np.average(value, weights=weight * choices.chance)
        head_start -= np.average(value, weights=weight)
        share = models.ranked.strong / max(len(steps.fit_rows), 1)
        if models.behaviour.needed_trees or models.model(side.outcome).trees is not None:
            share += _LEFT_BY_TREES
        bias = min(share, 1) * head_start
        if models.discrete and side.outcome == REWARD and len(steps.fit_rows):
            bias += choices.expected[:].mean(axis=0) @ models.small_group_bias
        return float(models.behaviour.blank.mean() * bias)

    def _reweighted(self, change: Change) -> Column:
        """How far each term moves if each row's probability ratio changes by this much."""
        by_episode = self.models.steps.by_episode
        return self._sum(lambda side: by_episode(_weighted(side, change) * side.values.residual))

    @cached_property
    def _blank_propensities(self) -> Column:
        """Estimated propensities err on the rows that lack one as they would on those that have."""
        behaviour, nothing = self.models.behaviour, np.zeros(len(self.models.steps.episodes))
        if behaviour.fitted is None or behaviour.blank.all():
            return nothing
        fitted, blank = behaviour.fitted, float(behaviour.blank.mean())
        logged = np.where(self.models.steps.known, np.asarray(behaviour.propensity), fitted)

        def error(policy: Reweighting, choices: Choices) -> Column:
            return np.asarray(policy.weights.ratio * (1 - logged / np.maximum(fitted, 1e-100)))

        errors = self._reweighted(error)
        return errors * blank / (1 - blank) if self._mean(errors).surprise() > 2 else nothing

    def _narrower_kernel(self) -> float:
        """A continuous policy is blurred to be weighted. This is what less blur would change."""

        def change(policy: Reweighting, choices: Choices) -> Column | float:
            propensity = self.models.behaviour.propensity
            if choices.sharper is None or propensity is None:
                return 0.0
            return policy.ratio(choices.sharper, propensity) - policy.weights.ratio

        return self._mean(self._reweighted(change)).value


def _decisions(side: PolicyValue) -> float:
    """The discounted number in an episode."""
    steps = side.values.steps
    return float(np.abs(side.policy.occupancy) @ steps.row_weight / len(steps.episodes))


def _weighted(side: PolicyValue, change: Change) -> Column:
    policy = side.policy
    by = 0.0 if policy.choices is None else change(policy, policy.choices)
    return np.asarray(by * policy.occupancy)


def _towards_rival(place: int, policy: Reweighting, choices: Choices) -> Column | float:
    if policy.pooled is None:
        return 0.0
    return np.asarray(policy.pooled.rivals[place] - policy.pooled.ratio)
