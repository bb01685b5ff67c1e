"""A log to learn from, and a way to tell what a policy learned from it is worth."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

NEW_ROWS = 20_000


@dataclass(frozen=True)
class Task:
    log: pd.DataFrame
    """Features, `action` and `reward`; perhaps `propensity`, `episode` and `terminated`."""
    new: pd.DataFrame
    """The features of rows that the policy has not seen."""
    gain: Callable[[np.ndarray], float]
    """Over the logger, of a policy that takes these actions on the new rows."""
    possible: float | None = None
    """The best policy's gain, where it is known."""
    gamma: float = 0.99
    is_real: bool = False

    @property
    def has_episodes(self) -> bool:
        return "episode" in self.log


def draw(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One column's position for each row."""
    return (rng.random((len(chances), 1)) >= chances[:, :-1].cumsum(axis=1)).sum(axis=1)


def label(positions: np.ndarray) -> np.ndarray:
    return np.char.add("a", positions.astype(str)).astype(object)


def position(labels: np.ndarray) -> np.ndarray:
    return np.array([int(text[1:]) for text in labels])
