"""Catalogues of actions that have features, with logs of any size and exactly known values.

    world = CATALOGUES["bilinear"].sized(actions=200, rows=4000).draw(seed=0)
    logs = bt.read(world.log(), action_table=world.table(), **world.reading)
    world.share_of_gain(lambda rows: labels_chosen_for(rows), among="unseen")

A row has `x0`, `x1`, ..., `budget`, `segment` and `favourite`. An action has the key `item`, and
`f0`, `f1`, ..., `price`, `category` and `brand`. The mean reward is the row's own level, plus the
catalogue's `effect`, plus the action's own effect, which no feature shows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

Columns = dict[str, np.ndarray]
"""Categories are codes here. Names that start with an underscore are never shown."""
Effect = Callable[[Columns, Columns], np.ndarray]
"""Of rows and actions whose columns broadcast. Its deviation is about 1."""
Among = Literal["logged", "unseen", "all"]
Chooser = Callable[[pa.Table], Sequence[str] | np.ndarray]
Known = Literal["best", "best by features", "logger", "uniform"]
"""The best by features knows everything but the actions' own effects."""

SEGMENTS, CATEGORIES = 4, 8
GAMMA = 0.9
_LEVELS = {"segment": "s", "favourite": "c", "category": "c", "brand": "b"}
_BLOCK = 2**21
"""Pairs of a row and an action whose values are held together."""


def bilinear(row: Columns, item: Columns) -> np.ndarray:
    products = row["x0"] * item["f0"] - 0.8 * row["x1"] * item["f1"]
    return (products + 0.5 * (row["x2"] + row["x0"]) * item["f2"] + 0.5 * item["f3"]) / 1.55


def thresholds(row: Columns, item: Columns) -> np.ndarray:
    """Users like their favourite category, and what is on their side of a threshold."""
    matches = row["favourite"] == item["category"]
    suits = (row["x0"] > 0.3) == (item["f0"] > 0.5)
    bargain = (row["segment"] == 0) & (item["price"] < 20)
    return 2.0 * matches + 1.3 * suits + 1.3 * bargain - 1.1


def smooth(row: Columns, item: Columns) -> np.ndarray:
    """Users like a price near their budget, and a style near their own."""
    near_budget = np.exp(-2 * np.log(item["price"] / row["budget"]) ** 2)
    near_style = np.exp(-((row["x0"] - item["f0"]) ** 2) / 2)
    return 2.2 * near_budget + 1.8 * near_style - 2.1


def hidden(row: Columns, item: Columns) -> np.ndarray:
    """What the features show is small, and what matters is a trait that the table lacks."""
    return 0.3 * row["x0"] * item["f0"] + 0.95 * np.sign(row["x1"]) * item["_trait"]


def dense(row: Columns, item: Columns) -> np.ndarray:
    """Each of ten features on one side interacts with each of ten on the other."""
    slopes = np.random.default_rng(0).normal(size=(10, 10)) / 10
    tastes = (sum(own[i] * row[f"x{i}"] for i in range(10)) for own in slopes)
    return sum(taste * item[f"f{j}"] for j, taste in enumerate(tastes))


def nearest(row: Columns, item: Columns) -> np.ndarray:
    distance = np.sqrt(sum((row[f"x{n}"] - item[f"f{n}"]) ** 2 for n in range(3)))
    return 2.26 - distance


def branded(row: Columns, item: Columns) -> np.ndarray:
    """Each brand has a standing, and appeals more to one end of `x1`."""
    standing, appeal = np.random.default_rng(0).normal(size=(2, 10_000))[:, item["brand"]]
    return 0.6 * (standing + appeal * row["x1"] + row["x0"] * item["f0"])


def luxury(row: Columns, item: Columns) -> np.ndarray:
    """The rich like what is dear, in logarithms of both, and one segment has tastes of its own."""
    dear = np.log(row["budget"] / 30) * np.log(item["price"] / 30) / 0.3
    return 0.7 * dear + 1.4 * (row["segment"] == 2) * np.sin(2 * row["x2"]) * item["f2"]


def nothing(row: Columns, item: Columns) -> np.ndarray:
    return 0 * row["x0"] * item["f0"]


