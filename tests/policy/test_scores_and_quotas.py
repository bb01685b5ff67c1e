import csv
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from backtrail.policy import Policy, Regression, as_policy
from backtrail.policy.quotas import Shortlist, within_quotas
from backtrail.regression import AdditiveModel
from backtrail.spec import BacktrailWarning, DiscreteActions, OptionError, ReadOptions
from tests.policy.examples import PRICES, fixed_policy, make_coding, priced

CODING = make_coding(centre=0.0, scale=1.0)
# a is worth 10, b is worth 10 + x, and c is worth 9 + x.
LINE = Policy.of(
    CODING, Regression(AdditiveModel(np.array([10.0, 10, 9]), np.array([[0.0, 1, 1]])))
)


def scores_of(answer):
    return [answer[f"score_{label}"] for label in "abc"]


def test_scores_are_values_in_the_rewards_units_before_any_price():
    answer = priced(LINE, (1, [0, -5, -5])).act({"x": 2}, scores=True)
    assert (answer["action"], scores_of(answer)) == ("a", [10, 12, 11])
    assert scores_of(LINE.act({"x": 2, "allowed": ["a", "c"]}, scores=True)) == [10, None, 11]
    lower_is_better = LINE.replace(read_options=ReadOptions(minimise=True))
    assert scores_of(lower_is_better.act({"x": 2}, scores=True)) == [-10, -12, -11]


def test_only_a_network_of_values_has_scores():
    network = fixed_policy([1, 2, 0])  # Its coding scales rewards by 3.
    answer = network.replace(training={"algorithm": "cql"}).act({"x": 0}, scores=True)
    assert scores_of(answer) == [3, 6, 0]
    for policy in (network.replace(training={"algorithm": "bc"}), as_policy("uniform", LINE.spec)):
        with pytest.raises(OptionError, match="predicts no values"):
            policy.act({"x": 0}, scores=True)
    with pytest.raises(OptionError, match="continuous"):
        fixed_policy([0], PRICES).act({"x": 0}, scores=True)


def test_at_most_goes_to_the_rows_that_gain_most(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LINE.save("policy")
    (tmp_path / "rows.csv").write_text("x\n0.5\n4\n-1\n3\n0.2\n")
    cli(
        "act",
        "policy",
        "rows.csv",
        "--out",
        "out.csv",
        "--at-most",
        "b=2",
        "--at-most",
        "c=0",
        "--scores",
    )
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["action"] for row in rows] == list("ababa")
    assert list(rows[0]) == ["x", "action", "propensity", "score_a", "score_b", "score_c"]
    # A quota is no target: nobody gets b who does better without.
    assert LINE.act({"x": [-1, 2]}, at_most={"b": 5})["action"].tolist() == ["a", "b"]


def test_among_equal_rows_the_first_keep_the_action():
    acted = LINE.act(pa.table({"x": [2.0] * 1000}), at_most={"b": 10, "c": 20})[
        "action"
    ].to_pylist()
    assert [acted.count(label) for label in "abc"] == [970, 10, 20]
    assert LINE.act({"x": [2] * 4}, at_most={"b": 2})["action"].tolist() == list("bbcc")


@given(seed=st.integers(0, 10**6), limited=st.integers(1, 4), coarse=st.booleans())
def test_quotas_lose_no_more_than_the_best_assignment(seed, limited, coarse):
    rng, actions = np.random.default_rng(seed), DiscreteActions(labels=tuple("abcd"))
    scores = (rng.normal(size=(40, 4)) + rng.normal(size=4)).round(0 if coarse else 6)
    scores[(rng.random((40, 4)) < 0.2) & (np.arange(4) != rng.integers(4, size=(40, 1)))] = -np.inf
    quotas = {int(label): int(rng.integers(20)) for label in rng.permutation(4)[:limited]}
    seats = np.repeat(np.arange(4), [quotas.get(label, 40) for label in range(4)])
    try:
        rows, chosen = linear_sum_assignment(-scores[:, seats])
    except ValueError:
        rows = chosen = ()
    shortlist = Shortlist(quotas, 40)
    shortlist.put(slice(None), scores.argmax(1), scores.copy())
    if len(rows) < 40:
        with pytest.raises(OptionError, match="cannot be met"):
            within_quotas(scores.argmax(1), shortlist, actions)
        return
    action = within_quotas(scores.argmax(1), shortlist, actions)
    assert all(np.sum(action == label) <= most for label, most in quotas.items())
    assert scores[rows, action].sum() == pytest.approx(scores[rows, seats[chosen]].sum(), abs=1e-6)


def test_a_policy_that_explores_keeps_its_draws_and_loses_its_propensities():
    policy, rows = LINE.with_rule(explore=0.5), {"x": np.full(300, 2.0)}
    drawn = policy.act(rows, seed=0)["action"]
    with pytest.warns(BacktrailWarning, match="no propensity"):
        limited = policy.act(rows, seed=0, at_most={"b": 50})
    assert np.sum(limited["action"] == "b") == 50
    assert (limited["action"] == drawn)[drawn != "b"].all()
    assert np.isnan(limited["propensity"]).all()


@pytest.mark.parametrize(
    ("at_most", "message"),
    [
        ({"bb": 1}, "no action 'bb'"),
        ({"b": -1}, "whole number"),
        (["b"], "LABEL=N"),
        ({"b": 0.5}, "whole"),
    ],
)
def test_a_bad_quota_is_refused(at_most, message):
    with pytest.raises(OptionError, match=message):
        LINE.act({"x": 0}, at_most=at_most)


def test_many_labels():
    """All the scores together would take 400 MB."""
    coding = make_coding(actions=DiscreteActions(labels=tuple(range(5000))), centre=0.0, scale=1.0)
    peak = np.linspace(-2, 2, 5000)  # Each label is best where x is nearest to its peak.
    policy = Policy.of(coding, Regression(AdditiveModel(-(peak**2), 2 * peak[None])))
    labels = np.arange(10_000) % 5000
    tracemalloc.start()
    acted = policy.act(pa.table({"x": peak[labels]}))
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert acted["action"].to_pylist() == labels.tolist()
    assert most < 100e6
