"""Small logs whose best policy is plain to see."""

import numpy as np


def offers(reward, rows=2000, labels="ab", seed=0, noise=0.3, **features):
    """An even randomiser. `reward` takes the log's columns, and `features` a generator and a size."""
    rng = np.random.default_rng(seed)
    log = {"x": rng.normal(size=rows)} | {name: make(rng, rows) for name, make in features.items()}
    log |= {"action": rng.choice(list(labels), rows), "propensity": np.full(rows, 1 / len(labels))}
    return log | {"reward": reward(log) + noise * rng.normal(size=rows)}


def b_where_x_is_high(log):
    return (log["action"] == "b") * log["x"]


def actions(policy, **columns):
    return policy.act({name: np.asarray(v) for name, v in columns.items()})["action"].tolist()
