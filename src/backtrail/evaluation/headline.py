"""Which estimator leads a verdict. The choice never looks at the size of the gain."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from backtrail.evaluation import checks
from backtrail.evaluation.checks import Check
from backtrail.evaluation.estimating import PolicyValue
from backtrail.evaluation.estimators import FITTED, MARGINALISED, SEQUENTIAL, WEIGHTED
from backtrail.evaluation.lags import ALL_LAGS, are_long, assigned_once
from backtrail.evaluation.nuisances import Nuisances

_LEVELS_MATTER = 0.05


@dataclass(frozen=True)
class Headline:
    estimator: str
    reason: str
    checks: list[Check] = field(default_factory=list)
    """Those that this estimator must pass."""
    passed_over: list[Check] = field(default_factory=list)
    """Those that only chose between estimators."""
    lags: int | None = None
    """For how many steps the marginalised estimate follows what the features do not show.

    None where it takes them to show everything, since a test found no sign that they do not.
    """

    @property
    def weighting(self) -> str:
        """The estimator whose row weights lie behind it."""
        return MARGINALISED if self.estimator == MARGINALISED else SEQUENTIAL


def choose_headline(
    models: Nuisances, sides: Sequence[PolicyValue], effect_steps: int | None
) -> Headline:
    if models.behaviour.propensity is None:
        return Headline(FITTED, "Nothing else can be computed without propensities.")
    if not models.steps.sequential:
        return Headline(SEQUENTIAL, "Only one decision counts at a time.")
    lags = _lags(models, sides, effect_steps)
    marginal = [
        check
        for side in sides
        for check in (
            checks.markov(side) if effect_steps is None else checks.effects_end(side, effect_steps),
            checks.state_ratio(side),
            checks.q_function(side),
            checks.agreement(side),
        )
    ]
    running = [checks.running_weights(side) for side in sides]
    sound = all(check.passed for check in running)
    if failed := [check for check in marginal if not check.passed]:
        reason = f"The marginalised estimate cannot be trusted. {failed[0].detail}"
        if sound:
            return Headline(SEQUENTIAL, reason, running, marginal)
        return Headline(WEIGHTED, reason, marginal + running)
    if sound and _sequential_is_as_tight(models, sides):
        reason = "It is as precise here as the marginalised estimate, and assumes less."
    elif sound and lags == ALL_LAGS and models.steps.uncovered_share < 0.01:
        reason = "It counts every lasting effect of an action, whether features show it or not."
    elif sound and lags is None and any(s.memory.explained > _LEVELS_MATTER for s in sides):
        reason = "Users differ in ways that the features miss, which this estimate allows."
    else:
        reason = "It pools episodes by their state, which whole-episode weights cannot."
        return Headline(MARGINALISED, reason, marginal, running, lags)
    return Headline(SEQUENTIAL, reason, running, marginal)


def _lags(models: Nuisances, sides: Sequence[PolicyValue], effect_steps: int | None) -> int | None:
    steps = models.steps
    if any(feature.kind == "image" for feature in steps.episodes.spec.features):
        return ALL_LAGS  # The models see too little of an image for anyone's word to help.
    if effect_steps is not None:
        return effect_steps
    if any(assigned_once(steps, side.policy.weights.ratio) for side in sides):
        return None
    return ALL_LAGS if are_long(steps) or any(side.memory.drifts for side in sides) else None


def _sequential_is_as_tight(models: Nuisances, sides: Sequence[PolicyValue]) -> bool:
    """By the weights alone, so that the choice owes nothing to the rewards."""
    sequential, marginalised = (
        sum(float((side.policy.row_weights(name) ** 2).sum()) for side in sides)
        for name in (SEQUENTIAL, MARGINALISED)
    )
    return models.steps.uncovered_share < 0.01 and sequential <= 1.1 * marginalised
