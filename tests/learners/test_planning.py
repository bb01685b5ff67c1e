"""Fitted Q iteration, on episodes in which the action that pays at once is not the best."""

import numpy as np
import pytest

import backtrail as bt
from tests.learners.tables import actions


def saving(episodes=600, steps=4, noisy=False, **more):
    """Spending pays 1. Saving pays nothing, and adds 2 to the reward of the last step."""
    rng = np.random.default_rng(0)
    saves = rng.random((episodes, steps)) < 0.5
    saved, step = saves.cumsum(axis=1) - saves, np.tile(np.arange(steps), (episodes, 1))
    reward = ~saves + 2.0 * saved * (step == steps - 1) + 0.3 * rng.normal(size=saves.shape)
    log = {
        "episode": np.repeat(np.arange(episodes), steps),
        "left": (steps - 1.0 - step).ravel(),
        "saved": saved.ravel() * 1.0,
        "x": rng.normal(size=saves.size) * noisy,
        "action": np.where(saves, "save", "spend").ravel(),
        "reward": reward.ravel(),
    }
    return bt.read(log, **more)


STATES = {"left": [3.0, 2, 1, 0], "saved": [0.0, 1, 1, 2], "x": [0.0] * 4}
PLANNED = ["save", "save", "save", "spend"]


@pytest.mark.parametrize(("algorithm", "noisy"), [("trees", False), ("trees", True)])
def test_a_later_reward_is_planned_for(algorithm, noisy):
    policy = bt.train(saving(noisy=noisy), algorithm=algorithm, gamma=1)
    assert actions(policy, **STATES) == PLANNED


def test_a_linear_policy_plans_too():
    policy = bt.train(saving(noisy=True), algorithm="linear", gamma=1)
    assert actions(policy, **STATES)[::3] == ["save", "spend"]


def test_the_discount_sets_how_far_ahead_saving_pays():
    # 2 * 0.6 is above 1, and 2 * 0.6 ** 2 is below it.
    policy = bt.train(saving(2000), algorithm="trees", gamma=0.6)
    assert actions(policy, **STATES) == ["spend", "spend", "save", "spend"]


def test_at_gamma_zero_every_row_is_a_decision_of_its_own():
    assert actions(bt.train(saving(), algorithm="linear", gamma=0), **STATES) == ["spend"] * 4


def test_a_lasting_effect_counts_although_no_feature_shows_it():
    policy = bt.train(saving(2000, ignore=["saved"]), algorithm="trees", gamma=1)
    assert actions(policy, left=STATES["left"], x=STATES["x"]) == PLANNED


def test_a_table_does_not_trust_a_lucky_action_with_two_rows():
    log = {
        "episode": np.arange(800) // 2,
        "room": np.tile(["s", "t"], 400),
        "action": np.array(["a", "a", "b", "b"] * 199 + ["c", "a"] * 2),
        "reward": np.array([0, 0, 1, 1.0] * 199 + [9, 0] * 2),
    }
    assert actions(bt.train(log, algorithm="trees"), room=["s", "t"]) == ["b", "b"]


def test_constant_takes_the_action_that_is_best_if_always_taken():
    """b opens a prize of 10 that only a can then collect. Always a earns 2, and always b nothing."""
    is_b = np.random.default_rng(0).random((1000, 2)) < 0.5
    is_open = np.column_stack([np.zeros(1000, bool), is_b[:, 0]])
    log = {
        "episode": np.arange(2000) // 2,
        "state": np.where(is_open, "open", ["start", "shut"]).ravel(),
        "action": np.where(is_b, "b", "a").ravel(),
        "reward": (~is_b * np.where(is_open, 10.0, 1.0)).ravel(),
    }
    policy = bt.train(log, algorithm="constant", gamma=1)
    found = policy.act({"state": "start"}, scores=True)
    assert (found["score_a"], found["score_b"]) == pytest.approx((2, 0), abs=0.1)
