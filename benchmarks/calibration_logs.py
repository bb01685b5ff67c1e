"""Logs as people really keep them, each with a policy whose true gain is known.

Unless a log says otherwise, each row is one decision, features are independent standard normals,
and the noise is normal with deviation 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

import backtrail as bt

Log = dict[str, np.ndarray]
START = np.datetime64("2026-03-02", "s")


@dataclass(frozen=True)
class Case:
    simulate: Callable[[np.random.Generator], Log]
    policy: Any
    gain: float
    """The policy's true gain over the logger."""
    reading: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def log(self, seed: int) -> Log:
        return self.simulate(np.random.default_rng(seed))

    def judge(self, seed: int, **options: Any) -> bt.Evaluation:
        logs = bt.read(self.log(seed), **self.reading)
        return bt.evaluate(self.policy, logs, **self.options | options)


def features(rng: np.random.Generator, rows: int, count: int) -> Log:
    return {f"x{number}": rng.normal(size=rows) for number in range(count)}


def offers(rng: np.random.Generator, log: Log, chance: Any, base: Any, effect: float) -> Log:
    """Adds an offer that is made with this chance, and a reward with this mean and effect."""
    rows = len(next(iter(log.values())))
    offered = rng.random(rows) < chance
    reward = base + effect * offered + rng.normal(size=rows)
    return log | {"action": np.where(offered, "offer", "none"), "reward": reward}


def with_propensities(log: Log, chance: Any) -> Log:
    return log | {"propensity": np.where(log["action"] == "offer", chance, 1 - chance)}


def plain(rng: np.random.Generator, effect: float, logged: bool = True) -> Log:
    log = features(rng, 3000, 5)
    chance = 1 / (1 + np.exp(-0.8 * log["x0"]))
    log = offers(rng, log, chance, log["x0"] + 0.5 * log["x1"], effect)
    return with_propensities(log, chance) if logged else log


def blank_propensity(rng: np.random.Generator, blank: int = 1) -> Log:
    """A hidden trait adds 1, and raises the chance of an offer, which costs 0.2."""
    trait = rng.random(6000) < 0.5
    chance = np.where(trait, 0.8, 0.2)
    log = with_propensities(offers(rng, features(rng, 6000, 3), chance, trait, -0.2), chance)
    log["propensity"][rng.choice(6000, blank, replace=False)] = np.nan
    return log


def ramp_up(rng: np.random.Generator, rows: int = 10_000) -> Log:
    """The new variant goes from 10% to 60% in the week when conversion trebles. It costs 3 points."""
    day = np.sort(rng.uniform(0, 14, rows))
    new = rng.random(rows) < np.where(day < 7, 0.1, 0.6)
    converts = rng.random(rows) < np.where(day < 7, 0.1, 0.3) - 0.03 * new
    return features(rng, rows, 3) | {
        "time": START + (day * 86_400).astype(int),
        "action": np.where(new, "new", "old"),
        "reward": converts * 1.0,
    }


def segment_rule(rng: np.random.Generator) -> Log:
    """A quarter of the users, picked by four thresholds, earn 1.5 more and mostly get the offer."""
    log = features(rng, 10_000, 20)
    edge = 0.5449  # A normal variable lies above minus this with the chance 0.25 ** (1 / 4).
    inside = (log["x0"] > -edge) & (log["x1"] < edge) & (log["x2"] > -edge) & (log["x3"] < edge)
    return offers(rng, log, np.where(inside, 0.85, 0.15), 1.5 * inside, -0.05)


def interaction(rng: np.random.Generator) -> Log:
    """As `segment_rule`, for the half of the users in whom two features have the same sign."""
    log = features(rng, 6000, 20)
    inside = log["x7"] * log["x13"] > 0
    return offers(rng, log, np.where(inside, 0.8, 0.2), 1.5 * inside, -0.05)


def many_stores(rng: np.random.Generator, stores: int = 500) -> Log:
    """Rich stores make more offers, and only the store's name says which those are."""
    rich, store = rng.random(stores) < 0.5, rng.integers(stores, size=10_000)
    log = features(rng, 10_000, 3) | {"store": np.char.add("s", store.astype(str))}
    return offers(rng, log, np.where(rich[store], 0.8, 0.2), 1.5 * rich[store], -0.02)


def rare_codes(rng: np.random.Generator) -> Log:
    """A diagnosis drives both treatment and outcome, and most of the 400 have only a few rows."""
    shares = np.arange(1, 401) ** -0.7
    code = rng.choice(400, 5000, p=shares / shares.sum())
    health = rng.normal(size=400)[code]
    log = features(rng, 5000, 3) | {"code": np.char.add("c", code.astype(str))}
    return offers(rng, log, 1 / (1 + np.exp(-1.2 * health)), health, 0.0)