@dataclass(frozen=True)
class Catalogue:
    effect: Effect
    actions: int = 2000
    """How many the logger chooses among."""
    unseen: int = 500
    """Further actions, which are never logged."""
    rows: int = 40_000
    strength: float = 0.5
    """The deviation of the effect, beside noise of deviation 1, or in log odds for clicks."""
    own: float = 0.1
    """The deviation of each action's own effect."""
    click_rate: float | None = None
    """The reward is 0 or 1, with about this mean."""
    skew: float = 0.0
    """The deviation of the logger's log chances. They follow the segment, `f3` and `_trait`."""
    candidates: int | None = None
    """Each row allows only so many actions, which its `allowed` column lists."""
    steps: int = 1
    """With several, an action's `f4` pays now and takes three times as much from the next step."""
    logs_propensities: bool = True
    numbers: tuple[int, int] = (5, 5)
    """How many `x` and `f` columns there are: at least five of each."""
    brands: int = 40
    missing: float = 0.0
    """The share of `x` and `f` cells that are shown empty."""

    def sized(self, *, actions: int, rows: int, unseen: int | None = None) -> "Catalogue":
        unseen = actions // 4 if unseen is None else unseen
        return replace(self, actions=actions, rows=rows, unseen=unseen)

    def draw(self, seed: int) -> "World":
        return World(self, seed)


