"""Logs whose values can be worked out on paper."""

import numpy as np


def bandit(rows, reward, seed=0, chances=(0.5, 0.5)):
    """Random choices of a or b. `reward` takes x, whether a was taken, and a generator."""
    rng = np.random.default_rng(seed)
    x, took_a = rng.random(rows), rng.random(rows) < chances[0]
    return {
        "x": x,
        "action": np.where(took_a, "a", "b"),
        "reward": reward(x, took_a, rng) * 1.0,
        "propensity": np.where(took_a, *chances),
    }


def sequences(episodes, length, reward, seed=0, ended=True):
    """Random choices of a or b in one unchanging state. `reward` takes the step and the choice."""
    rng = np.random.default_rng(seed)
    step, took_a = np.tile(np.arange(length), episodes), rng.random(episodes * length) < 0.5
    return {
        "episode": np.repeat(np.arange(episodes), length) + seed * episodes,
        "time": step,
        "x": np.zeros(len(step)),
        "action": np.where(took_a, "a", "b"),
        "reward": reward(step, took_a) * 1.0,
        "propensity": np.full(len(step), 0.5),
        "terminated": (step == length - 1) & ended,
    }


def two_rooms(episodes=2000, scale=1.0, seed=0):
    """s, then t. In s, a pays 1 and b 0; in t, a pays 0 and b 8."""
    log = sequences(episodes, 2, lambda t, a: np.where(t == 0, a, 8 * ~a) * scale, seed)
    return log | {"x": np.where(log["time"] == 0, "s", "t")}


def a_then_b(features):
    return np.where(features["x"] == "s", "a", "b")


def without(log, column):
    return {name: values for name, values in log.items() if name != column}


def holds(interval, truth):
    return interval.low <= truth <= interval.high