def wide(rng: np.random.Generator) -> Log:
    """Each of 200 features says a little of both the offer and the reward."""
    log = features(rng, 3000, 200)
    wealth = sum(log.values()) / np.sqrt(200)
    return offers(rng, log, 1 / (1 + np.exp(-wealth)), 1.5 * wealth, -0.02)


def doses(rng: np.random.Generator) -> Log:
    """A quarter of the patients fare better and get higher doses, which do slight harm."""
    log = features(rng, 5000, 10)
    fit = (log["x0"] > 0) & (log["x1"] > 0)
    dose = 1.5 * fit + rng.normal(size=5000)
    return log | {"action": dose, "reward": 2 * fit - 0.02 * dose + rng.normal(size=5000)}


def daily(offered: np.ndarray, reward: np.ndarray, rng: np.random.Generator) -> Log:
    """From arrays of shape (users, days), where offers were made at 50/50."""
    users, days = offered.shape
    day = np.tile(np.arange(days), users)
    return {
        "episode": np.repeat(np.arange(users), days),
        "time": day,
        "x0": rng.normal(size=users * days),
        "action": np.where(offered.ravel(), "offer", "none"),
        "reward": reward.ravel() * 1.0,
        "propensity": np.full(users * days, 0.5),
        "terminated": day == days - 1,
    }


def fatigue(rng: np.random.Generator) -> Log:
    """A message adds 3 points to that day's 15%, and takes 0.15 points from every later day."""
    sent = rng.random((400, 60)) < 0.5
    chance = 0.15 + 0.03 * sent - 0.0015 * (sent.cumsum(axis=1) - sent)
    return daily(sent, rng.random(sent.shape) < chance, rng)


def hidden_mood(rng: np.random.Generator) -> Log:
    """An offer adds 0.2 at once. A mood that no action changes, and no feature shows, adds too."""
    offered, mood = rng.random((600, 30)) < 0.5, rng.normal(size=(600, 30))
    for day in range(1, 30):
        mood[:, day] = 0.7 * mood[:, day - 1] + np.sqrt(1 - 0.7**2) * mood[:, day]
    return daily(offered, 0.2 * offered + mood + rng.normal(size=mood.shape), rng)


def gamma_zero(rng: np.random.Generator) -> Log:
    """An offer adds 0.5 on a user's first row, and costs 1 on the other four."""
    offered = rng.random((1000, 5)) < 0.5
    effect, level = np.array([0.5, -1, -1, -1, -1]), rng.normal(size=(1000, 1))
    return daily(offered, effect * offered + level + rng.normal(size=offered.shape), rng)


def thinned(rng: np.random.Generator) -> Log:
    """A tenth of the non-buyers are kept. The offer lifts 5% to 6.5%, and buyers' rows stay."""
    log = features(rng, 40_000, 3)
    offered = rng.random(40_000) < 0.5
    buys = rng.random(40_000) < (0.05 + 0.015 * offered) * (1 + 0.5 * np.tanh(log["x0"]))
    log |= {"action": np.where(offered, "offer", "none"), "reward": buys * 1.0}
    log |= {"propensity": np.full(40_000, 0.5), "weight": np.where(buys, 1.0, 10.0)}
    kept = buys | (rng.random(40_000) < 0.1)
    return {name: column[kept] for name, column in log.items()}


def unknown_rewards(rng: np.random.Generator) -> Log:
    """The offer does nothing, but the poorer users who get it seldom report their outcome."""
    log = features(rng, 4000, 3)
    log = with_propensities(offers(rng, log, 0.5, 2 + log["x0"], 0.0), 0.5)
    silent = rng.random(4000) < np.where((log["action"] == "offer") & (log["x0"] < 0), 0.7, 0.1)
    return log | {"reward": np.where(silent, np.nan, log["reward"])}


def revenue(price: Any, step: float) -> Any:
    """Demand falls smoothly, and by a further share `step` from 10 up."""
    return price * np.clip(1.1 - 0.06 * price, 0, 1) * np.where(price >= 10, 1 - step, 1)


def prices(rng: np.random.Generator, step: float) -> Log:
    price = rng.uniform(5, 15, 6000)
    buys = rng.random(6000) < revenue(price, step) / price
    logged = {"action": price, "reward": price * buys, "propensity": np.full(6000, 0.1)}
    return features(rng, 6000, 3) | logged


