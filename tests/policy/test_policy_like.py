"""Plain rules stand for a policy."""

import csv

import numpy as np
import pytest

import backtrail as bt
from backtrail.policy import as_policy
from backtrail.spec import LogError, LogSpec, OptionError, PolicyError
from tests.policy.examples import LABELS, PLAN, PRICES, X, chances

SPEC = LogSpec(features=(X, PLAN), actions=LABELS)


@pytest.mark.parametrize("name", ["uniform", "random"])
def test_uniform_stays_uniform_among_the_allowed(name):
    policy = as_policy(name, SPEC).with_rule(sample=False)
    answers = policy.act([{"allowed": None}, {"allowed": ["a", "c"]}], probabilities=True)
    np.testing.assert_allclose(chances(answers), [[1 / 3] * 3, [0.5, 0, 0.5]])


def test_always_draws_evenly_where_its_action_is_forbidden():
    answers = as_policy("always:b", SPEC).act(
        [{"allowed": None}, {"allowed": ["a", "c"]}], probabilities=True
    )
    assert chances(answers).tolist() == [[0, 1, 0], [0.5, 0, 0.5]]


def test_continuous_rules_keep_the_logs_units():
    spec = LogSpec(features=(X,), actions=PRICES)
    assert as_policy("always:620", spec).act({"x": 0})["action"] == pytest.approx(620)
    drawn = as_policy("uniform", spec).act({"x": np.zeros(2000)}, seed=0)
    assert np.quantile(drawn["action"], [0.1, 0.9]) == pytest.approx([320, 480], abs=5)
    assert drawn["propensity"] == pytest.approx(1 / 200, rel=1e-4)


def test_a_function_sees_the_raw_columns_and_cannot_be_saved(tmp_path):
    policy = as_policy(lambda c: np.where((c["x"] > 100) & (c["plan"] == "paid"), "c", "a"), SPEC)
    rows = [{"x": 101, "plan": "paid"}, {"x": 99, "plan": "paid"}, {"x": 101, "plan": None}]
    assert [row["action"] for row in policy.act(rows)] == list("caa")
    assert policy.act({k: [v] * 300 for k, v in rows[0].items()})["action"][0] == "c"
    with pytest.raises(PolicyError, match="cannot be saved"):
        policy.save(tmp_path / "policy")


def test_a_column_may_name_an_action_that_the_log_never_took():
    log = {"x": [1, 2], "pick": ["a", "z"], "action": ["a", "b"], "reward": [0, 1]}
    episodes = bt.read(log, extras="pick").load()
    ((_, distribution),) = as_policy("column:pick", episodes).distributions_over(episodes)
    assert distribution.actions.labels == ("a", "b", "z")
    assert sorted(distribution.probabilities.tolist()) == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises(LogError, match="'z', which is not an action"):
        as_policy("column:pick", episodes.spec).act({"pick": "z"})
    with pytest.raises(OptionError, match="cannot stand for a policy"):
        as_policy(7)


def test_act_starts_an_experiment_without_a_policy(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("user,pick\n1,mail\n2,none\n")

    def act(*arguments):
        outcome = cli("act", *arguments, "rows.csv", "--out", "out.csv")
        assert outcome.status == 0, outcome.err
        rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
        return [(row["action"], float(row["propensity"])) for row in rows]

    assert set(act("uniform", "--actions", "mail,none")) <= {("mail", 0.5), ("none", 0.5)}
    assert act("always:mail") == [("mail", 1)] * 2
    assert act("column:pick", "--actions", "mail,none") == [("mail", 1), ("none", 1)]
    assert "--actions a,b,c" in cli("act", "uniform", "rows.csv", "--out", "out.csv").err
