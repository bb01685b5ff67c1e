"""Rows that a policy has learned from never pass for fresh evidence."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import backtrail as bt
from backtrail.evaluation.seen import seen_by
from tests.evaluation.logs import bandit, without


def made(rows, seed):
    log = bandit(rows, lambda x, a, rng: (x > 0.5) * a + rng.normal(size=len(x)), seed)
    return log | {
        "visit": (log["reward"] > 0) * 1.0,
        "shop": np.array(list("pqr"))[np.arange(rows) % 3],
    }


def rows_of(log, rows):
    return {name: column[rows] for name, column in log.items()}


READING = {"features": ["x", "shop"]}
LOG = made(500, 0)


@pytest.fixture(scope="module")
def policy():
    return bt.train(bt.read(LOG, **READING), algorithm="linear")


def left_out(policy, log, **reading):
    return bt.evaluate(policy, bt.read(log, **READING | reading)).diagnostics["left_out"][
        "trained_on"
    ]


def test_seen_rows_sorted_anew_in_a_file(policy, tmp_path):
    pyarrow.csv.write_csv(pa.table(rows_of(LOG, np.argsort(LOG["x"]))), tmp_path / "log.csv")
    found = bt.evaluate(policy, tmp_path / "log.csv")
    assert (found.verdict, found.diagnostics["left_out"]["trained_on"]) == ("unclear", 500)


def test_seen_rows_inside_a_larger_log(policy):
    fresh = made(700, 1)
    assert left_out(policy, {name: np.concatenate([fresh[name], LOG[name]]) for name in LOG}) == 500
    assert left_out(policy, fresh) == 0


def test_seen_rows_with_another_reward_or_a_key(policy):
    keyed = LOG | {"user": np.arange(500) // 2}
    assert left_out(policy, without(LOG, "reward"), reward="visit") == 500
    assert left_out(policy, keyed, episode="user") == 250
    trained = bt.train(bt.read(keyed, episode="user", **READING), algorithm="constant", gamma=0)
    assert left_out(trained, without(keyed, "reward"), episode="user", reward="visit") == 250
    assert left_out(trained, made(500, 1) | {"user": keyed["user"]}, episode="user") == 0


def test_seen_rows_cannot_be_told_where_few_are_distinct():
    trained = bt.train(bt.read(LOG, features=["shop"]), algorithm="linear")
    found = bt.evaluate(trained, bt.read(made(500, 1), features=["shop"]))
    assert found.diagnostics["episodes"] == 500
    assert any("could not be checked" in reason for reason in found.reasons)


def test_fresh_rows_that_match_by_chance_are_kept():
    old, new = (log | {"x": (log["x"] * 1500).round()} for log in (made(1000, 2), made(1000, 3)))
    trained = bt.train(bt.read(old, **READING), algorithm="linear")
    assert left_out(trained, new) == 0
    assert left_out(trained, rows_of(old, slice(None, None, -1))) == 1000


def test_a_stage_that_has_not_seen_an_episode_stands_in():
    log = made(1500, 4)
    logs = bt.read(log, **READING)
    trained, episodes = bt.train(logs), logs.block(0)
    acting = seen_by(trained, episodes).acting
    for number, stage in enumerate(trained.stages):
        assert (acting == number).any()
        assert not np.isin(episodes.identity[acting == number], stage.trained_on).any()
    found = bt.evaluate(trained, logs)
    assert found.diagnostics["left_out"]["trained_on"] == pytest.approx(300, abs=50)
    assert found.diagnostics["staged"] == found.diagnostics["episodes"]
    assert any("a stage" in reason for reason in found.reasons)
    assert any("refitted" in each for each in found.assumptions)
    backwards = bt.read(rows_of(log, slice(None, None, -1)), **READING).block(0)
    assert seen_by(trained, backwards).acting.tolist() == acting[::-1].tolist()
