import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

import backtrail as bt
from backtrail.learners.registry import find_learner
from backtrail.spec import OptionError, TrainOptions
from benchmarks.signoff.processes import LIMITED, Fatigue, chances_of

BUDGET, OFFERS = LIMITED["budget"], LIMITED["budget, three actions"]


def logs_of(process, size=4000, **reading):
    return bt.read(process.log(np.random.default_rng(0), size), **process.reading | reading)


def fit(logs, **options):
    """Without the stages and the verdict, which take five times as long."""
    options = TrainOptions.parse({"algorithm": "linear"} | options)
    return find_learner(options.algorithm)(logs, options)


def trained(process, size):
    return fit(logs_of(process, size), limit=process.limits, **process.training)


def shares(policy, process=BUDGET):
    features, _ = process.means(20_000, np.random.default_rng(1))
    return dict(
        zip(process.labels, chances_of(policy, features, process.labels).mean(axis=0), strict=True)
    )


@pytest.mark.parametrize("name", ["budget", "share, exploring", "budget and share", "guardrail"])
def test_a_limit_holds_on_new_users_at_nearly_the_best_gain(name):
    policy = trained(LIMITED[name], 15_000)
    gain, used = LIMITED[name].truth(policy)
    assert max(used) <= 1.01 and gain > 0.85


def test_train_proves_the_limits_that_it_meets():
    limits = ["cost<=0.04", "unsubscribed<=0.06"]
    policy = bt.train(logs_of(BUDGET, 8000), algorithm="linear", limit=limits)
    assert [limit["holds"] for limit in policy.training["evaluation"]["limits"]] == [True, True]


def test_a_limit_over_episodes():
    process = Fatigue(("cost<=0.2",), kinds=50)
    gain, [used] = process.truth(trained(process, 1000))
    assert used <= 1.05 and gain > 0.75


def test_equal_effects_are_ranked_and_not_drawn(tmp_path):
    policy = trained(LIMITED["share, equal effects"], 4000)
    policy.save(tmp_path / "policy")
    features, _ = BUDGET.means(5000, np.random.default_rng(1))
    acted = bt.load(tmp_path / "policy").act(features)
    assert np.all(acted["propensity"] == 1)
    assert np.mean(acted["action"] == "mail") == pytest.approx(0.19, abs=0.02)


def test_a_constant_meets_shares_by_drawing():
    limits = ["share:call<=0.2", "share:mail<=0.3"]
    policy = fit(logs_of(OFFERS), algorithm="constant", limit=limits)
    assert shares(policy, OFFERS) == pytest.approx({"none": 0.5, "mail": 0.3, "call": 0.2})


def test_a_lower_limit_and_one_relative_to_the_logger():
    at_least = fit(logs_of(BUDGET), limit="share:none>=0.6")
    as_logged = fit(logs_of(BUDGET), limit="cost<=logged-0.01")
    assert 0.59 < shares(at_least)["none"] < 0.64
    assert 0.34 < shares(as_logged)["mail"] < 0.4


def test_a_share_of_zero_holds_beyond_the_logged_rows():
    policy = fit(logs_of(BUDGET, 500), limit="share:mail<=0")
    assert policy.act({f"x{place}": 15.0 for place in range(5)})["action"] == "none"


def test_a_limit_that_does_not_bind_changes_nothing():
    free, limited = (fit(logs_of(BUDGET), limit=x) for x in ((), "cost<=5"))
    assert shares(limited) == pytest.approx(shares(free), abs=0.005)


def test_rules_keep_a_budget():
    process = replace(BUDGET, training={"algorithm": "rules"})
    policy = trained(process, 6000)
    gain, [used] = process.truth(policy)
    assert used <= 1 and gain > 0.8
    assert {rule["action"] for rule in policy.training["rules"]} == {"mail", "none"}


def test_a_rule_draws_at_random_where_no_split_fits_the_budget():
    rng = np.random.default_rng(0)
    member, mailed = rng.random((2, 2000)) < 0.5
    log = {"member": member, "action": mailed * 1, "reward": mailed * (2 * member - 1.0)}
    log["reward"] += rng.normal(size=2000)
    rules = fit(bt.read(log), algorithm="rules", limit="share:1<=0.2").training["rules"]
    assert rules[0]["action"] == 0
    assert re.fullmatch(r"at random: 0 6\d\.\d%, 1 3\d\.\d%", rules[1]["action"])


def test_a_guardrail_on_a_dose():
    rng = np.random.default_rng(0)
    x, dose = rng.normal(size=4000), rng.uniform(0, 10, 4000)
    noise = rng.normal(size=(2, 4000))
    log = {"x": x, "action": dose, "reward": dose + noise[0], "nausea": 0.5 * dose + noise[1]}
    policy = fit(bt.read(log, outcomes="nausea"), limit="nausea<=3")
    assert 5 < np.mean(policy.act({"x": x}, seed=0)["action"]) <= 6


@pytest.mark.parametrize(
    ("limits", "explore", "nearest"),
    [
        (["cost<=0.005"], 0.2, ["cost<=0.01"]),  # Half of the exploring mails, at 0.1 each.
        (["share:mail>=0.95"], 0.2, ["share:mail>=0.9"]),
        (["share:mail>=0.5", "cost<=0.02"], 0, None),
    ],
)
def test_impossible_limits_get_the_nearest_that_can_be_met(limits, explore, nearest):
    options = {"algorithm": "constant", "explore": explore}
    with pytest.raises(OptionError, match="No policy can meet") as error:
        bt.train(logs_of(BUDGET), limit=limits, **options)
    offered = shlex.split(re.search(r"can be met is (.*)\.$", str(error.value))[1])[1::2]
    assert offered in (
        [nearest] if nearest else [["share:mail>=0.2", limits[1]], [limits[0], "cost<=0.05"]]
    )
    policy = bt.train(logs_of(BUDGET), limit=offered, **options)
    assert all(limit["holds"] for limit in policy.training["evaluation"]["limits"])


def test_an_impossible_guardrail():
    with pytest.raises(OptionError, match=r"nearest.*unsubscribed<=0\.0[12]"):
        bt.train(logs_of(BUDGET), algorithm="linear", limit="unsubscribed<=0.001")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit": "unsubscribe<=0.1"}, "unsubscribed"),
        ({"limit": "share:post<=0.1"}, "no action 'post'"),
        ({"limit": "cost<=0.1", "sample": True}, "--explore"),
        ({"limit": "cost<=0.1", "algorithm": "dqn"}, "linear"),
    ],
)
def test_what_cannot_be_priced_is_refused(options, words):
    with pytest.raises(OptionError, match=words):
        bt.train(logs_of(BUDGET, 300), **{"algorithm": "linear"} | options)
