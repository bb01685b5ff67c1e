"""Simulated logs for the audit: clean ones, and ones with a habit that would fool an estimate.

Each takes a random generator, and gives a table and the options that it is read with.
"""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normals(rng, rows, count):
    return {f"x{i}": rng.normal(size=rows) for i in range(count)}


def draw(rng, chances):
    """An action for each row of chances, and its propensity."""
    action = (rng.random((len(chances), 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return action, chances[np.arange(len(chances)), action]


def coin(rng, chance, labels=("hold", "send")):
    action, propensity = draw(rng, np.column_stack([1 - chance, chance]))
    return action, {"action": np.array(labels)[action], "propensity": propensity}


def without(table, *names):
    return {name: column for name, column in table.items() if name not in names}


def plain_ab(rng, rows=5000, features=10):
    x = normals(rng, rows, features)
    sent, logged = coin(rng, np.full(rows, 0.5))
    rate = 0.05 * (1 + 0.6 * np.tanh(x["x0"])) * (1 + 0.3 * sent)
    return x | logged | {"reward": 1.0 * (rng.random(rows) < rate)}, {}


def targeted(rng, rows=4000, features=100):
    x = normals(rng, rows, features)
    scores = np.exp(np.column_stack([0 * x["x0"], x["x0"], -x["x1"]]))
    action, propensity = draw(rng, 0.03 + 0.91 * scores / scores.sum(axis=1, keepdims=True))
    reward = 2 * x["x0"] + 0.5 * x["x2"] + 0.4 * x["x1"] * (action == 1) + rng.normal(size=rows)
    return x | {"action": action, "propensity": propensity, "reward": reward}, {}


def rare_action(rng, rows=5000):
    x = normals(rng, rows, 10) | {f"flag{i}": rng.random(rows) < 0.01 for i in range(20)}
    sent, logged = coin(rng, np.full(rows, 0.03))
    return x | logged | {"reward": 0.3 * sent * np.sign(x["x0"]) + rng.normal(size=rows)}, {}


def customers(rng, rows=5000):
    """Columns as a shop has them, with forced and forbidden actions and a skewed reward."""
    age, town = rng.integers(18, 80, rows), rng.zipf(1.5, rows) % 60
    spent = np.round(rng.lognormal(4, 1, rows) * (rng.random(rows) < 0.7), 2)
    chances = np.where((age < 25)[:, None], [0.5, 0.5, 0], [0.2, 0.4, 0.4])
    action, propensity = draw(rng, np.where((town == 2)[:, None], [1, 0, 0], chances))
    rate = sigmoid(-3 + 0.3 * np.log1p(spent) + 0.3 * action + rng.normal(size=60)[town] / 2)
    return {
        "age": age,
        "town": np.char.add("t", town.astype(str)),
        "spent": spent,
        "score": rng.random(rows),
        "visits": np.where(rng.random(rows) < 0.2, np.nan, rng.poisson(3, rows)),
        "time": np.datetime64("2026-01-01") + np.sort(rng.integers(0, 60, rows)),
        "action": action,
        "propensity": propensity,
        "reward": (rng.random(rows) < rate) * rng.lognormal(3, 1, rows),
    }, {}


def segment_rule(rng, rows=5000):
    x = normals(rng, rows, 20)
    segment = (x["x0"] > 0) & (x["x1"] > -0.5) | (x["x2"] > 0.5) & (x["x3"] < 0)
    sent, logged = coin(rng, np.where(segment, 0.85, 0.15))
    return x | logged | {"reward": 1.5 * segment - 0.05 * sent + rng.normal(size=rows)}, {}


def strong_predictor(rng, rows=5000):
    """A risk score from before the decision that tells events apart as well as a leak would."""
    x = normals(rng, rows, 5)
    sent, logged = coin(rng, np.full(rows, 0.5))
    return x | logged | {"reward": 1.0 * (rng.random(rows) < sigmoid(3 * x["x0"] + sent - 2))}, {}


def doses(rng, rows=4000):
    x = normals(rng, rows, 10)
    noise = rng.normal(size=rows)
    dose, density = 5 + x["x0"] + noise, np.exp(-(noise**2) / 2) / np.sqrt(2 * np.pi)
    reward = -((dose - 5 - x["x1"]) ** 2) + rng.normal(size=rows)
    return x | {"action": dose, "propensity": density, "reward": reward}, {}


def episodes(rng, users=200, steps=20, features=100, wait=0.0):
    """A state that the action moves and the logger follows, with irregular times."""
    state, time, tables = rng.normal(size=users), rng.uniform(0, 30, users), []
    traits = normals(rng, users, features // 2) | {"age": rng.integers(18, 80, users)}
    for _ in range(steps):
        sent, logged = coin(rng, 0.1 + 0.8 * sigmoid(state))
        reward = state + traits["x0"] + 0.2 * sent + rng.normal(size=users)
        noise = {f"z{i}": rng.normal(size=users) for i in range(features // 2)}
        seen = {"episode": np.arange(users), "time": time, "state": state, "reward": reward}
        tables.append(seen | traits | noise | logged)
        time = time + rng.exponential(1 + wait * sent) * np.exp(0.3 * np.tanh(state))
        state = 0.8 * state - 0.3 * sent + 0.5 * rng.normal(size=users)
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}, {}


def unlogged(process):
    def without_propensities(rng):
        table, options = process(rng)
        return without(table, "propensity"), options

    return without_propensities


_CLEAN = {
    "a/b test": plain_ab,
    "200 rows": lambda rng: plain_ab(rng, 200),
    "100 features": targeted,
    "rare action": rare_action,
    "customers": customers,
    "segment rule": segment_rule,
    "strong predictor": strong_predictor,
    "doses": doses,
    "episodes, 100 features": episodes,
    "30 long episodes": lambda rng: episodes(rng, 30, 150, 10),
}
CLEAN = _CLEAN | {f"{name}, no propensities": unlogged(each) for name, each in _CLEAN.items()}


def hidden_trait(rng, rows=6000):
    trait = rng.random(rows) < 0.5
    sent, logged = coin(rng, np.where(trait, 0.8, 0.2))
    return normals(rng, rows, 3) | logged | {"reward": trait - 0.2 * sent + rng.normal(size=rows)}


def propensity_name(rng):
    table = hidden_trait(rng)
    return without(table, "propensity") | {"p_logged": table["propensity"]}, {}


def chance_of_treatment(rng, rows=6000):
    risk = rng.random(rows)
    sent, logged = coin(rng, chance := 0.4 + 0.2 * risk, ("control", "treated"))
    reward = 0.1 * sent - 2 * risk + rng.normal(size=rows)
    return normals(rng, rows, 3) | logged | {"propensity": chance, "reward": reward}, {}


def ramp_up(rng, rows=6000):
    day = np.sort(rng.integers(0, 14, rows))
    new, logged = coin(rng, np.where(day < 7, 0.1, 0.6), ("old", "new"))
    reward = 1.0 * (rng.random(rows) < np.where(day < 7, 0.1, 0.3) - 0.03 * new)
    table = {"date": np.datetime64("2026-03-01") + day, "action": logged["action"]}
    return normals(rng, rows, 3) | table | {"reward": reward}, {}


def action_echo(rng, rows=3000):
    item = rng.integers(0, 3, rows)
    table = {"action": item, "propensity": np.full(rows, 1 / 3), "price": 5.0 + 4 * item}
    return normals(rng, rows, 3) | table | {"reward": 0.3 * item + rng.normal(size=rows)}, {}


def weak_echoes(rng, rows=8000):
    table, options = plain_ab(rng, rows, 40)
    moved = {f"x{i}": table[f"x{i}"] + 0.05 * (table["action"] == "send") for i in range(40)}
    return table | moved, options


def after_the_fact(rng, rows=6000):
    coupon, logged = coin(rng, np.full(rows, 0.5), ("none", "coupon"))
    bought = rng.random(rows) < 0.2 + 0.03 * coupon
    table = {"pages_viewed": rng.poisson(2 + 5 * bought), "reward": bought * (20.0 - 5 * coupon)}
    return normals(rng, rows, 3) | logged | table, {}


def repeat_users(rng, users=200):
    user = np.repeat(np.arange(users), 20)
    _, logged = coin(rng, np.full(users, 0.5))
    reward = rng.normal(size=users)[user] + rng.normal(size=len(user))
    table = {name: column[user] for name, column in logged.items()}
    return normals(rng, len(user), 3) | table | {"user_id": user, "reward": reward}, {}


def thinned(rng, rows=30_000):
    table, options = plain_ab(rng, rows)
    table["stands_for"] = np.where(table["reward"] > 0, 1, 10)
    kept = rng.random(rows) < 1 / table["stands_for"]
    return {name: column[kept] for name, column in table.items()}, options


FAULTY = {
    "propensity-name": (propensity_name, "--propensity p_logged"),
    "chance-of-treatment": (chance_of_treatment, "--propensity-of treated"),
    "ramp-up": (ramp_up, "--time date"),
    "action-echo": (action_echo, "--ignore price"),
    "weak-echoes": (weak_echoes, "--ignore x"),
    "after-the-fact": (after_the_fact, "--ignore pages_viewed"),
    "repeat-users": (repeat_users, "--episode user_id"),
    "slower-return": (lambda rng: episodes(rng, features=4, wait=1.0), "--gamma-per"),
    "thinned": (thinned, "--weight stands_for"),
}
"""Each with the fix that the audit should name."""
