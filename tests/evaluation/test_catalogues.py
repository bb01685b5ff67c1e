"""Logs in which each action is rare."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import backtrail as bt
from backtrail.evaluation.own_effects import OwnEffects
from backtrail.evaluation.study import Study
from backtrail.policy import Policy, Regression
from backtrail.regression import AdditiveModel
from backtrail.spec import DiscreteActions
from benchmarks.calibration_traps import TRAPS, Market
from tests.evaluation.logs import holds, without

ITEMS, ROWS = 300, 4000
STYLE = np.linspace(-1, 1, ITEMS)
TABLE = {"item": np.arange(ITEMS), "style": STYLE}
POOLED = "pooled_doubly_robust"


def shop(seed=0):
    """Items are drawn evenly, and pay x times their style. So the best item pays |x|: 0.5 on average."""
    rng = np.random.default_rng(seed)
    x, item = rng.uniform(-1, 1, ROWS), rng.integers(ITEMS, size=ROWS)
    reward = x * STYLE[item] + 0.4 * rng.normal(size=ROWS)
    return {"x": x, "item": item, "reward": reward, "propensity": np.full(ROWS, 1 / ITEMS)}


def read(log, table=TABLE, **options):
    return bt.read(log, action="item", action_table=table, **options)


def ends(row):
    """One of the ten items at the right end of the styles, whose mean size is 0.97."""
    place = (np.abs(row["x"]) * 1000).astype(int) % 10
    return np.where(row["x"] > 0, ITEMS - 1 - place, place)


@pytest.fixture(scope="module")
def trained():
    return bt.train(read(shop()), algorithm="linear")


@pytest.mark.parametrize(("logged", "memory"), [(True, None), (False, "500MB")])
def test_many_labels(logged, memory):
    """One array of rows by labels would take 1 GB in 32 bits."""
    rng, peak = np.random.default_rng(0), np.linspace(-2, 2, 5000)
    label, x = rng.integers(5000, size=50_000), rng.uniform(-2, 2, 50_000)
    log = {"x": x, "action": label, "reward": x + rng.normal(size=len(x))}
    logs = bt.read(
        log | ({"propensity": np.full(len(x), 1 / 5000)} if logged else {}), actions=range(5000)
    )
    coding = bt.fit_coding(logs)
    assert coding.actions == DiscreteActions(labels=tuple(range(5000)), declared=True)
    policy = Policy.of(coding, Regression(AdditiveModel(-(peak**2), 2 * peak[None])))
    tracemalloc.start()
    found = bt.evaluate(policy, logs, memory=memory)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < 300e6
    assert found.diagnostics["rows"] == 50_000
    assert found.verdict == "unclear" and found.reasons[0].startswith("Little overlap")
    assert "--action-table" in found.to_dict()["would_settle"][0]


def test_many_labels_without_a_table_are_judged_by_their_weights():
    """Even labels pay 1, so a policy that draws evenly among them gains 0.5."""
    log = shop()
    log["reward"] = 1.0 * (log["item"] % 2 == 0)
    chances = dict.fromkeys(range(0, ITEMS, 2), 2 / ITEMS)
    found = bt.evaluate(
        lambda _: chances, read(log, None, action_kind="discrete"), limit="share:0<=0.01"
    )
    assert found.diagnostics["headline"] == "doubly_robust" and POOLED not in found.estimators
    assert holds(found.difference, 0.5) and found.difference.low > 0.45
    assert found.limits[0]["value"]["estimate"] == pytest.approx(2 / ITEMS, abs=0.002)


@pytest.mark.parametrize("log", [shop(), without(shop(), "propensity")])
def test_similar_actions_are_pooled_and_the_verdict_says_so(log):
    found = bt.evaluate(ends, read(log))
    assert found.verdict == "better" and holds(found.difference, 0.485)
    assert found.diagnostics["headline"] == POOLED and found.diagnostics["never_logged_share"] == 0
    assert (
        found.diagnostics["effective_sample_size"] < 20 < found.diagnostics["effective_decisions"]
    )
    reliable = {name: each["reliable"] for name, each in found.to_dict()["estimators"].items()}
    assert reliable[POOLED] and not reliable["doubly_robust"]
    assert any("rests on that" in reason for reason in found.reasons)
    assert any("pooled" in assumption for assumption in found.assumptions)
    assert 1 <= len(found.comparisons) <= 3


def test_the_plain_estimate_leads_where_it_is_as_precise():
    found = bt.evaluate("uniform", read(shop()))
    assert found.diagnostics["headline"] == "doubly_robust" and POOLED in found.estimators
    assert not any("pooled" in assumption for assumption in found.assumptions)


def test_weights_outcomes_limits_and_minimise_hold_under_pooling():
    """Rows with x > 0 weigh 3 and pay 2x, which makes the mean gain 0.97 * (3 * 1 + 0.5) / 4."""
    log = shop()
    is_right = log["x"] > 0
    log["reward"] = -log["reward"] * (1 + is_right)
    log |= {"w": 1.0 + 2 * is_right, "style_shown": STYLE[log["item"]] + log["reward"] / 100}
    logs = read(log, weight="w", outcomes="style_shown", minimise=True)
    found = bt.evaluate(ends, logs, limit=["style_shown>=0.1", "share:0<=0.01"])
    assert holds(found.difference, -0.849) and found.difference.high < 0
    assert found.outcomes["style_shown"]["value"]["estimate"] == pytest.approx(0.485, abs=0.04)
    assert [each["holds"] for each in found.limits] == [True, False]


def test_episodes_are_pooled_too():
    """Two steps, which are alike."""
    log = shop() | {"episode": np.arange(ROWS) // 2, "time": np.arange(ROWS) % 2}
    found = bt.evaluate(ends, read(log, ends="terminated"), gamma=1)
    assert found.verdict == "better" and holds(found.difference, 0.97)
    assert found.diagnostics["headline"] == POOLED


def test_terms_are_those_of_the_pooled_verdict():
    comparison = Study.of(read(shop()), gamma=0).compare(ends)
    mean, shown = comparison.terms.mean(), comparison.shown()[2]
    assert comparison.is_pooled and mean.estimate == pytest.approx(shown.estimate)
    assert mean.low <= shown.low + 1e-9


def test_a_newer_table_is_judged_by_similar_logged_actions(trained, tmp_path):
    newer = {"item": [1000, 1001, 1002], "style": [-0.9, 0.0, 0.9]}
    found = bt.evaluate(trained, shop(seed=1), action_table=newer)
    assert found.verdict == "better" and holds(found.difference, 0.45)
    assert found.diagnostics["never_logged_share"] == pytest.approx(1)
    assert any("100% of the choices" in reason for reason in found.reasons)
    assert any("never logged" in assumption for assumption in found.assumptions)
    same = bt.evaluate(trained.with_action_table(newer), read(shop(seed=1)))
    assert same.difference.estimate == pytest.approx(found.difference.estimate)
    found.report(tmp_path / "report.html")
    assert "With similar actions pooled" in (tmp_path / "report.html").read_text()


def test_actions_unlike_any_logged_one_are_not_judged(trained):
    newer = {"item": [0, 1001], "style": [-1.0, 3.0]}
    found = bt.evaluate(trained, read(shop(seed=1), newer))
    assert found.verdict == "unclear" and found.difference.low is None
    assert found.diagnostics["unsupported_share"] == pytest.approx(0.5, abs=0.05)
    assert "unlike those of any logged action" in found.reasons[0]


@pytest.mark.parametrize(
    "name",
    [
        "logger takes only the best 10%",
        "policy takes bad items of good clusters",
        "policy takes unappealing items of good clusters",
        "the same, with candidates",
    ],
)
def test_features_that_miss_what_matters_give_no_better(name):
    """The features alone promise a gain of several standard errors, and the true gain is 0."""
    trap = replace(TRAPS[name], items=400, rows=8000, appeal=2 * TRAPS[name].appeal)
    market = Market(trap, seed=0)
    comparison = market.compare()
    assert market.gain == pytest.approx(0, abs=1e-9)
    assert comparison.verdict == "unclear"
    assert comparison.target.values.v.mean() - comparison.base.value > 0.2


def test_own_effects_are_the_mean_product_of_residuals_that_share_an_action():
    effects = OwnEffects(np.array([0, 0, 1, 1, 2]), np.ones(5), np.array([1.0, 3, -2, -1, 9]))
    assert effects.variance()[0] == pytest.approx((1 * 3 + 2 * 1) / 2)
