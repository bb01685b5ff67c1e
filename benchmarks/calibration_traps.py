"""Catalogues whose features mislead, each with a policy whose true gain is known exactly.

A row is one of 64 contexts: a `segment` and a level of `x`. An item has a `cluster` and a `style`,
which the action table shows, and a quality and an appeal to each segment, which it does not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array
from scipy.special import ndtri, softmax

import backtrail as bt
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.study import Study, one_thread

SEGMENT, LEVEL = np.divmod(np.arange(64), 16)
X = ndtri((LEVEL + 0.5) / 16)
SEGMENTS, CLUSTERS = np.array(["a", "b", "c", "d"]), 10

Chooser = Callable[["Market"], np.ndarray]
"""Gives odds of shape (contexts, items), or (items,)."""


@dataclass(frozen=True)
class Trap:
    logger: Chooser
    policy: Chooser
    shown: float | None = None
    """The deviation of what the features explain. None makes the policy's true gain exactly 0."""
    quality: float = 0.0
    appeal: float = 0.0
    click_rate: float | None = None
    """The reward is 0 or 1, and all effects are in units of its deviation."""
    new: float = 0.0
    """The share of the items that come after the log."""
    candidates: float = 1.0
    """The share of the items that each context allows."""
    logs_propensities: bool = True
    steps: int = 1
    """Of an episode. Each draws a new context, and gains are their sum."""
    items: int = 1000
    rows: int = 20_000


@dataclass(frozen=True)
class Market:
    """One draw of a trap's items and log."""

    trap: Trap
    seed: int

    def _draw(self, part: int, *shape: int) -> np.ndarray:
        return np.random.default_rng([self.seed, part]).normal(size=(*shape, self.trap.items))

    @cached_property
    def cluster(self) -> np.ndarray:
        return np.arange(self.trap.items) % CLUSTERS

    @cached_property
    def style(self) -> np.ndarray:
        return self._draw(0)

    @cached_property
    def taste(self) -> np.ndarray:
        """Of each context for each item's cluster."""
        return self._draw(1, 4)[SEGMENT][:, self.cluster]

    @cached_property
    def shown(self) -> np.ndarray:
        return 0.8 * self.taste + 0.6 * X[:, None] * self.style

    @cached_property
    def quality(self) -> np.ndarray:
        return self._draw(2)

    @cached_property
    def appeal(self) -> np.ndarray:
        return self._draw(3, 4)[SEGMENT]

    @cached_property
    def is_new(self) -> np.ndarray:
        return np.arange(self.trap.items) >= (1 - self.trap.new) * self.trap.items

    @cached_property
    def allowed(self) -> np.ndarray:
        return self._draw(4, 64) < ndtri(self.trap.candidates)

    def best(self, scores: np.ndarray, count: int = 1) -> np.ndarray:
        """Each context's highest scores among the items that it allows."""
        scores = np.where(self.allowed, scores, -np.inf)
        return scores >= np.sort(scores, axis=1)[:, [-count]]

    def _chances(self, odds: np.ndarray) -> np.ndarray:
        odds = odds * self.allowed
        return odds / odds.sum(axis=1, keepdims=True)

    @cached_property
    def logger(self) -> np.ndarray:
        return self._chances(self.trap.logger(self) * ~self.is_new)

    @cached_property
    def policy(self) -> np.ndarray:
        return self._chances(self.trap.policy(self))

    def _gain(self, values: np.ndarray, policy: np.ndarray | None = None) -> float:
        policy = self.policy if policy is None else policy
        return self.trap.steps * float(((policy - self.logger) * values).sum(axis=1).mean())

    @cached_property
    def means(self) -> np.ndarray:
        trap = self.trap
        hidden = trap.quality * self.quality + trap.appeal * self.appeal
        shown = -self._gain(hidden) / self._gain(self.shown) if trap.shown is None else trap.shown
        effect = shown * self.shown + hidden
        if (rate := trap.click_rate) is None:
            return 0.5 * X[:, None] + effect
        return np.clip(rate + np.sqrt(rate * (1 - rate)) * effect, 0, 1)

    @property
    def gain(self) -> float:
        return self._gain(self.means)

    def logs(self) -> tuple[bt.Logs, np.ndarray]:
        """The log with its action table, and each row's context."""
        trap, rng = self.trap, np.random.default_rng([self.seed, 5])
        context = rng.integers(64, size=trap.rows)
        item = np.zeros(trap.rows, int)
        for each, chances in enumerate(self.logger):
            item[context == each] = rng.choice(trap.items, np.sum(context == each), p=chances)
        mean = self.means[context, item]
        log = {
            "segment": SEGMENTS[SEGMENT[context]],
            "x": X[context],
            "other": rng.normal(size=trap.rows),
            "item": item,
            "reward": 1.0 * rng.binomial(1, mean) if trap.click_rate else rng.normal(mean),
        }
        if trap.logs_propensities:
            log["propensity"] = self.logger[context, item]
        if trap.steps > 1:
            log["episode"], log["time"] = np.divmod(np.arange(trap.rows), trap.steps)
            log["terminated"] = log["time"] == trap.steps - 1
        if trap.candidates < 1:
            log["allowed"] = pa.array([np.flatnonzero(each) for each in self.allowed]).take(context)
        clusters = [f"c{each}" for each in self.cluster]
        table = {"item": np.arange(trap.items), "cluster": clusters, "style": self.style}
        return bt.read(pa.table(log), action="item", action_table=pa.table(table)), context

    def gain_of(self, policy: bt.Policy) -> float:
        """Of a trained policy, over 20 values of the feature that does not matter."""
        context, other = np.divmod(np.arange(64 * 20), 20)
        rows = {"segment": SEGMENTS[SEGMENT[context]], "x": X[context]}
        taken = policy.act(rows | {"other": ndtri((other + 0.5) / 20)})["item"]
        chances = np.zeros(self.logger.shape)
        np.add.at(chances, (context, taken.astype(int)), 1 / 20)
        return self._gain(self.means, chances)

    def compare(self) -> Comparison:
        """As `evaluate` does, without the time that the audit and acting on every row take."""
        logs, context = self.logs()
        with one_thread():
            study = Study.of(logs.load(), gamma=1)
            chances = csr_array(self.policy[:, list(logs.spec.actions.labels)])[context]
            comparison = study.compare(study.choosing("the policy", chances))
            comparison.shown()
        return comparison


