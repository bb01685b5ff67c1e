"""How much of the log speaks for a policy: effective sample sizes, overall and by step."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.estimating import PolicyValue, Reweighting
from backtrail.evaluation.estimators import MARGINALISED, Weights
from backtrail.evaluation.intervals import effective_size

ENOUGH = 20
"""The smallest effective sample size that an interval may rest on."""
MOST_TOP_SHARE = 5.01 / ENOUGH
_SHOWN_STEPS = 60


@dataclass(frozen=True, eq=False)
class StepWeights:
    """The running weights, by step."""

    rows: Column
    effective: Column
    mean: Column
    """Over all episodes, a finished one keeping its last weight. It should stay near 1."""
    largest_share: Column

    @classmethod
    def of(cls, weights: Weights) -> "StepWeights":
        steps, episodes = weights.steps, weights.steps.episodes
        scaled = weights.scaled * steps.known
        total, largest = steps.by_step(scaled), np.zeros(len(weights.step_peaks))
        np.maximum.at(largest, episodes.step, scaled)
        everyone = weights.normalisers(np.zeros(len(episodes), int), 1)[0]
        with np.errstate(over="ignore", invalid="ignore"):
            mean = everyone / len(episodes) * np.exp(weights.step_peaks)
        effective = total**2 / np.maximum(steps.by_step(scaled**2), 1e-300)
        return cls(steps.by_step(steps.known), effective, mean, largest / np.maximum(total, 1e-300))


def weights_last(policy: Reweighting) -> bool:
    """Whether the running weights stay sound over the steps that carry the value."""
    if policy.pooled is not None:
        return False  # They are no ratios of probabilities, so their products mean nothing.
    steps, by_step = policy.models.steps, StepWeights.of(policy.weights)
    mass = steps.by_step(steps.reach * steps.stand_in)
    if not mass.any():
        return False
    thin = by_step.effective < ENOUGH
    discount = mass / np.maximum(by_step.rows, 1)
    adrift = ~((by_step.mean > 0.7) & (by_step.mean < 1.4)) & (discount > 0.05)
    return bool(mass[thin].sum() <= 0.05 * mass.sum() and not adrift.any())


def evidence(side: PolicyValue, estimator: str) -> Column:
    """How much each row counts: by its chances, its sampling weight, and its being observed."""
    models = side.policy.models
    weights = np.abs(side.policy.row_weights(estimator)) * models.steps.row_weight
    if side.policy.pooled is not None:  # Negative weights add noise, and no evidence.
        weights *= np.sign(side.policy.weights.ratio)
    observed = models.outcome(side.outcome).importance
    return np.asarray(weights if observed is None else weights * observed)


def top_share(weights: Column) -> float:
    """The share of the five largest."""
    return float(np.sort(weights)[-5:].sum() / max(weights.sum(), 1e-300))


def effective_rows(side: PolicyValue, estimator: str) -> float:
    """The effective number of decisions behind an estimator. A few users cannot supply many."""
    steps, weights = side.values.steps, evidence(side, estimator)
    by_user = effective_size(np.bincount(steps.unit, steps.by_episode(weights)))
    return min(effective_size(weights), by_user * len(steps) / steps.units)


def step_table(policy: Reweighting) -> list[dict[str, Any]]:
    steps, by_step = policy.models.steps, StepWeights.of(policy.weights)
    marginal = np.abs(policy.row_weights(MARGINALISED))
    pooled = steps.by_step(marginal) ** 2 / np.maximum(steps.by_step(marginal**2), 1e-300)
    shared = steps.by_step(np.minimum(policy.weights.ratio, 1) * steps.known)
    reached = np.flatnonzero(by_step.rows)
    shown = np.linspace(0, len(reached) - 1, min(len(reached), _SHOWN_STEPS)).round().astype(int)
    return [
        {
            "step": step + 1,
            "episodes": int(by_step.rows[step]),
            "effective_sample_size": by_step.effective[step],
            "mean_weight": by_step.mean[step],
            "largest_share": by_step.largest_share[step],
            "overlap": shared[step] / by_step.rows[step],
            "marginal_effective_sample_size": pooled[step],
        }
        for step in reached[shown].tolist()
    ]
