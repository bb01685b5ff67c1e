"""Inverse propensities, scaled so that the rows of any one action stand for all rows."""

from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.steps import Steps


@dataclass(frozen=True, eq=False)
class PropensityWeights:
    inverse: Column
    """For each row: 1 over its propensity, and over the share of rows that allow its action."""
    trust: Column
    """For each label: its effective number of rows as a share of a typical label's, at most 1."""
    even: Column
    """For each row: weights under which all rows take every well-logged action equally often."""

    @classmethod
    def of(cls, steps: Steps, propensity: Column) -> "PropensityWeights":
        episodes = steps.episodes
        action, labels = episodes.action, episodes.spec.actions.size
        inverse = np.where(steps.known, 1 / np.maximum(propensity, 1e-30), 0.0)
        if episodes.allowed is not None:
            inverse *= len(steps) / np.maximum(episodes.allowed.sum(axis=0), 1)[action]
        sums, squares = (np.bincount(action, inverse**power, labels) for power in (1, 2))
        rows = sums**2 / np.maximum(squares, 1e-300)
        trust = np.minimum(rows / max(rows[rows > 0].mean() / 2, 1), 1)
        even = trust[action] * inverse
        even /= even[steps.known].mean()
        # Truncation at the root of the count costs little bias, and bounds the variance (Ionides 2008).
        return cls(inverse, trust, np.minimum(even, np.sqrt(len(steps)) / 4 + 1))