@dataclass(frozen=True)
class World:
    """One draw of a catalogue's actions. The logged ones come first."""

    catalogue: Catalogue
    seed: int

    @cached_property
    def labels(self) -> np.ndarray:
        count = self.catalogue.actions + self.catalogue.unseen
        return np.array([f"item{place:06}" for place in range(count)])

    @cached_property
    def items(self) -> Columns:
        rng, count = np.random.default_rng([self.seed, 0]), len(self.labels)
        names = [*(f"f{n}" for n in range(self.catalogue.numbers[1])), "_own", "_trait"]
        return {name: rng.normal(size=count) for name in names} | {
            "price": np.round(30 * np.exp(0.6 * rng.normal(size=count)), 2),
            "category": rng.integers(CATEGORIES, size=count),
            "brand": rng.integers(self.catalogue.brands, size=count),
        }

    def places(self, among: Among) -> np.ndarray:
        logged, count = self.catalogue.actions, len(self.labels)
        return np.arange(logged * (among == "unseen"), logged if among == "logged" else count)

    def table(self, among: Among = "logged") -> pa.Table:
        """The action table."""
        items = self._shown(self.items, np.random.default_rng([self.seed, 1]))
        return items.add_column(0, "item", pa.array(self.labels)).take(self.places(among))

    @property
    def reading(self) -> dict[str, Any]:
        """What `backtrail.read` needs beside the log and the table."""
        roles = {"action": "item", "reward": "reward"}
        roles |= {"propensity": "propensity"} if self.catalogue.logs_propensities else {}
        roles |= {"allowed": "allowed"} if self.catalogue.candidates else {}
        episodes = {"episode": "user", "time": "time", "ends": "terminated"}
        return roles | (episodes if self.catalogue.steps > 1 else {})

    def log(self, seed: int = 0) -> pa.Table:
        """Each seed gives another log of the same actions."""
        catalogue, rng = self.catalogue, np.random.default_rng([self.seed, 2, seed])
        row, parts = self.users(catalogue.rows // catalogue.steps, rng), []
        for step in range(catalogue.steps):
            offered = self._offer(row, "logged", rng)
            taken, chance = self._logged(row, offered, rng)
            mean = self.mean_rewards(row, taken)
            noisy = mean + rng.normal(size=len(mean))
            reward = 1.0 * (rng.random(len(mean)) < mean) if catalogue.click_rate else noisy
            more = {"item": self.labels[taken], "reward": reward}
            more |= {"propensity": chance} if catalogue.logs_propensities else {}
            if catalogue.steps > 1:
                more |= {"user": np.arange(len(mean)), "time": np.full(len(mean), step)}
            shown = self._shown(row, rng, offered)
            parts.append(pa.table(dict(zip(shown.column_names, shown.columns, strict=True)) | more))
            row = _following(row, self._carried(taken))
        return pa.concat_tables(parts)

    def users(self, count: int, rng: np.random.Generator) -> Columns:
        row = {f"x{n}": rng.normal(size=count) for n in range(self.catalogue.numbers[0])}
        row["budget"] = np.round(30 * np.exp(0.5 * rng.normal(size=count)), 2)
        row["segment"] = rng.integers(SEGMENTS, size=count)
        row["favourite"] = rng.integers(CATEGORIES, size=count)
        state = {"step": np.zeros(count), "interest": np.zeros(count)}
        return row | (state if self.catalogue.steps > 1 else {})

    def mean_rewards(self, row: Columns, places: np.ndarray) -> np.ndarray:
        """Of one action for each row, or of several if `places` has shape (rows or 1, actions)."""
        catalogue, item = self.catalogue, {name: c[places] for name, c in self.items.items()}
        row = {name: column[:, None] for name, column in row.items()} if places.ndim > 1 else row
        level = 0.5 * row["x3"] + 0.3 * np.abs(row["x0"]) + 0.3 * (row["segment"] - 1.5) - 0.24
        mean = (
            level + catalogue.strength * catalogue.effect(row, item) + catalogue.own * item["_own"]
        )
        if catalogue.steps > 1:
            mean = mean + row["interest"] + 0.1 * item["f4"]
        if rate := catalogue.click_rate:
            return 1 / (1 + (1 - rate) / rate * np.exp(-mean))
        return mean

    def value(
        self,
        choose: Chooser | Known,
        among: Among,
        users: int = 4000,
    ) -> float:
        """The mean discounted return of the same new users, without noise, among these actions."""
        rng = np.random.default_rng([self.seed, 3])
        row, total = self.users(users, rng), 0.0
        for step in range(self.catalogue.steps):
            offered = self._offer(row, among, rng)
            shown = self._shown(row, rng, offered)
            if callable(choose):
                taken = np.searchsorted(self.labels, np.asarray(choose(shown), str))
                assert (taken[:, None] == offered).any(axis=1).all(), "an action was not on offer"
                reward, carried = self.mean_rewards(row, taken), self._carried(taken)
            else:
                reward, carried = self._expected(row, offered, choose, step)
            total += GAMMA**step * float(reward.mean())
            row = _following(row, carried)
        return total

    def gain(self, choose: Chooser | Known, among: Among = "logged") -> float:
        """Over the logger, or among unseen actions over an even draw of them."""
        baseline = ("uniform", among) if among == "unseen" else ("logger", "logged")
        value = self.value if callable(choose) else self._known_value
        return value(choose, among) - self._known_value(*baseline)

    @cached_property
    def _known_value(self) -> Callable[[str, Among], float]:
        return cache(self.value)

    def share_of_gain(self, choose: Chooser | Known, among: Among = "logged") -> float:
        """Of the gain of a policy that knows everything, each action's own effect included."""
        return self.gain(choose, among) / self.gain("best", among)

    def _expected(
        self, row: Columns, offered: np.ndarray, policy: str, step: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mean reward under a known policy, and what it carries to the next step."""
        rewards, carried, size = [], [], max(_BLOCK // offered.shape[1], 1)
        for start in range(0, len(row["x0"]), size):
            part = {name: column[start : start + size] for name, column in row.items()}
            places = offered[start : start + size] if len(offered) > 1 else offered
            means, later = self.mean_rewards(part, places), self._carried(places)
            if policy in ("best", "best by features"):
                known = means if policy == "best" else self._without_own.mean_rewards(part, places)
                values = known + GAMMA * later * (step + 1 < self.catalogue.steps)
                odds = np.arange(places.shape[1]) == values.argmax(axis=1, keepdims=True)
            else:
                skewed = self._odds[part["segment"][:, None], places]
                odds = skewed if policy == "logger" else np.ones_like(means)
            rewards.append(np.average(means, axis=1, weights=odds))
            carried.append(np.average(later + 0 * means, axis=1, weights=odds))
        return np.concatenate(rewards), np.concatenate(carried)

    @cached_property
    def _without_own(self) -> "World":
        return replace(self.catalogue, own=0.0).draw(self.seed)

    def _carried(self, places: np.ndarray) -> np.ndarray:
        return -0.3 * self.items["f4"][places]

    @cached_property
    def _odds(self) -> np.ndarray:
        """The logger's, by segment and action."""
        taste = np.linspace(-1, 1, SEGMENTS)[:, None] * self.items["f3"]
        return np.exp(self.catalogue.skew * (taste + 0.67 * self.items["_trait"]))

    def _offer(self, row: Columns, among: Among, rng: np.random.Generator) -> np.ndarray:
        """The allowed actions, of shape (rows, candidates), or (1, actions) if all are."""
        places, count = self.places(among), self.catalogue.candidates
        if count is None:
            return places[None]
        # One from each of `count` equal parts of the catalogue, so that none comes twice.
        part = len(places) // count
        return places[part * np.arange(count) + rng.integers(part, size=(len(row["x0"]), count))]

    def _logged(
        self, row: Columns, offered: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The logger's actions and their chances."""
        segment, draws = row["segment"], rng.random(len(row["x0"]))
        if self.catalogue.candidates:
            odds, rows = self._odds[segment[:, None], offered], np.arange(len(draws))
            chances = odds / odds.sum(axis=1, keepdims=True)
            chosen = (draws[:, None] > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
            return offered[rows, chosen], chances[rows, chosen]
        odds = self._odds[:, offered[0]]
        chances = odds / odds.sum(axis=1, keepdims=True)
        by_segment = [np.searchsorted(each.cumsum()[:-1], draws) for each in chances]
        taken = np.choose(segment, by_segment)
        return taken, chances[segment, taken]

    def _shown(
        self, columns: Columns, rng: np.random.Generator, offered: np.ndarray | None = None
    ) -> pa.Table:
        shown = {}
        for name, column in columns.items():
            if name in _LEVELS:
                levels = pa.array([f"{_LEVELS[name]}{code}" for code in range(column.max() + 1)])
                shown[name] = levels.take(column)
            elif not name.startswith("_"):
                can_miss = self.catalogue.missing and name[1:].isdigit()
                empty = rng.random(len(column)) < self.catalogue.missing if can_miss else None
                shown[name] = pa.array(column, mask=empty)
        if offered is not None and self.catalogue.candidates:
            ends = np.arange(len(offered) + 1, dtype=np.int32) * offered.shape[1]
            labels = pa.array(self.labels).take(offered.ravel())
            shown["allowed"] = pa.ListArray.from_arrays(ends, labels)
        return pa.table(shown)


def _following(row: Columns, interest: np.ndarray) -> Columns:
    return row | {"step": row["step"] + 1, "interest": interest} if "step" in row else row


CATALOGUES = {
    "bilinear": Catalogue(bilinear),
    "thresholds": Catalogue(thresholds),
    "smooth": Catalogue(smooth),
    "clicks": Catalogue(bilinear, click_rate=0.05, strength=0.8),
    "skewed logger": Catalogue(thresholds, skew=1.2),
    "no propensities": Catalogue(bilinear, skew=1.0, logs_propensities=False),
    "candidates": Catalogue(bilinear, candidates=20, skew=0.5),
    "episodes": Catalogue(bilinear, steps=4),
    "no effect": Catalogue(nothing, own=0.0),
    "features say nothing": Catalogue(nothing, own=0.5),
    "features miss what matters": Catalogue(hidden, skew=0.5),
}
LATER_CATALOGUES = {
    "100 irrelevant columns": Catalogue(bilinear, numbers=(55, 55)),
    "missing values": Catalogue(smooth, missing=0.15, own=0.05),
    "500 brands": Catalogue(branded, brands=500),
    "rare clicks": Catalogue(thresholds, click_rate=0.01, strength=0.8),
    "dense interactions": Catalogue(dense, numbers=(10, 10), strength=0.3, own=0.05),
    "nearest of three": Catalogue(nearest, own=0.05, candidates=50),
    "luxury": Catalogue(luxury, skew=0.5),
    "weak effect": Catalogue(smooth, strength=0.12, own=0.02),
}
"""Made after the learners were fixed."""
