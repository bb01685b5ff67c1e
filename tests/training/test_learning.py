"""What is learned, on logs whose right answer is known."""

import numpy as np
import pytest

import backtrail as bt
from tests.training.compiling import quick_compilation  # noqa: F401
from tests.training.logs import bandit, delayed_reward, scores

SMALL = {"hidden": [32, 32], "updates": 2000, "batch_size": 64, "set": {"held_out": 0}}
STATES = {"state": ["s", "t"]}
UNIT = np.random.default_rng(1).uniform(size=2000)


@pytest.mark.parametrize("algorithm", ["marwil", "dqn", "cql", "bcq", "iql"])
def test_delayed_reward(algorithm):
    logs = bt.read(delayed_reward())
    for gamma, expected in [(0.5, ["wait", "now"]), (0.1, ["now", "now"])]:
        assert (
            list(bt.train(logs, algorithm=algorithm, gamma=gamma, **SMALL).act(STATES)["action"])
            == expected
        )


@pytest.mark.parametrize("algorithm", ["marwil", "cql", "iql", "td3", "td3bc", "rebrac"])
@pytest.mark.slow
def test_delayed_reward_with_continuous_actions(algorithm):
    logs = bt.read(delayed_reward(continuous=True))
    for gamma, expected in [(0.5, [False, True]), (0.1, [True, True])]:
        policy = bt.train(
            logs, algorithm=algorithm, gamma=gamma, **SMALL | {"updates": 3000, "batch_size": 256}
        )
        assert [action < 0 for action in policy.act(STATES)["action"]] == expected


@pytest.mark.parametrize("algorithm", ["marwil", "cql", "iql", "td3", "td3bc", "rebrac"])
def test_action_bounds(algorithm):
    rng = np.random.default_rng(0)
    price = rng.integers(300, 501, 5000)
    rows = {"x": rng.uniform(size=5000), "price": price, "reward": -(((price - 450) / 50) ** 2)}
    policy = bt.train(
        bt.read(rows, action="price", action_kind="continuous"), algorithm=algorithm, **SMALL
    )
    assert policy.act({"x": [0.1, 0.5, 0.9]})["price"] == pytest.approx([450] * 3, abs=20)
    assert all(300 <= price <= 500 for price in policy.act({"x": [-1e9, 1e9]})["price"])


def test_time_limit_is_not_learned_as_an_ending():
    rows = {"x": [0.0] * 30, "action": ["a"] * 30, "reward": [1] * 30, "truncated": [0, 0, 1] * 10}
    policy = bt.train(bt.read(rows, ends="truncated"), algorithm="dqn", gamma=0.5, **SMALL)
    coding = policy.subpolicy_for().coding
    assert scores(policy, x=[0.0])[
        0, 0
    ] * coding.reward_scale + coding.value_offset == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(("pay", "base"), [(1e-6, 0), (1e9, 0), (1, 1e4)])
def test_rewards_and_features_of_any_scale(pay, base):
    rows = bandit(1e6 + UNIT * 1e-2, lambda x: np.where(x > 1e6 + 5e-3, "hi", "lo"), pay=pay)
    policy = bt.train(rows | {"reward": rows["reward"] + base}, algorithm="cql", **SMALL)
    assert list(policy.act({"x": [1e6 + 1e-3, 1e6 + 9e-3]})["action"]) == ["lo", "hi"]


def test_rare_large_rewards_beat_steady_small_ones():
    rng = np.random.default_rng(0)
    action = rng.choice(["gamble", "steady"], 8000)
    reward = np.where(action == "gamble", 100.0 * (rng.uniform(size=8000) < 0.03), 1)
    policy = bt.train(
        {"x": np.zeros(8000), "action": action, "reward": reward}, algorithm="cql", **SMALL
    )
    assert policy.act({"x": [0.0]})["action"][0] == "gamble"


@pytest.mark.parametrize(
    ("roles", "best"),
    [
        ({}, "steady"),
        ({"missing_reward": "unknown"}, "patchy"),
        ({"weight": "stands_for"}, "patchy"),
        ({"minimise": True}, "patchy"),
    ],
)
def test_weights_unknown_rewards_and_minimising_hold_in_training(roles, best):
    """`patchy` pays 3 in a quarter of its rows, each of which stands for 9, and else has no reward."""
    rows = {"x": np.zeros(800), "action": ["steady"] * 400 + ["patchy"] * 400}
    rows["reward"] = [1] * 400 + [3] * 100 + [None] * 300
    rows["stands_for"] = [1] * 400 + [9] * 100 + [1] * 300
    logs = bt.read(rows, features=["x"], **{"missing_reward": "zero"} | roles)
    policy = bt.train(logs, algorithm="dqn", **SMALL | {"updates": 500})
    assert policy.act({"x": [0.0]})["action"][0] == best


