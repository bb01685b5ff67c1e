"""What an acting rule gives: a distribution over actions for each of some rows."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.spec import Actions, CompositeActions, ContinuousActions

FEW_LABELS = 64
_NONE = np.zeros((0, 0, 0))
_PER_ROW = ("chances", "means", "deviations", "part_probabilities")


@dataclass(frozen=True)
class Layout:
    """Where the labels and numbers of a continuous or composite action lie."""

    parts: tuple[tuple[int, slice], ...]
    """For each discrete part: its place in the action, and its labels' places among the scores."""
    numbers: Column
    """The places of the continuous entries in the action."""
    low: Column
    high: Column

    @cached_property
    def middle(self) -> Column:
        return np.asarray((self.low + self.high) / 2)

    @cached_property
    def half(self) -> Column:
        """Half of each range, which is the unit of the scale -1..1."""
        return np.asarray((self.high - self.low) / 2)

    @classmethod
    def of(cls, actions: Actions) -> "Layout":
        parts: list[tuple[int, slice]] = []
        numbers: list[int] = []
        low: list[float] = []
        high: list[float] = []
        for space in actions.spaces if isinstance(actions, CompositeActions) else (actions,):
            place, start = len(parts) + len(numbers), parts[-1][1].stop if parts else 0
            if isinstance(space, ContinuousActions):
                numbers += range(place, place + space.size)
                low += space.low
                high += space.high
            else:
                parts.append((place, slice(start, start + space.size)))
        return cls(tuple(parts), np.array(numbers, np.intp), np.array(low), np.array(high))


@dataclass(eq=False, slots=True)
class Distribution:
    """Discrete actions have `probabilities`. Others are a mixture, weighted by `shares`.

    In each component of that mixture, every number is a normal variable cut off at the action's
    bounds, or a constant where its deviation is zero. All are in the log's units.
    """

    actions: Actions
    layout: Layout
    chances: Column
    """Discrete: (rows, labels), unless there is a `choice`. Read `probabilities`."""
    shares: Column
    """(components,)"""
    means: Column
    """(rows, components, continuous entries), before the cut."""
    deviations: Column
    part_probabilities: Column
    """Composite: (rows, components, the labels of all discrete parts)."""
    choice: Column | None = None
    """Each row's label, where the rule leaves nothing to chance."""

    @classmethod
    def over_labels(cls, actions: Actions, layout: Layout, probabilities: Column) -> "Distribution":
        return cls(actions, layout, probabilities, _NONE, _NONE, _NONE, _NONE)

    @classmethod
    def all_on(cls, actions: Actions, layout: Layout, choice: Column) -> "Distribution":
        return cls(actions, layout, _NONE, _NONE, _NONE, _NONE, _NONE, choice)

    @property
    def probabilities(self) -> Column:
        """Discrete: (rows, labels). Where there is a `choice`, that is far cheaper to use."""
        return self.chances if self.choice is None else one_hot(self.choice, self.actions.size)

    @classmethod
    def join(cls, parts: Sequence["Distribution"]) -> "Distribution":
        """The rows of several distributions of one policy, in turn."""
        if len(parts) == 1:
            return parts[0]
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(p, name) for p in parts]) for name in _PER_ROW
        }
        choices = [part.choice for part in parts if part.choice is not None]
        choice = np.concatenate(choices) if len(choices) == len(parts) else None
        return replace(parts[0], choice=choice, **joined)

    @property
    def discrete(self) -> bool:
        return self.actions.kind == "discrete"

    def __len__(self) -> int:
        if self.choice is not None:
            return len(self.choice)
        return len(self.chances if self.discrete else self.means)

    def take(self, rows: Column | slice) -> "Distribution":
        used = {name: getattr(self, name) for name in _PER_ROW}
        choice = None if self.choice is None else self.choice[rows]
        return replace(
            self, choice=choice, **{k: v[rows] if len(v) else v for k, v in used.items()}
        )

    @property
    def deterministic(self) -> bool:
        """Whether some continuous action has a probability of its own, so that no density exists."""
        spread = self.deviations[..., self.layout.high > self.layout.low]
        return not self.discrete and not spread.all()

    def draw(self, rng: np.random.Generator) -> tuple[Column, Column]:
        """An action for each row, as an `Episodes` column holds it, and its propensity."""
        if self.choice is not None:
            return self.choice.astype(np.int32), np.ones(len(self.choice))
        if self.discrete:
            action = _choose(self.chances, rng)
            if len(action) == 1:
                return action, self.chances[0].take(action)
            return action, self.chances[np.arange(len(action)), action]
        rows, layout = len(self), self.layout
        chosen: tuple[Column | slice, Column | int] = (slice(None), 0)
        if len(self.shares) > 1:
            shares = np.broadcast_to(self.shares, (rows, len(self.shares)))
            chosen = (np.arange(rows), _choose(shares, rng))
        numbers, deviations = self.means[chosen], self.deviations[chosen]
        if noisy := deviations.any():
            numbers = _draw_within(numbers, deviations, layout.low, layout.high, rng)
        action = np.empty((rows, len(layout.parts) + len(layout.numbers)))
        action[:, layout.numbers] = numbers
        for place, labels in layout.parts:
            action[:, place] = _choose(self.part_probabilities[chosen][:, labels], rng)
        if noisy or layout.parts:
            return action, self.propensity_of(action)
        return action, np.full(rows, np.nan)

    def propensity_of(self, action: Column) -> Column:
        """The probability of each row's action, or its density. NaN where there is no density."""
        if self.choice is not None:
            return np.asarray(action == self.choice, float)
        if self.discrete:
            known = (action >= 0) & (action < self.chances.shape[1])
            chance = self.chances[np.arange(len(action)), np.where(known, action, 0)]
            return np.where(known, chance, 0.0)
        if self.deterministic:
            return np.full(len(self), np.nan)
        layout = self.layout
        wide = layout.high > layout.low
        density = _density_within(
            action[:, None, layout.numbers[wide]],
            self.means[..., wide],
            self.deviations[..., wide],
            layout.low[wide],
            layout.high[wide],
        ).prod(axis=-1)
        for place, labels in layout.parts:
            taken = action[:, place, None] == np.arange(labels.stop - labels.start)
            density *= (self.part_probabilities[..., labels] * taken[:, None]).sum(axis=-1)
        return np.asarray(density @ self.shares)


