"""The acting rule: from what the networks output to a distribution over actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtrail.episodes import Column
from backtrail.policy.distribution import Distribution, Layout
from backtrail.spec import Actions

Outputs = Mapping[str, Column]


@dataclass(frozen=True, eq=False)
class Rule:
    """A mixture of networks, each greedy or sampled, with exploration on top.

    Exploring labels mixes in a share `explore` of uniform choice among those allowed. Exploring
    numbers adds normal noise whose deviation is `explore` times half the action's range.
    """

    actions: Actions
    shares: tuple[float, ...]
    sample: tuple[bool, ...]
    explore: float

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.actions)

    @cached_property
    def certain(self) -> bool:
        """Whether it leaves nothing to chance."""
        return not self.explore and self.sample == (False,)

    def __call__(self, outputs: Sequence[Outputs], allowed: Column | None) -> Distribution:
        if self.actions.kind != "discrete":
            return self._over_numbers(outputs)
        if self.certain:
            scores = outputs[0]["scores"]
            best = _masked(scores, allowed).argmax(1)
            return Distribution.over_labels(self.actions, self.layout, _all_on(best, scores), best)
        if len(outputs) == 1:
            mixed = _own(outputs[0]["scores"], self.sample[0], allowed)
        else:
            owns = [
                _own(o["scores"], s, allowed) for o, s in zip(outputs, self.sample, strict=True)
            ]
            mixed = np.tensordot(self.shares, owns, 1)
        return Distribution.over_labels(self.actions, self.layout, self._explored(mixed, allowed))

    def _explored(self, probabilities: Column, allowed: Column | None) -> Column:
        if not self.explore:
            return probabilities
        uniform: Column | float = 1 / probabilities.shape[-1]
        if allowed is not None:
            uniform = allowed / allowed.sum(axis=1, keepdims=True)
        return (1 - self.explore) * probabilities + self.explore * uniform

    @cached_property
    def _range(self) -> tuple[Column, Column]:
        low, high = self.layout.low, self.layout.high
        return (low + high) / 2, (high - low) / 2

    def _over_numbers(self, outputs: Sequence[Outputs]) -> Distribution:
        layout, (middle, half) = self.layout, self._range
        shape = len(next(iter(outputs[0].values()))), len(outputs)
        means, spread = np.empty((*shape, len(half))), np.full((*shape, len(half)), self.explore)
        parts = np.empty((*shape, layout.parts[-1][1].stop if layout.parts else 0))
        for place, (output, sample) in enumerate(zip(outputs, self.sample, strict=True)):
            if len(half):
                mean = middle + half * output["mean"]
                means[:, place] = np.minimum(np.maximum(mean, layout.low), layout.high)
                if sample:
                    spread[:, place] = np.hypot(np.exp(output["log_std"]), self.explore)
            for _, labels in layout.parts:
                own = _own(output["scores"][:, labels], sample, None)
                parts[:, place, labels] = self._explored(own, None)
        shares, no_labels = np.array(self.shares), np.zeros((shape[0], 0))
        return Distribution(self.actions, layout, no_labels, shares, means, spread * half, parts)


def _masked(scores: Column, allowed: Column | None) -> Column:
    return scores if allowed is None else np.where(allowed, scores, -np.inf)


def _all_on(best: Column, scores: Column) -> Column:
    probabilities = np.zeros(scores.shape)
    probabilities[(0, best.item()) if len(best) == 1 else (np.arange(len(best)), best)] = 1
    return probabilities


def _own(scores: Column, sample: bool, allowed: Column | None) -> Column:
    """One network's probabilities: all on its best allowed label, or the softmax over those."""
    scores = _masked(scores, allowed)
    if not sample:
        return _all_on(scores.argmax(1), scores)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=float)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