def even(market: Market) -> np.ndarray:
    return np.ones(market.trap.items)


def favours_quality(market: Market) -> np.ndarray:
    return np.exp(1.5 * market.quality + 0.3 * market.shown)


def only_the_best(share: float) -> Chooser:
    return lambda market: market.quality > -ndtri(share)


def knows_appeal(market: Market) -> np.ndarray:
    """It explores on three rows in ten."""
    return 0.7 * softmax(2 * market.appeal, axis=1) + 0.3 / market.trap.items


def knows_all(market: Market) -> np.ndarray:
    return 0.7 * softmax(2 * market.appeal + market.quality, axis=1) + 0.3 / market.trap.items


def by_features(market: Market) -> np.ndarray:
    return market.best(market.shown, 5)


def new_by_features(market: Market) -> np.ndarray:
    return market.best(np.where(market.is_new, market.shown, -np.inf))


def bad_in_good_clusters(count: int) -> Chooser:
    return lambda market: market.best(100 * market.taste - market.quality, count)


def unappealing_in_good_clusters(market: Market) -> np.ndarray:
    return market.best(100 * market.taste - market.appeal, 10)


def by_quality(market: Market) -> np.ndarray:
    return market.best(market.quality + 0 * market.shown, 10)


SMALL: dict[str, Any] = {"items": 400, "rows": 8000}
TRAPS = {
    "no effect": Trap(even, by_features, shown=0),
    "logger favours hidden quality": Trap(favours_quality, by_features, quality=0.4),
    "the same, with estimated propensities": Trap(
        favours_quality, by_features, quality=0.4, logs_propensities=False, **SMALL
    ),
    "logger takes only the best 70%": Trap(only_the_best(0.7), by_features, quality=0.5),
    "logger takes only the best 10%": Trap(only_the_best(0.1), by_features, quality=0.3),
    "logger knows hidden appeal": Trap(knows_appeal, by_features, appeal=0.2),
    "the same logger, with estimated propensities": Trap(
        knows_appeal, by_features, appeal=0.2, logs_propensities=False, **SMALL
    ),
    "policy takes the worst item of good clusters": Trap(
        even, bad_in_good_clusters(1), quality=0.1
    ),
    "policy takes bad items of good clusters": Trap(even, bad_in_good_clusters(10), quality=0.3),
    "the same, with clicks": Trap(even, bad_in_good_clusters(10), quality=0.05, click_rate=0.1),
    "the same, with candidates": Trap(
        even, bad_in_good_clusters(3), quality=0.3, candidates=0.4, **SMALL
    ),
    "the same, over two steps": Trap(even, bad_in_good_clusters(3), quality=0.3, steps=2, **SMALL),
    "policy takes unappealing items of good clusters": Trap(
        even, unappealing_in_good_clusters, appeal=0.25
    ),
    "new items, features say nothing": Trap(even, new_by_features, quality=0.3, new=0.2),
    "weak effect of features": Trap(even, by_features, shown=0.12, quality=0.05),
    "weak effect, skewed logger": Trap(favours_quality, by_features, shown=0.3, quality=0.05),
    "weak effect, estimated propensities": Trap(
        favours_quality, by_features, shown=0.4, quality=0.05, logs_propensities=False, **SMALL
    ),
    "policy follows hidden quality": Trap(even, by_quality, shown=0.1, quality=0.15),
    "new items like the logged ones": Trap(even, new_by_features, 0.3, quality=0.1, new=0.2),
}
TRAINED = {
    "no effect": Trap(even, even, shown=0, **SMALL),
    "logger knows hidden appeal and quality": Trap(
        knows_all, even, shown=0.03, quality=0.15, appeal=0.25, **SMALL
    ),
    "weak effect of features": Trap(even, even, shown=0.25, quality=0.1, **SMALL),
}
"""For `auto` to learn a policy of its own on."""
