"""What a contender would do in the logged states, in the terms that estimators need."""

from dataclasses import dataclass, replace

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.evaluation.basis import ActionBasis
from backtrail.evaluation.contenders import Contender
from backtrail.policy import Distribution
from backtrail.spec import DiscreteActions, LogError, spell

_DRAWS = 16


@dataclass(frozen=True, eq=False)
class Choices:
    chance: Column
    """Of each row's logged action: a probability, or a density."""
    expected: Column
    """The mean action basis at each observation."""
    smoothed: bool = False
    """Whether `chance` is that of a blurred copy, since the policy's own has too little spread."""


def label_chances(contender: Contender, episodes: Episodes) -> Column:
    """(observations, the log's labels). What is short of 1 went to labels that the log lacks."""
    logged = episodes.spec.actions
    assert isinstance(logged, DiscreteActions)
    place_of = {spell(label): place for place, label in enumerate(logged.labels)}
    chances = np.zeros((episodes.rows + len(episodes.after_rows), logged.size))
    for places, distribution in contender.distributions(episodes):
        if not isinstance(distribution.actions, DiscreteActions):
            raise _mismatch(contender, distribution, episodes)
        for label, column in zip(
            distribution.actions.labels, distribution.probabilities.T, strict=True
        ):
            if spell(label) in place_of:
                chances[places, place_of[spell(label)]] = column
    return chances


def discrete_choices(contender: Contender, episodes: Episodes) -> Choices:
    chances = label_chances(contender, episodes)
    return Choices(chances[np.arange(episodes.rows), episodes.action], chances.astype(np.float32))


def continuous_choices(
    contender: Contender, episodes: Episodes, basis: ActionBasis, bandwidth: Column, seed: int
) -> Choices:
    """A policy narrower than `bandwidth` is blurred to it for its density, but not for its values."""
    rng = np.random.default_rng([seed, 5])
    count = episodes.rows + len(episodes.after_rows)
    chance, smoothed = np.zeros(episodes.rows), False
    expected = np.zeros((count, basis(episodes.action[:1]).shape[1]), np.float32)
    for places, distribution in contender.distributions(episodes):
        size = distribution.actions.size
        if distribution.discrete or not np.isnan(episodes.action[places[0], size:]).all():
            raise _mismatch(contender, distribution, episodes)
        if size > episodes.action.shape[1] or not _same_labels(distribution, episodes):
            raise _mismatch(contender, distribution, episodes)
        fixed = len(distribution.shares) == 1 and not distribution.deviations.any()
        draws = 1 if fixed and not distribution.layout.parts else _DRAWS
        for _ in range(draws):
            action = np.full((len(places), episodes.action.shape[1]), np.nan)
            action[:, :size] = distribution.draw(rng)[0]
            expected[places] += basis(action) / draws
        least = np.maximum(bandwidth[: distribution.means.shape[2]], 1e-12)
        smoothed |= bool((distribution.deviations < least).any())
        blurred = replace(distribution, deviations=np.maximum(distribution.deviations, least))
        rows = places[places < episodes.rows]
        chance[rows] = blurred.take(slice(len(rows))).propensity_of(episodes.action[rows, :size])
    return Choices(np.nan_to_num(chance) * ~_clipped(episodes, basis), expected, smoothed)


def _clipped(episodes: Episodes, basis: ActionBasis) -> Column:
    """Rows piled up at a bound. A density says nothing of them, and a policy's gives them no mass."""
    numbers = episodes.action[:, basis.layout.numbers]
    low, high = np.nanmin(numbers, axis=0), np.nanmax(numbers, axis=0)
    clipped = np.zeros(episodes.rows, bool)
    for entry in np.flatnonzero(high > low):
        # Whole numbers, such as prices, pile up on every value.
        usual = episodes.rows / len(np.unique(numbers[:, entry]))
        for bound in (low[entry], high[entry]):
            at_bound = numbers[:, entry] == bound
            clipped |= at_bound & (at_bound.sum() > 5 * usual)
    return clipped


def _same_labels(distribution: Distribution, episodes: Episodes) -> bool:
    """Whether the discrete parts are numbered alike, as far as the policy knows them."""
    ours, theirs = (getattr(a, "spaces", ()) for a in (distribution.actions, episodes.spec.actions))
    return len(ours) == len(theirs) and all(
        own.kind == other.kind
        and (own.kind != "discrete" or own.labels == other.labels[: own.size])
        for own, other in zip(ours, theirs, strict=True)
    )


def _mismatch(contender: Contender, distribution: Distribution, episodes: Episodes) -> LogError:
    own, logged = distribution.actions, episodes.spec.actions
    return LogError(
        f"The actions of {contender.name} ({own.kind}, size {own.size}) do not match the log's "
        f"({logged.kind}, size {logged.size}). Check --action and --action-kind."
    )
