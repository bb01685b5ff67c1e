"""Rewards from a second table, and windows over tables of timesteps."""

import numpy as np
import pytest

import backtrail as bt
from backtrail.episodes import step_discounts
from backtrail.spec import LogError, OptionError
from tests.logs.tables.helpers import ends, steps, table, warned, write

DECISIONS = """
    id,user,sent_at,x,offer
    1,a,2026-03-01,1,mail
    2,a,2026-03-04,2,push
    3,b,2026-03-02,3,mail
    4,b,2026-03-28,4,push
    5,c,2026-03-29,5,mail
    """
ROLES = {"episode": "user", "time": "sent_at", "action": "offer", "reward": "amount"}


def test_outcomes_join_by_decision_id(tmp_path):
    outcomes = write(tmp_path, "id,amount\n2,10\n2,5\n5,1\n99,7\n", "orders.csv")
    logs = bt.read(write(tmp_path, DECISIONS), rewards=outcomes, decision_id="id", **ROLES)
    assert logs.load().reward.tolist() == [0, 15, 0, 0, 1]
    assert [feature.name for feature in logs.spec.features] == ["x"]
    assert warned(logs, "1 outcomes belong to no decision")


@pytest.mark.parametrize("memory", [None, 500])
def test_outcomes_go_to_the_latest_decision_within_the_window(tmp_path, memory):
    outcomes = write(
        tmp_path,
        """
        user,ordered_at,amount
        a,2026-02-27,100
        a,2026-03-03,1
        a,2026-03-05,2
        a,2026-03-11,4
        a,2026-03-12,100
        b,2026-03-02,8
        b,2026-03-30,100
        """,
        "orders.csv",
    )
    path = write(tmp_path, DECISIONS)
    logs = bt.read(path, rewards=outcomes, reward_window="7d", ignore="id", memory=memory, **ROLES)
    found = logs.to_arrow().sort_by("x")
    assert found["amount"].to_pylist() == [1, 6, 8]
    # b's second decision is left out, but shows that b went on, and where to.
    assert sorted(steps(logs)) == [(1, 2), (2, None), (3, 4)]
    assert warned(logs, "2 decisions are left out") and warned(logs, "2 outcomes belong to no")


def test_outcomes_in_memory_less_a_cost():
    rows = {"decision_id": ["p", "q"], "action": [0, 1], "fee": [0.5, 1]}
    logs = bt.read(rows, rewards={"decision_id": ["q"], "reward": [4]}, cost="fee")
    assert logs.load().reward.tolist() == [-0.5, 3]


def test_a_join_that_cannot_be_made_says_why():
    outcomes = {"decision_id": [1], "reward": [1]}
    with pytest.raises(OptionError, match="--decision-id"):
        bt.read({"action": [0]}, rewards=outcomes)
    with pytest.raises(LogError, match="row 1: several decisions have this id"):
        bt.read({"decision_id": [1, 1], "action": [0, 1]}, rewards=outcomes)


TIMESTEPS = {
    "user": list("aaabbc"),
    "step": [0, 1, 2, 0, 1, 0],
    "obs": [10, 11, 12, 20, 21, 30],
    "action": [0, 1, 0, 1, 1, 0],
    "reward": [0, 0.5, 2, 7, 0.25, 0],
    "discount": [1, 0.9, 0, 1, 0.8, 1],
    "step_type": [0, 1, 2, 0, 1, 0],
    "policy_info": [{"chance": i / 10, "logits": [i, -i]} for i in range(6)],
}


def timesteps(**columns):
    rows = {name: values[::-1] for name, values in (TIMESTEPS | columns).items()}
    return bt.read(rows, episode="user", time="step")


def test_timesteps_as_decisions():
    logs = timesteps()
    assert (steps(logs, "obs"), ends(logs)) == (
        [(10, 11), (11, None), (20, 21)],
        ["terminated", "open"],
    )
    assert logs.load().reward.tolist() == [0.5, 2, 0.25]
    assert step_discounts(logs.load(), 0.5).tolist() == [0.45, 0, 0.4]
    assert ends(timesteps(discount=[1] * 6)) == ["truncated", "open"]


@pytest.mark.parametrize("stored", [False, True])
def test_the_worked_example_of_windows(tmp_path, stored):
    logs = timesteps()
    if stored:
        logs.write(tmp_path / "store")
        logs = bt.read(tmp_path / "store")
    found = logs.windows(1)
    info = found.pop("policy_info")
    assert {name: values.tolist() for name, values in found.items()} == {
        "observation": [[[10], [11]], [[11], [12]], [[20], [21]]],
        "action": [[0, 1], [1, 0], [1, 1]],
        "step_type": [[0, 1], [1, 2], [0, 1]],
        "reward": [[0.5, 0.5], [2, 2], [0.25, 0.25]],
        "discount": [[0.9, 0.9], [0, 0], [0.8, 0.8]],
        "next_step_type": [[1, 1], [2, 2], [1, 1]],
    }
    assert info["chance"].tolist() == [[0, 0.1], [0.1, 0.2], [0.3, 0.4]]
    assert info["logits"][2].tolist() == [[3, -3], [4, -4]]


def test_longer_windows_and_none_at_all():
    two = timesteps().windows(2)
    assert (two["reward"].tolist(), two["next_step_type"].tolist()) == ([[0.5, 2, 2]], [[1, 2, 2]])
    for n in (3, 50):
        empty = timesteps().windows(n)
        assert empty["observation"].shape == (0, n + 1, 1)
        assert empty["policy_info"]["logits"].shape == (0, n + 1, 2)


def test_timesteps_in_which_nobody_has_two_rows_give_no_windows():
    firsts = {name: values[::3] for name, values in TIMESTEPS.items()}
    logs = bt.read(firsts, episode="user", time="step")
    assert logs.windows(1)["reward"].shape == (0, 2)


def test_windows_of_an_ordinary_log_cross_neither_an_end_nor_a_gap():
    rows = table(
        episode=list("aaaab"), x=[1, 2, 3, 7, 9], next_x=[2, 3, 4, 8, 10], action=list("pqpqp")
    )
    found = bt.read(rows).windows(2)
    assert found["observation"][..., 0].tolist() == [[1, 2, 3], [2, 3, 4]]
    assert np.array_equal(found["action"], [list("pqp"), list("qpp")])