def price_gain(price: float, step: float) -> float:
    return float(revenue(price, step) - revenue(np.linspace(5, 15, 200_001), step).mean())


SIDE = 16


def catch(rng: np.random.Generator, episodes: int = 600) -> Log:
    """A ball falls, and a paddle three pixels wide moves at random. A catch pays 1, and a miss -1."""
    ball, paddle = rng.integers(SIDE, size=episodes), np.full(episodes, SIDE // 2)
    moves = rng.integers(3, size=(episodes, SIDE - 1))
    screens, everyone = np.zeros((episodes, SIDE - 1, SIDE, SIDE, 1), np.uint8), np.arange(episodes)
    for step in range(SIDE - 1):
        screens[everyone, step, step, ball] = screens[everyone, step, -1, paddle] = 255
        paddle = np.clip(paddle + moves[:, step] - 1, 0, SIDE - 1)
    step = np.tile(np.arange(SIDE - 1), episodes)
    caught = np.where(np.abs(paddle - ball) <= 1, 1.0, -1.0).repeat(SIDE - 1)
    return {
        "episode": everyone.repeat(SIDE - 1),
        "time": step,
        "screen": screens.reshape(-1, SIDE, SIDE, 1),
        "action": moves.ravel(),
        "reward": caught * (step == SIDE - 2),
        "propensity": np.full(len(step), 1 / 3),
        "terminated": step == SIDE - 2,
    }


def last_moment(observed: Log) -> np.ndarray:
    """Runs from the ball until the last three steps, and then chases it. It is worse than chance."""
    screen = observed["screen"][..., 0]
    ball, row = screen[:, :-1].max(axis=1).argmax(axis=1), screen.max(axis=2).argmax(axis=1)
    towards = np.sign(ball - screen[:, -1].argmax(axis=1))
    return 1 + np.where(row >= SIDE - 4, towards, np.where(ball < SIDE // 2, 1, -1))


def catch_gain() -> float:
    """`last_moment` ends at a wall, 8 or more from the ball, and so never catches it."""
    where = np.eye(SIDE)[SIDE // 2]
    places = np.arange(SIDE)
    move = sum(np.eye(SIDE)[np.clip(places + by, 0, SIDE - 1)] for by in (-1, 0, 1)) / 3
    where = where @ np.linalg.matrix_power(move, SIDE - 1)
    return float(-2 * where @ (np.abs(places[:, None] - places) <= 1).mean(axis=1))


def _discounted(per_day: Any, days: int) -> float:
    return float((0.99 ** np.arange(days) * per_day).sum())


_MOOD = Case(hidden_mood, "always:offer", _discounted(0.1, 30))
CASES = {
    "one decision": Case(partial(plain, effect=0.11), "always:offer", 0.055),
    "one decision, no effect": Case(partial(plain, effect=0), "always:offer", 0),
    "no propensities": Case(partial(plain, effect=0.11, logged=False), "always:offer", 0.055),
    "no propensities, no effect": Case(partial(plain, effect=0, logged=False), "always:offer", 0),
    "one propensity empty": Case(blank_propensity, "always:offer", -0.1),
    "most propensities empty": Case(partial(blank_propensity, blank=4200), "always:offer", -0.1),
    "ramp-up": Case(ramp_up, "always:new", -0.03 * 0.65),
    "segment rule": Case(segment_rule, "always:offer", -0.05 * (1 - 0.325)),
    "interaction": Case(interaction, "always:offer", -0.025),
    "many stores": Case(many_stores, "always:offer", -0.01),
    "rare codes": Case(rare_codes, "always:offer", 0),
    "200 weak confounders": Case(wide, "always:offer", -0.01),
    "doses by segment": Case(doses, "always:1.5", -0.02 * (1.5 - 0.375)),
    "per decision": Case(gamma_zero, "always:offer", -0.35, options={"gamma": 0}),
    "thinned": Case(thinned, "always:offer", 0.0075, {"weight": "weight"}),
    "unknown rewards": Case(unknown_rewards, "always:offer", 0, {"missing_reward": "unknown"}),
    "smooth price": Case(partial(prices, step=0), "always:9", price_gain(9, 0)),
    "price step": Case(partial(prices, step=0.35), "always:10.2", price_gain(10.2, 0.35)),
    "fatigue": Case(fatigue, "always:offer", _discounted(0.015 - 0.00075 * np.arange(60), 60)),
    "hidden mood": _MOOD,
    "hidden mood, effects of 3 steps": replace(_MOOD, options={"effect_steps": 3}),
    "images": Case(catch, last_moment, 0.99 ** (SIDE - 2) * catch_gain()),
}