def test_bc_keeps_the_logged_shares():
    rows = {"x": np.zeros(2000), "action": ["a"] * 1800 + ["b"] * 200, "reward": np.zeros(2000)}
    policy = bt.train(rows, algorithm="bc", sample=True, **SMALL)
    assert policy.act({"x": [0.0]}, probabilities=True)["p_a"][0] == pytest.approx(0.9, abs=0.01)


def test_bad_number_leaves_losses_and_scores_finite():
    x = UNIT[:100].copy()
    x[6] = 1e30
    policy = bt.train(bandit(x, lambda x: "hi"), algorithm="cql", **SMALL)
    assert np.isfinite(policy.training["curves"]["loss"]).all()
    assert np.isfinite(scores(policy, x=[0.5, 1e30])).all()


@pytest.mark.parametrize(
    ("encoder", "low", "high"),
    [("gru", 0.99, 1), ("lstm", 0.99, 1), ("transformer", 0.99, 1), ("mlp", 0.45, 0.55)],
)
def test_memory_cue(encoder, low, high):
    rng = np.random.default_rng(0)
    lengths, sign = rng.integers(3, 7, 1000), rng.permutation([1, -1] * 500)
    episode, time = (
        np.repeat(np.arange(1000), lengths),
        np.concatenate(list(map(np.arange, lengths))),
    )
    rows = {"episode": episode, "time": time, "x": 1.0 * sign[episode] * (time == 0)}
    logged = rows | {"action": sign[episode], "reward": 0 * time}
    policy = bt.train(
        logged, algorithm="bc", encoder=encoder, hidden=[16], updates=500, batch_size=64
    )
    order = rng.permutation(len(time))
    answers = np.asarray(
        policy.act({name: column[order] for name, column in rows.items()})["action"]
    )
    last = (time == lengths[episode] - 1)[order]
    assert low <= (answers == sign[episode][order])[last].mean() <= high


def test_multi_agent_policies_differ_in_features_and_actions():
    rng, count = np.random.default_rng(0), 1200
    agent = np.tile(["p", "q"], count // 2)
    x = rng.uniform(-1, 1, count)
    action = np.where(
        agent == "p", rng.choice(["left", "right"], count), rng.choice(["up", "down"], count)
    )
    best = np.where(agent == "p", np.where(x > 0, "right", "left"), np.where(x > 0, "down", "up"))
    rows = {
        "agent": agent,
        "x": np.where(agent == "p", x, np.nan),
        "y": np.where(agent == "q", x, np.nan),
    }
    logs = bt.read(rows | {"action": action, "reward": 1.0 * (action == best)})
    policy = bt.train(logs, algorithm="dqn", policy_of={"p": "across", "q": "upright"}, **SMALL)
    assert (np.asarray(policy.act(rows)["action"]) == best).mean() > 0.97
    assert [f.name for f in policy.subpolicy_for("q").coding.features] == ["y"]
    assert policy.subpolicy_for("q").coding.actions.labels == ("down", "up")


def test_parts_of_both_kinds_are_cloned():
    rows = {
        "x": UNIT,
        "channel": np.where(UNIT > 0.5, "mail", "push"),
        "price": 10 + 5 * UNIT,
        "reward": UNIT,
    }
    answers = bt.train(bt.read(rows, action="channel,price"), algorithm="bc", **SMALL).act(
        {"x": [0.2, 0.8]}
    )
    assert list(answers["channel"]) == ["push", "mail"]
    assert answers["price"] == pytest.approx([11, 14], abs=0.2)


def test_mixed_actions_are_learned():
    """Mail pays above 0.5 and push below it, and each has a best discount of its own."""
    rng, x = np.random.default_rng(0), np.tile(UNIT, 4)
    channel, discount = rng.choice(["mail", "push"], len(x)), rng.uniform(0, 30, len(x))
    reward = ((channel == "mail") == (x > 0.5)) - (
        (discount - np.where(channel == "mail", 22, 7)) / 15
    ) ** 2
    rows = {"x": x, "channel": channel, "discount_given": discount, "reward": reward}
    policy = bt.train(bt.read(rows, action="channel,discount_given"), algorithm="iql", **SMALL)
    answers = policy.act({"x": [0.2, 0.8]})
    assert list(answers["channel"]) == ["push", "mail"]
    assert answers["discount_given"] == pytest.approx([7, 22], abs=3)
