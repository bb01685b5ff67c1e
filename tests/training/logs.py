"""The small logs of the training tests."""

import numpy as np
import pyarrow as pa


def delayed_reward(continuous=False, episodes=2000):
    """In s, `now` pays 1 and ends, and `wait` leads to t, where `now` pays 8 and `wait` nothing."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        for state in "st":
            number = rng.uniform(-1, 1)
            now = number < 0
            rows.append(
                {
                    "episode": episode,
                    "state": state,
                    "action": number if continuous else "now" if now else "wait",
                    "reward": {"s": 1, "t": 8}[state] * now,
                    "terminated": now or state == "t",
                }
            )
            if now:
                break
    return pa.Table.from_pylist(rows)


def bandit(x, best, labels=("lo", "hi"), pay=1.0, seed=0):
    """Uniform actions, of which `best(x)` pays."""
    action = np.random.default_rng(seed).choice(labels, len(x))
    return {"x": x, "action": action, "reward": pay * (action == best(x))}


def scores(policy, **columns):
    subpolicy = policy.subpolicy_for()
    rows = len(next(iter(columns.values())))
    coded = subpolicy.coding.encode(
        {name: np.array(values) for name, values in columns.items()}, rows
    )
    return np.asarray(subpolicy.scorers[0].actor(coded)[0]["scores"])


def same_learner(first, second):
    ours, theirs = first.learner.arrays, second.learner.arrays
    return ours.keys() == theirs.keys() and all(
        np.array_equal(ours[name], theirs[name]) for name in ours
    )


def interrupt_at(step):
    def interrupt(progress):
        raise KeyboardInterrupt

    interrupt.every = step
    return interrupt
