"""Every algorithm, with each kind of encoder and action: train, save, load, answer and resume."""

from functools import cache

import numpy as np
import pytest

import backtrail as bt
from tests.training.compiling import quick_compilation  # noqa: F401
from tests.training.logs import interrupt_at, same_learner

ACTIONS = {
    "discrete": ["bc", "marwil", "dqn", "cql", "bcq", "iql"],
    "continuous": ["bc", "marwil", "cql", "iql", "td3", "td3bc", "rebrac"],
    "composite": ["bc", "marwil", "iql"],
}
ENCODERS = {
    "mlp": {"frames": 2, "n_step": 2, "set": {"dropout": 0.1}},
    "cnn": {"sampler": "prioritised", "set": {"shared": True}},
    "gru": {"encoder": "gru", "previous_action": True, "previous_reward": True},
    "lstm": {"encoder": "lstm", "sequence_length": 4, "set": {"shared": True}},
    "transformer": {"encoder": "transformer", "sequence_length": 4, "set": {"encoder.blocks": 1}},
}
# A pair costs a compilation. Each algorithm takes one encoder in turn, and `make test-all` the rest.
LEARNERS = [(kind, algorithm) for kind in ACTIONS for algorithm in ACTIONS[kind]]
PAIRS = [
    pytest.param(*learner, encoder, marks=[] if turn == place % len(ENCODERS) else pytest.mark.slow)
    for place, learner in enumerate(LEARNERS)
    for turn, encoder in enumerate(ENCODERS)
]


@cache
def rows_and_logs(kind, images):
    rng, count = np.random.default_rng(0), 30
    rows = {"episode": np.arange(count) // 6, "time": np.arange(count), "x": rng.normal(size=count)}
    if images:
        rows["camera"] = rng.integers(0, 256, (count, 6, 6, 3), np.uint8)
    else:
        rows["plan"] = rng.choice(["free", "paid"], count)
    parts = {"offer": rng.choice(["a", "b"], count), "price": rng.uniform(300, 500, count)}
    roles = {
        "action": {"discrete": ["offer"], "continuous": ["price"], "composite": [*parts]}[kind]
    }
    if kind == "discrete":
        rows["allowed"] = [["a", "b", "c"] if i % 2 else ["a", "b"] for i in range(count)]
        roles["actions"] = ["a", "b", "c"]
    logged = (
        rows | {name: parts[name] for name in roles["action"]} | {"reward": rng.normal(size=count)}
    )
    return rows, bt.read(logged, **roles)


@pytest.mark.parametrize(("kind", "algorithm", "encoder"), PAIRS)
def test_contract(kind, algorithm, encoder, tmp_path):
    rows, logs = rows_and_logs(kind, images=encoder == "cnn")
    options = {
        "algorithm": algorithm,
        "updates": 6,
        "hidden": [4],
        "batch_size": 8,
        **ENCODERS[encoder],
    }
    policy = bt.train(logs, **options)
    with pytest.raises(KeyboardInterrupt):
        bt.train(logs, out=tmp_path / "policy", callbacks=[interrupt_at(3)], **options)
    bt.train(logs, out=tmp_path / "policy", resume=True, **options)

    loaded = bt.load(tmp_path / "policy")
    assert same_learner(loaded, policy)
    assert loaded.version != bt.train(logs, **options | {"updates": 0}).version
    expected, found = policy.act(rows), loaded.act(rows)
    for name in logs.options.action:
        assert list(found[name]) == list(expected[name])
    if kind != "continuous":
        assert set(found["offer"][::2]) <= {"a", "b"}
    if kind != "discrete":
        assert all(300 <= price <= 500 for price in found["price"])


def test_an_algorithm_that_does_not_fit_says_which_do():
    with pytest.raises(
        bt.BacktrailError, match="These fit it: bc, marwil, cql, iql, td3, td3bc, rebrac"
    ):
        bt.train(rows_and_logs("continuous", False)[1], algorithm="dqn")
