"""What a target policy would do in the logged states, in the terms that estimators need."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.evaluation.action_basis import ActionBasis
from backtrail.evaluation.picks import Picks
from backtrail.evaluation.steps import Steps
from backtrail.evaluation.target import TargetPolicy
from backtrail.policy import Distribution
from backtrail.spec import DiscreteActions, LogError, spell

_DRAWS, _KEPT_DRAWS = 16, 2
_NARROWER = 0.35
"""A second bandwidth, as a share of the first."""


@dataclass(frozen=True, eq=False)
class MeanDescriptions:
    """An array of shape (observations, columns) whose rows are worked out when they are asked for."""

    by_label: Any
    values: Column

    def __len__(self) -> int:
        return int(self.by_label.shape[0])

    def __getitem__(self, places: Column | slice) -> Column:
        return np.asarray(self.by_label[places] @ self.values)


@dataclass(frozen=True, eq=False)
class Choices:
    chance: Column
    """Of each row's logged action: a probability, or a density."""
    expected: "Column | MeanDescriptions"
    """The mean action basis at each observation."""
    smoothed: bool = False
    """Whether `chance` is that of a blurred copy, since the policy's own has too little spread."""
    draws: Column | None = None
    """Of continuous actions: (a few, observations, the action's entries)."""
    sharper: Column | None = None
    """`chance` at a narrower bandwidth."""
    by_label: Any = None
    """(observations, labels): the chances. Over many labels they are sparse, as `Picks` keeps them.

    What a row is short of 1 went to labels that the log lacks.
    """
    target: TargetPolicy | None = None

    def stages(self, steps: Steps) -> Column:
        """For each row, which of the target's policies acts there."""
        if self.target is None or self.target.acting is None:
            return np.zeros(len(steps), int)
        return np.asarray(self.target.acting[steps.logged.episode_of_row])


def discrete_choices(policy: TargetPolicy, steps: Steps, basis: ActionBasis) -> Choices:
    episodes, logged = steps.logged, steps.logged.spec.actions
    assert isinstance(logged, DiscreteActions)
    place_of = {spell(label): place for place, label in enumerate(logged.labels)}
    picks = Picks(episodes, is_sparse=basis.descriptions is not None, seed=steps.seed)
    actions, columns = None, np.zeros(0, int)
    for places, distribution in policy.distributions(episodes):
        if not isinstance(distribution.actions, DiscreteActions):
            raise _mismatch(policy, distribution, episodes)
        if distribution.actions is not actions:
            actions = distribution.actions
            columns = np.array([place_of.get(spell(label), -1) for label in actions.labels])
        picks.add(places, distribution, columns)
    by_label = picks.by_label()[: len(steps.observation_rows)]
    return replace(label_choices(by_label, steps, basis), chance=picks.chance, target=policy)


def label_choices(by_label: Any, steps: Steps, basis: ActionBasis) -> Choices:
    """From a dense or sparse matrix of chances, with a row for each observation."""
    chance = by_label[np.arange(len(steps)), steps.episodes.action].astype(float)
    by_label = by_label.astype(np.float32, copy=False)
    if basis.descriptions is not None:
        expected = MeanDescriptions(by_label, basis.descriptions.values)
        return Choices(chance, expected, by_label=by_label)
    by_label = by_label if isinstance(by_label, np.ndarray) else by_label.toarray()
    return Choices(chance, by_label, by_label=by_label)


def continuous_choices(
    policy: TargetPolicy, steps: Steps, basis: ActionBasis, bandwidth: Column
) -> Choices:
    """A policy narrower than `bandwidth` is blurred to it for its density, but not for its values."""
    rng, episodes = np.random.default_rng([steps.seed, 5]), steps.logged
    count, entries = episodes.rows + len(episodes.after_rows), episodes.action.shape[1]
    chances, smoothed = np.zeros((2, episodes.rows)), False
    expected = np.zeros((count, basis(episodes.action[:1]).shape[1]), np.float32)
    kept = np.full((_KEPT_DRAWS, count, entries), np.nan)
    for places, distribution in policy.distributions(episodes):
        size = distribution.actions.size
        if distribution.discrete or not np.isnan(episodes.action[places[0], size:]).all():
            raise _mismatch(policy, distribution, episodes)
        if size > entries or not _same_labels(distribution, episodes):
            raise _mismatch(policy, distribution, episodes)
        fixed = len(distribution.shares) == 1 and not distribution.deviations.any()
        draws = 1 if fixed and not distribution.layout.parts else _DRAWS
        for number in range(draws):
            action = np.full((len(places), entries), np.nan)
            action[:, :size] = distribution.draw(rng)[0]
            expected[places] += basis(action) / draws
            kept[number:, places] = action
        least = np.maximum(bandwidth[: distribution.means.shape[2]], 1e-12)
        smoothed |= bool((distribution.deviations < least).any())
        rows = places[places < episodes.rows]
        at_rows, logged = distribution.take(slice(len(rows))), episodes.action[rows, :size]
        for chance, share in zip(chances, (1, _NARROWER), strict=True):
            # With several entries, the volume under the kernel shrinks by this share.
            deviations = np.maximum(at_rows.deviations, least * share ** (1 / max(len(least), 1)))
            chance[rows] = replace(at_rows, deviations=deviations).propensity_of(logged)
    chance, sharper = np.nan_to_num(chances) * ~_clipped(episodes, basis)
    used = len(steps.observation_rows)
    return Choices(chance, expected[:used], smoothed, kept[:, :used], sharper)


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


def _mismatch(policy: TargetPolicy, distribution: Distribution, episodes: Episodes) -> LogError:
    own, logged = distribution.actions, episodes.spec.actions
    return LogError(
        f"The actions of {policy.name} ({own.kind}, size {own.size}) do not match the log's "
        f"({logged.kind}, size {logged.size}). Check --action and --action-kind."
    )
