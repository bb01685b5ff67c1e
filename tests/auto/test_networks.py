"""`auto` where networks take part. One small shape of network keeps compilation short."""

import numpy as np
import pytest

import backtrail as bt
from backtrail.spec import OptionError
from tests.evaluation.logs import two_rooms
from tests.training.compiling import quick_compilation  # noqa: F401

SETTINGS = {"held_out": 0, "learning_rate": 0.01, "averaging": 20}
SMALL = {"hidden": (16,), "batch_size": 64, "gamma": 0.5, "set": SETTINGS}
ROOMS = {"x": np.array(["s", "t"])}


def test_options_for_networks_bring_them_in_beside_the_stack():
    steps = []
    policy = bt.train(two_rooms(1000), updates=100, log_every=50, callbacks=[steps.append], **SMALL)
    record = policy.training
    assert {"stack", "clone"} < {row["name"] for row in record["candidates"]}
    assert [row["name"] for row in record["candidates"] if row["chosen"]] == [record["chosen"]]
    assert (record["updates"], steps[-1].step, record["evaluation"]["verdict"]) == (
        100,
        100,
        "better",
    )
    assert list(policy.act(ROOMS)["action"]) == ["a", "b"]
    assert [len(fit.trained_on) for fit in (*policy.stages, policy)] == [700, 1000]


def test_a_budget_skips_networks_but_never_the_clone():
    record = bt.train(two_rooms(1000), updates=10**7, budget="0.000001s", **SMALL).training
    skipped = {row["name"] for row in record["candidates"] if "budget" in row["note"]}
    assert skipped and "clone" not in skipped
    assert record["updates"] < 1000


def test_a_mistyped_setting_stops_all_before_any_trains():
    with pytest.raises(OptionError, match="no setting 'dropuot'"):
        bt.train(two_rooms(100), set={"dropuot": 0.1})


def test_a_network_wins_where_memory_is_needed_and_is_refitted_on_all():
    """The second row pays for the action that matches the first row's cue."""
    rng = np.random.default_rng(0)
    cue, action = np.repeat(rng.choice([-1, 1], 800), 2), rng.choice([-1, 1], 1600)
    is_first = np.arange(1600) % 2 == 0
    log = {
        "episode": np.arange(1600) // 2,
        "x": cue * is_first * 1.0,
        "action": action,
        "reward": (action == cue) * ~is_first + rng.normal(0, 0.1, 1600),
        "propensity": np.full(1600, 0.5),
    }
    policy = bt.train(log, frames=2, updates=200, **SMALL)
    assert policy.has_memory
    assert policy.training["evaluation"]["verdict"] == "better"
    assert (policy.training["training_rows"], len(policy.stages[0].trained_on)) == (1600, 560)
    assert (policy.act(log)["action"] == cue)[~is_first].all()
