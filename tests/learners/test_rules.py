import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import backtrail as bt
from backtrail.learners import find_learner
from backtrail.learners.rules.columns import roundest
from backtrail.learners.rules.search import Search
from backtrail.spec import OptionError, TrainOptions


def brute_force(bins, scores, depth, fewest, penalty):
    """The highest sum of scores, less the penalties, over every tree."""
    best = scores.sum(axis=1).max()
    for column in bins if depth else ():
        for threshold in np.unique(column):
            sides = column <= threshold, column > threshold
            if min(side.sum() for side in sides) >= fewest:
                parts = [
                    brute_force(bins[:, s], scores[:, s], depth - 1, fewest, penalty) for s in sides
                ]
                best = max(best, sum(parts) - penalty)
    return best


def earned(split, bins, scores, fewest, penalty):
    if split is None:
        return scores.sum(axis=1).max()
    left = bins[split.column] <= split.bin
    assert fewest <= left.sum() <= len(left) - fewest
    sides = (split.left, left), (split.right, ~left)
    return (
        sum(earned(s, bins[:, own], scores[:, own], fewest, penalty) for s, own in sides) - penalty
    )


@given(
    seed=st.integers(0, 10_000),
    shape=st.tuples(st.integers(1, 4), st.integers(2, 4), st.integers(2, 30)),
    depth=st.sampled_from([1, 2, 2]),
    fewest=st.sampled_from([1, 4]),
    penalty=st.sampled_from([0.0, 0.7]),
)
def test_the_search_equals_brute_force(seed, shape, depth, fewest, penalty):
    rng, (columns, actions, rows) = np.random.default_rng(seed), shape
    bins, scores = rng.integers(6, size=(columns, rows)), rng.normal(size=(actions, rows))
    tree = Search(bins, scores, fewest, penalty).best(depth)
    best = brute_force(bins, scores, depth, fewest, penalty)
    assert earned(tree, bins, scores, fewest, penalty) == pytest.approx(best)


def test_a_deeper_tree_finds_what_depth_two_cannot():
    bins = np.indices((2, 2, 2)).reshape(3, -1)
    scores = np.stack([np.zeros(8), np.where(bins.all(axis=0), 1.0, -1.0)])
    assert earned(Search(bins, scores).best(2), bins, scores, 1, 0) == 0
    scores[1, 6] = -0.5
    assert earned(Search(bins, scores).best(3), bins, scores, 1, 0) == 1


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(17, 23, 20), (0.412, 0.43, 0.42), (-0.2, 0.1, 0), (3, 4, 3), (-1260.5, -1100, -1200)],
)
def test_thresholds_are_round(low, high, expected):
    assert roundest(low, high) == expected


def customers(rows=3000):
    rng = np.random.default_rng(0)
    return {
        "age": rng.integers(18, 70, rows),
        "plan": rng.choice(["free", "gold", "plus", "team", "trial"], rows),
        "income": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(50_000, 9000, rows)),
        "member": rng.random(rows) < 0.5,
    }


def unjudged(logs, **options):
    """Without the stages and the verdict, which take five times as long."""
    return find_learner("rules")(logs, TrainOptions.parse(options))


def trained(best, table=None, train=unjudged, **options):
    """On a log in which the best action pays 1, and the others nothing."""
    table, rng = table or customers(), np.random.default_rng(1)
    action = rng.choice(np.unique(best), len(best))
    log = table | {"action": action, "reward": (action == best) + rng.normal(0, 0.1, len(best))}
    return train(bt.read(log, propensity="uniform"), algorithm="rules", **options)


def printed(policy):
    return {rule["when"]: rule["action"] for rule in policy.training["rules"]}


def test_rules_are_in_the_users_columns_units_and_labels(tmp_path):
    table = customers()
    paying = np.isin(table["plan"], ["gold", "team"])
    best = np.where(
        table["age"] <= 40,
        np.where(paying, "call", "none"),
        np.where(table["member"], "mail", "none"),
    )
    policy = trained(best, train=bt.train)
    rules = printed(policy)
    assert rules.pop("age > 40 and member is true") == "mail"
    assert rules.pop("age > 40 and member is false") == "none"
    assert {action: when for when, action in rules.items()}["call"] in (
        'plan is one of "gold", "team" and age <= 40',
        'plan is none of "free", "plus", "trial" and age <= 40',
    )
    shares = {rule["action"]: rule["share"] for rule in policy.training["rules"]}
    assert shares["call"] == pytest.approx(np.mean(best == "call"))
    assert policy.training["evaluation"]["verdict"] == "better"
    policy.save(tmp_path / "rules")
    assert list(bt.load(tmp_path / "rules").act(table)["action"]) == list(best)


def test_rules_say_where_missing_values_go():
    income = customers()["income"]
    assert printed(trained(np.where(np.isnan(income), "ask", "none"))) == {
        "income is missing": "ask",
        "income is not missing": "none",
    }
    policy = trained(np.where(income > 60_000, "call", "none"), set={"depth": 1})
    below, above = printed(policy)
    threshold = float(re.fullmatch(r"income > (\d+)", above)[1])
    assert below == f"income <= {threshold:.0f} (or missing)" and abs(threshold - 60_000) < 1000
    rows = [
        {"age": 30, "plan": "new", "member": True, "income": x}
        for x in (threshold, threshold + 0.01, None)
    ]
    assert [row["action"] for row in policy.act(rows)] == ["none", "call", "none"]


def test_two_thresholds_on_one_column_are_one_range():
    age = customers()["age"]
    assert printed(trained(np.where((age > 30) & (age <= 50), 1, 0)))["30 < age <= 50"] == 1


def test_one_action_for_all_is_one_rule():
    rng = np.random.default_rng(1)
    action = rng.choice(["mail", "none"], 3000)
    log = customers() | {"action": action, "reward": (action == "mail") + rng.normal(size=3000)}
    assert printed(unjudged(bt.read(log), algorithm="rules")) == {"always": "mail"}


def test_rules_for_a_dose():
    rng = np.random.default_rng(0)
    heavy, dose = rng.random(3000) < 0.5, rng.uniform(0, 10, 3000)
    log = {
        "heavy": heavy,
        "action": dose,
        "reward": -((dose - 3 - 4 * heavy) ** 2) + rng.normal(size=3000),
    }
    rules = printed(unjudged(bt.read(log), algorithm="rules"))
    assert rules == pytest.approx({"heavy is false": 3, "heavy is true": 7}, abs=0.5)


@pytest.mark.parametrize("setting", [{"depth": 0}, {"depth": "deep"}, {"depth": 99}, {"width": 2}])
def test_a_wrong_setting_is_refused(setting):
    with pytest.raises(OptionError, match="depth"):
        trained(np.array(["a", "b"] * 1500), set=setting)
