"""Comparisons with simpler policies, further outcomes, and limits."""

import math

import numpy as np
import pytest

import backtrail as bt
from backtrail.evaluation import Interval
from backtrail.evaluation.limits import Limit
from backtrail.spec import OptionError
from tests.evaluation.logs import a_then_b, bandit, holds, sequences, two_rooms


def above_half(features):
    return np.where(features["x"] > 0.5, "a", "b")


def by_name(found):
    return {each["name"]: each for each in found.comparisons}


def test_personalising_pays_only_if_it_beats_every_single_action():
    crossing = bandit(2000, lambda x, a, rng: a * (x - 0.5) * 4 + rng.normal(size=len(x)))
    found = bt.evaluate(above_half, bt.read(crossing))
    assert list(by_name(found)) == ["always:a", "always:b"]
    assert all(holds(Interval(**each["difference"]), 0.5) for each in found.comparisons)
    assert found.reasons[1].startswith("Personalising pays")
    flat = bt.evaluate(
        above_half, bt.read(bandit(2000, lambda x, a, rng: a + rng.normal(size=len(x))))
    )
    assert [each["verdict"] for each in flat.comparisons] == ["worse", "better"]
    assert (
        "One action for everyone does better" in flat.reasons[1] and "always:a" in flat.reasons[1]
    )


def test_a_constant_policy_is_called_one():
    found = bt.evaluate(lambda _: "a", bt.read(bandit(500, lambda x, a, _: a)))
    assert "does not personalise" in found.reasons[1]
    assert by_name(found)["always:a"]["verdict"] == "unclear"


def test_only_the_best_few_of_many_actions_are_compared():
    rng = np.random.default_rng(0)
    item = rng.integers(12, size=3000)
    log = {
        "x": rng.random(3000),
        "action": np.char.add("i", item.astype(str)),
        "reward": item * 1.0,
    }
    found = bt.evaluate("random", bt.read(log, propensity="uniform"))
    assert set(by_name(found)) == {f"always:i{number}" for number in range(7, 12)}


def test_planning_ahead_is_held_against_the_myopic_policy():
    """b pays nothing now, and leads to a state that pays 3. a pays 1, and leads to one that pays 0."""
    log = sequences(1000, 2, lambda step, a: np.where(step, 3 * ~np.roll(a, 1), a))
    log["x"] = np.where(
        log["time"], np.where(np.roll(log["action"], 1) == "b", "rich", "poor"), "s"
    )
    found = bt.evaluate("always:b", bt.read(log), gamma=1)
    assert by_name(found)["myopic"]["difference"]["estimate"] == pytest.approx(2, abs=0.05)
    assert any(reason.startswith("Planning ahead pays") for reason in found.reasons)


@pytest.fixture(scope="module")
def campaign():
    """a earns 1, costs 0.2, and raises the chance of leaving from 10% to 20%."""
    log = bandit(4000, lambda x, a, rng: a + rng.normal(size=len(x)))
    leaves = np.random.default_rng(1).random(4000) < np.where(log["action"] == "a", 0.2, 0.1)
    return bt.read(
        log | {"leaves": leaves * 1.0}, outcomes=["leaves"], action_cost={"a": 0.2, "b": 0}
    )


def test_each_outcome_has_its_value_baseline_and_difference(campaign):
    found = bt.evaluate("always:a", campaign)
    assert holds(found.difference, 0.4)
    assert "reward less cost" in found.quantity
    for part, truth in {"value": 0.2, "baseline": 0.15, "difference": 0.05}.items():
        assert holds(Interval(**found.outcomes["leaves"][part]), truth)
    assert list(found.outcomes["cost"]["value"].values()) == pytest.approx([0.2] * 3)


@pytest.mark.parametrize(
    ("limit", "kept"),
    [
        ("cost<=0.2", True),
        ("cost<=0.19", False),
        ("leaves<=0.25", True),
        ("leaves<=0.2", None),
        ("leaves<=logged", False),
        ("leaves <= logged + 0.1", True),
        ("leaves>=logged", True),
        ("share:a<=0.96", True),
        ("share:a<=0.95", False),
        ("share:b<=0", True),
        ("share:b>=logged-0.1", False),
        ("reward>=0.5", True),
    ],
)
def test_a_limit_that_is_broken_or_unproven_withholds_better(campaign, limit, kept):
    found = bt.evaluate("always:a", campaign, limit=limit)
    assert [(each["limit"], each["holds"]) for each in found.limits] == [(limit, kept)]
    assert found.verdict == ("better" if kept else "unclear")
    assert found.difference.low > 0
    if not kept:
        assert f"{limit} is {'unproven' if kept is None else 'broken'}" in found.reasons[0]
        assert found.lower_bound() == -math.inf


def test_outcomes_add_up_over_episodes_and_shares_are_per_decision():
    log = two_rooms(1000)
    logs = bt.read(log | {"calls": 1.0 + log["time"]}, outcomes="calls", action_cost="a=2,b=0")
    found = bt.evaluate(a_then_b, logs, gamma=1, limit=["share:a<=0.55", "cost<=1.5"])
    assert found.outcomes["calls"]["value"]["estimate"] == pytest.approx(3, abs=0.01)
    assert [each["value"]["estimate"] for each in found.limits] == pytest.approx([0.5, 2], abs=0.01)
    assert [each["holds"] for each in found.limits] == [True, False]


def test_limits_are_parsed():
    assert Limit.parse("share:10% off >= logged-.05") == Limit(
        "share:10% off >= logged-.05", "share:10% off", -1, True, -0.05
    )
    assert Limit.parse("profit>=-1e3").bound == -1000


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        *(
            (text, "Cannot read")
            for text in ("cost<1", "cost<=", "<=1", "cost<=nan", "cost<=logged2")
        ),
        ("share:a<=30", "30% is 0.3"),
        ("share:c<=0.3", "no action 'c'"),
        ("leavs<=1", "no outcome 'leavs'.*leaves"),
    ],
)
def test_bad_limits_are_explained(campaign, limit, message):
    with pytest.raises(OptionError, match=message):
        bt.evaluate("always:a", campaign, limit=limit)
