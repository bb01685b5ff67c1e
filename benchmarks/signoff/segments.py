"""Logs whose gain in each segment is known. Each gives, for every interval, whether it holds that."""

from functools import partial

import numpy as np

import backtrail as bt

EFFECTS = {"a": 1.0, "b": 0.0, "c": -0.5, "d": 0.3}


def holds(explanation, truth):
    gains = [(each["difference"], truth(each)) for each in explanation.segments]
    return [gain["low"] <= true <= gain["high"] for gain, true in gains if gain["low"] is not None]


def _plans(rng, users):
    plan = rng.choice(list(EFFECTS), users, p=[0.5, 0.3, 0.15, 0.05])
    return plan, np.array([EFFECTS[each] for each in plan])


def one_step(seed, rows=3000, is_rare=False):
    """Always mailing gains the effect on the 70% that the logger left out."""
    rng = np.random.default_rng(seed)
    (plan, effect), x, mailed = _plans(rng, rows), rng.normal(size=rows), rng.random(rows) < 0.3
    scale = 0.02 if is_rare else 1.0
    mean = scale * (1.5 + np.tanh(x) + effect * mailed)
    log = {
        "plan": plan,
        "x": x,
        "action": np.where(mailed, "mail", "none"),
        "propensity": np.where(mailed, 0.3, 0.7),
        "reward": 1.0 * (rng.random(rows) < mean) if is_rare else mean + rng.normal(size=rows),
    }
    explanation = bt.explain("always:mail", bt.read(log), by="plan")
    return holds(explanation, lambda segment: 0.7 * scale * EFFECTS[segment["value"]])


def episodes(seed, users=800, days=4):
    """A mail pays on the next day, so that three of the four count, half of which were sent anyway."""
    rng = np.random.default_rng(seed)
    (plan, effect), mailed = _plans(rng, users), rng.integers(2, size=(users, days))
    before = np.pad(mailed[:, :-1], [(0, 0), (1, 0)])
    log = {
        "episode": np.repeat(np.arange(users), days),
        "plan": np.repeat(plan, days),
        "mailed_yesterday": before.ravel(),
        "action": np.where(mailed, "mail", "none").ravel(),
        "propensity": np.full(mailed.size, 0.5),
        "reward": (effect[:, None] * before + rng.normal(size=mailed.shape)).ravel(),
    }
    explanation = bt.explain("always:mail", bt.read(log), by="plan", gamma=1)
    return holds(explanation, lambda segment: 1.5 * EFFECTS[segment["value"]])


def searched(seed, rows=3000):
    """No action matters, so whatever the policy or the search finds in the training log is noise."""
    rng = np.random.default_rng(seed)
    log = {f"x{place}": rng.normal(size=rows) for place in range(20)}
    log |= {"action": rng.integers(2, size=rows), "reward": log["x0"] + rng.normal(size=rows)}
    logs = bt.read(log, propensity="uniform")
    policy = bt.train(logs, algorithm="linear", limit="share:1<=1")  # A limit gives it stages.
    return holds(bt.explain(policy, logs), lambda segment: 0.0)


SEGMENTED = {
    "one step": one_step,
    "one step, 3% outcome": partial(one_step, is_rare=True),
    "episodes": episodes,
    "searched for, in the training log": searched,
}
