"""Simulated single decisions, whose mean rewards are known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from benchmarks.quality.task import NEW_ROWS, Task, draw, label, position

Function = Callable[[np.ndarray], list]


@dataclass(frozen=True)
class Bandit:
    """Features are independent standard normals. Rewards have normal noise, unless they are 0 or 1."""

    rows: int
    features: int
    means: Function
    """From the features, one row each, to each action's mean reward."""
    logger: Function | None = None
    """Likewise to its chance. Even by default."""
    is_binary: bool = False
    logs_propensity: bool = True

    def _sample(self, rows: int, rng: np.random.Generator) -> tuple:
        x = rng.normal(size=(self.features, rows))
        means = np.column_stack([np.broadcast_to(each, rows) for each in self.means(x)])
        chances = np.full(means.shape, 1 / means.shape[1])
        if self.logger:
            chances = np.column_stack([np.broadcast_to(each, rows) for each in self.logger(x)])
        return pd.DataFrame({f"x{place}": each for place, each in enumerate(x)}), means, chances

    def __call__(self, seed: int) -> Task:
        rng = np.random.default_rng(seed)
        features, means, chances = self._sample(self.rows, rng)
        taken = np.arange(self.rows), draw(chances, rng)
        if self.is_binary:
            reward = (rng.random(self.rows) < means[taken]) * 1.0
        else:
            reward = means[taken] + rng.normal(size=self.rows)
        log = features.assign(action=label(taken[1]), reward=reward)
        if self.logs_propensity:
            log["propensity"] = chances[taken]
        new, truth, chances = self._sample(NEW_ROWS, rng)
        gains = truth - (truth * chances).sum(axis=1, keepdims=True)
        return Task(
            log,
            new,
            lambda actions: gains[np.arange(NEW_ROWS), position(actions)].mean(),
            gains.max(axis=1).mean(),
        )


def _plain_ab(x: np.ndarray) -> list:
    base = 0.05 * (1 + 0.6 * np.tanh(x[0]))
    return [base, 1.3 * base]


def _small(x: np.ndarray) -> list:
    return [0.5 * x[2] + effect for effect in (0, 0.2 + 0.4 * x[0], -0.1 + 0.25 * x[1])]


def _wide(x: np.ndarray) -> list:
    base = 0.15 * x[10:40].sum(axis=0)
    return [base, base + 0.05 + 0.3 * x[0] - 0.25 * x[1] + 0.2 * x[2]]


def _rare_outcome(x: np.ndarray) -> list:
    return [expit(-4.6 + 0.5 * x[0] + lift) for lift in (0, 0.5 * x[1], 0.4 * (x[2] > 0) - 0.1)]


def _interactions(x: np.ndarray) -> list:
    base = np.sin(2 * x[0]) + x[1] ** 2 / 2
    effects = 0, 0.8 * (x[2] > 0.3) * (x[3] < 0) - 0.2, 0.4 * x[4] * x[5], 0.3 - 0.4 * abs(x[6])
    return [base + effect for effect in effects]


def _confounded(x: np.ndarray) -> list:
    base = 1.5 * (x[0] > 0) * (x[1] > 0) + 0.5 * x[2]
    return [base, base - 0.1 + 0.4 * x[3], base - 0.3 * (x[0] > 0) + 0.15]


def _chooses_by_segment(x: np.ndarray) -> list:
    return list(softmax([0 * x[0], 2.0 * (x[0] > 0) * (x[1] > 0) - 0.5, 0.7 * x[2]], axis=0))


BANDITS = {
    "plain A/B test": Bandit(20_000, 10, _plain_ab, is_binary=True),
    "small": Bandit(1000, 8, _small),
    "rare action": Bandit(
        20_000, 10, lambda x: [0, 0.3 * np.sign(x[0]), -0.1], lambda x: [0.9, 0.05, 0.05]
    ),
    "wide": Bandit(2000, 200, _wide),
    "rare outcome": Bandit(30_000, 6, _rare_outcome, is_binary=True),
    "interactions": Bandit(10_000, 10, _interactions),
    "no propensities": Bandit(8000, 10, _confounded, _chooses_by_segment, logs_propensity=False),
}


def _eight_actions(x: np.ndarray) -> list:
    angles = np.arange(8) * np.pi / 4
    return [x[2] + 0.4 * np.tanh(np.cos(a) * x[0] + np.sin(a) * x[1]) - 0.02 * a for a in angles]


def _niche(x: np.ndarray) -> list:
    base = -1.5 + 0.8 * x[0] - 0.5 * np.abs(x[1])
    return [expit(base), expit(base - 0.25 + 1.5 * (x[2] > 0.8) * (x[3] > -0.5))]


def _trade_off(x: np.ndarray) -> list:
    return [0.5 * x[0], 0.5 * x[1] - 0.1, 0.3 * x[0] * x[1] + 0.2]


def _skilled(x: np.ndarray) -> list:
    return list(0.1 + 0.7 * softmax(6 * np.array(_trade_off(x)), axis=0))


LATER_BANDITS = {
    "eight actions": Bandit(6000, 12, _eight_actions),
    "a niche gains": Bandit(10_000, 25, _niche, is_binary=True),
    "skilled logger": Bandit(3000, 6, _trade_off, _skilled),
}
