"""The acting rule: from what the scorers output to a distribution over actions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.policy.distribution import FEW_LABELS, Distribution, Layout, choose_one, one_hot
from backtrail.policy.scorer import NEVER, Arrays, namespace
from backtrail.spec import Actions

_PLAUSIBLE, _RARE, _EVEN = 0.5, 0.25, 0.25
"""How exploration over a catalogue is divided."""
_SHARPNESS = 2.0
"""Where scores are normal, a plausible action scores about this many deviations above their mean."""


@dataclass(frozen=True, eq=False)
class Rule:
    """A mixture of scorers, each greedy or sampled, with exploration on top.

    Exploring labels mixes in a share `explore` of uniform choice among those allowed. Exploring
    a catalogue gives that share mostly to actions that score well or were seldom logged. Exploring
    numbers adds normal noise whose deviation is `explore` times half the action's range.

    `chances` and `normals` are its arithmetic. They take NumPy, JAX and PyTorch arrays alike, so
    that the exports act by the same lines.
    """

    actions: Actions
    shares: tuple[float, ...]
    sample: tuple[bool, ...]
    temperatures: tuple[float, ...]
    explore: float
    rarity: Any = None
    """For a catalogue: 1 / (1 + the times that each action was logged)."""

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.actions)

    @cached_property
    def certain(self) -> bool:
        """Whether it leaves nothing to chance."""
        return not self.explore and self.sample == (False,)

    @cached_property
    def explores_evenly(self) -> bool:
        """Whether it is one greedy scorer of a few labels, with an even share for exploration."""
        is_few = self.actions.kind == "discrete" and self.actions.size <= FEW_LABELS
        return is_few and self.explore > 0 and self.sample == (False,) and self.rarity is None

    def chances(self, outputs: Sequence[Arrays], allowed: Any, part: slice | None = None) -> Any:
        """Each scorer's probabilities, exploration included: a (rows, labels) array for each.

        `part` picks the labels of one discrete part of a composite action.
        """
        each = []
        for output, sample, heat in zip(outputs, self.sample, self.temperatures, strict=True):
            scores = output["scores"] if part is None else output["scores"][:, part]
            usable = _masked(scores, allowed)
            own = _softmax(usable, heat) if sample else _all_on(usable.argmax(-1), scores)
            if self.explore:
                own = (1 - self.explore) * own + self.explore * self._exploring(scores, allowed)
            each.append(own)
        return each

    def _exploring(self, scores: Any, allowed: Any) -> Any:
        even = 1 / scores.shape[-1] if allowed is None else _normalised(1.0 * allowed)
        if self.rarity is None:
            return even
        xp = namespace(scores)
        rarity = self.rarity if xp is np else xp.asarray(self.rarity, dtype=xp.float32)
        rare = _normalised(rarity if allowed is None else rarity * allowed)
        return _PLAUSIBLE * _plausible(scores, allowed) + (_RARE * rare + _EVEN * even)

    def probabilities(self, outputs: Sequence[Arrays], allowed: Any) -> Any:
        """Of the whole mixture, for discrete actions."""
        each = self.chances(outputs, allowed)
        if len(each) == 1:
            return each[0]
        return sum(share * own for share, own in zip(self.shares, each, strict=True))

    def draw_one(self, scores: Column, rng: np.random.Generator) -> tuple[int, float]:
        """For one row under a rule that `explores_evenly`: the same draw, without the arrays."""
        best, even = int(scores.argmax()), self.explore * (1 / scores.size)
        chances = [even] * scores.size
        chances[best] += 1 - self.explore
        action = choose_one(chances, rng)
        return action, chances[action]

    def normals(self, outputs: Sequence[Arrays]) -> tuple[Any, Any]:
        """Means and deviations on the scale -1..1, of shape (rows, scorers, continuous entries)."""
        xp = namespace(outputs[0]["mean"])
        means = xp.stack([output["mean"] for output in outputs], 1)
        own = [
            xp.exp(2 * output["log_std"]) if sample else xp.zeros_like(output["mean"])
            for output, sample in zip(outputs, self.sample, strict=True)
        ]
        variances = xp.stack(own, 1)
        return means, xp.sqrt(
            (variances.astype(float) if xp is np else variances) + self.explore**2
        )

    def __call__(self, outputs: Sequence[Arrays], allowed: Column | None) -> Distribution:
        if self.actions.kind != "discrete":
            return self._over_numbers(outputs)
        if self.certain:
            best = best_labels(outputs[0]["scores"], allowed)
            return Distribution.all_on(self.actions, self.layout, best)
        probabilities = self.probabilities(outputs, allowed)
        return Distribution.over_labels(self.actions, self.layout, probabilities)

    def _over_numbers(self, outputs: Sequence[Arrays]) -> Distribution:
        layout, rows = self.layout, len(next(iter(outputs[0].values())))
        means = deviations = parts = np.zeros((rows, len(outputs), 0))
        if len(layout.numbers):
            low, high = layout.low, layout.high
            scaled, spread = self.normals(outputs)
            means = np.minimum(np.maximum(layout.middle + layout.half * scaled, low), high)
            deviations = spread * layout.half
        if layout.parts:
            each = [np.stack(self.chances(outputs, None, part), 1) for _, part in layout.parts]
            parts = np.concatenate(each, axis=-1)
        shares, no_labels = np.array(self.shares), np.zeros((rows, 0))
        return Distribution(self.actions, layout, no_labels, shares, means, deviations, parts)


def best_labels(scores: Column, allowed: Column | None) -> Column:
    """The first of each row's highest scores among those allowed."""
    best: Column = _masked(scores, allowed).argmax(1)
    return best


def _plausible(scores: Any, allowed: Any) -> Any:
    """A softmax of the scores, standardised within each row so that their units do not matter."""
    xp, usable = namespace(scores), _masked(scores, allowed)
    scored = usable > NEVER / 2
    gaps = usable - xp.amax(usable, axis=-1, keepdims=True)
    count = xp.asarray(scored.sum(axis=-1, keepdims=True), dtype=gaps.dtype) + 1e-9
    known = xp.where(scored, gaps, 0.0)
    mean, square = (power.sum(axis=-1, keepdims=True) / count for power in (known, known * known))
    weights = xp.exp(gaps * (_SHARPNESS / (xp.sqrt(abs(square - mean * mean)) + 1e-7)))
    return _normalised(weights.astype(float) if xp is np else weights)


def _masked(scores: Any, allowed: Any) -> Any:
    return scores if allowed is None else namespace(scores).where(allowed, scores, -math.inf)


def _all_on(best: Any, scores: Any) -> Any:
    if not isinstance(scores, np.ndarray):
        return 1.0 * (best[..., None] == namespace(scores).arange(scores.shape[-1]))
    return one_hot(best, scores.shape[-1])


def _softmax(scores: Any, temperature: float) -> Any:
    if (xp := namespace(scores)) is np:  # Propensities are logged in full precision.
        gaps = np.subtract(scores, scores.max(axis=-1, keepdims=True), dtype=float)
    else:
        gaps = scores - xp.amax(scores, axis=-1, keepdims=True)
    return _normalised(xp.exp(gaps if temperature == 1 else gaps / temperature))


def _normalised(weights: Any) -> Any:
    return weights / weights.sum(axis=-1, keepdims=True)