def one_hot(choice: Column, labels: int) -> Column:
    chances = np.zeros((len(choice), labels))
    chances[(0, choice.item()) if len(choice) == 1 else (np.arange(len(choice)), choice)] = 1
    return chances


def choose_one(chances: list[float], rng: np.random.Generator) -> int:
    """The same draw as `_choose` makes, and quicker for `FEW_LABELS`."""
    sums = list(accumulate(chances))
    return bisect_right(sums, rng.random() * sums[-1], hi=len(sums) - 1)


def _choose(probabilities: Column, rng: np.random.Generator) -> Column:
    """One position per row. One with probability zero is never chosen, whatever the rounding."""
    if probabilities.size == probabilities.shape[1] <= FEW_LABELS:
        return np.array([choose_one(probabilities.tolist()[0], rng)], np.int32)
    cumulative = np.add.accumulate(probabilities, axis=1)
    threshold = rng.random((len(cumulative), 1)) * cumulative[:, -1:]
    return np.asarray((cumulative > threshold).argmax(axis=1), np.int32)


def _draw_within(
    mean: Column, deviation: Column, low: Column, high: Column, rng: np.random.Generator
) -> Column:
    from scipy.special import ndtr, ndtri

    spread = np.where(deviation > 0, deviation, 1)
    below, above = ndtr((low - mean) / spread), ndtr((high - mean) / spread)
    quantile = below + rng.random(mean.shape) * (above - below)
    noise = np.where(deviation > 0, spread * ndtri(quantile), 0)
    return np.asarray(np.clip(mean + noise, low, high))


def _density_within(
    value: Column, mean: Column, deviation: Column, low: Column, high: Column
) -> Column:
    from scipy.special import ndtr

    inside = ndtr((high - mean) / deviation) - ndtr((low - mean) / deviation)
    normal = np.exp(-0.5 * ((value - mean) / deviation) ** 2) / (deviation * np.sqrt(2 * np.pi))
    return np.where((value >= low) & (value <= high), normal / inside, 0.0)
