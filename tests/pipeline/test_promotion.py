from pathlib import Path

import numpy as np
import pytest

import backtrail as bt
from backtrail.pipeline import Project
from backtrail.pipeline.config import Promotion
from backtrail.pipeline.promotion import decide
from backtrail.pipeline.steps import read_output
from tests.pipeline.projects import bandit_day, column, configure, deliver, deliver_days, end_of


def judging(folder, rule="better", **promotion):
    return configure(
        folder, schedule={"window": 1}, promotion={"rule": rule, "held_out": 0.3, **promotion}
    )


def test_only_a_policy_that_beats_the_live_one_is_promoted(tmp_path, with_reports):
    deliver_days(tmp_path, [1, 2], rows=1000)
    deliver_days(tmp_path, [3], rows=1000, pays={"email": 1, "push": 0})
    status = judging(tmp_path).run(end_of(3))
    assert column(status, "verdict") == ["better", "unclear", "better"]
    assert column(status, "promoted") == [True, False, True]
    assert column(status, "against") == [None, 1, 1]
    # With its exploration, a policy takes the paying offer 95% of the time.
    gains = [run["difference"]["estimate"] for run in status["runs"]]
    assert gains == pytest.approx([0.45, 0, 0.9], abs=0.06)
    assert "Better" in Path(status["runs"][0]["report"]).read_text()


def test_the_gain_must_clear_the_margin(tmp_path):
    deliver_days(tmp_path, [1], rows=1000)
    status = judging(tmp_path, margin=0.46).run(end_of(1))
    assert (status["runs"][0]["verdict"], status["current"]) == ("better", None)
    assert "margin of 0.46" in status["runs"][0]["reason"]


def test_a_verdict_of_better_at_95_percent_is_not_enough():
    def judged(bound):
        return {"summary": {"verdict": "better", "lower_bound": bound, "against": 3}}

    promoted = [decide(Promotion.parse({}), [], judged(bound))[0] for bound in (None, -0.1, 0, 0.1)]
    assert promoted == [False, False, False, True]


def test_the_bound_spends_five_percent_over_thirty_runs(tmp_path):
    noise = np.random.default_rng(0).normal(size=1000)
    day = bandit_day(1, 1000)
    deliver(tmp_path, "day", bandit_day(1, 1000, reward=day["reward"].to_numpy() + noise))
    run = judging(tmp_path).run(end_of(1))["runs"][0]
    gain = run["difference"]
    # The normal quantiles of 0.05 / 30 and of 0.025.
    ratio = (gain["estimate"] - run["lower_bound"]) / (gain["estimate"] - gain["low"])
    assert ratio >= 2.935 / 1.96 - 0.02


def test_manual_promotion_and_rollback(tmp_path, cli):
    deliver_days(tmp_path, [1, 2], rows=1000)
    status = judging(tmp_path, "manual").run(end_of(3))
    assert (column(status, "verdict"), status["current"]) == (["better", "better", None], None)
    assert "Run 3 has no policy" in cli("promote", tmp_path, 3).err
    first = cli("promote", tmp_path, "--run", 1, "--json").json["current"]
    assert cli("promote", tmp_path, "--json").json["live_run"] == 2
    back = cli("rollback", tmp_path, "--json").json
    assert (back["current"], column(back, "rolled_back")) == (first, [False, True, False])
    assert cli("rollback", tmp_path).status == 2
    assert cli("rollback", tmp_path, "--clear", "--json").json["current"] is None
    assert not (tmp_path / "current").is_symlink()


def test_episodes_that_an_ancestor_saw_under_another_rule_are_no_evidence(tmp_path):
    deliver_days(tmp_path, [1], rows=1000)
    configure(tmp_path).run(end_of(1))
    deliver_days(tmp_path, [2], rows=100)
    project = configure(tmp_path, promotion={"rule": "better", "held_out": 0.3})
    project.run(end_of(2))
    diagnostics = read_output(project.path, 2, "evaluate").result["evaluation"]["diagnostics"]
    assert 15 < diagnostics["episodes"] < 45
    assert diagnostics["left_out"]["trained_on"] == 0


@pytest.mark.parametrize(
    ("columns", "message", "promoted"),
    [
        ({}, None, True),
        ({"x": None}, "The column 'x' is missing from the newest period.", False),
        ({"y": np.ones(200)}, "The column 'y' is new.", True),
        ({"x": np.linspace(0.5, 1.5, 200)}, "The mean of 'x' moved from 0.", True),
        ({"x": np.linspace(0, 100, 200)}, "to 50 in period 2.", False),
        ({"reward": np.resize([0, 100], 200)}, "'reward' moved from 0.5 to 50", False),
        ({"reward": np.zeros(200)}, "'reward' moved from 0.5 to 0 ", False),
        ({"plan": ["paid"] * 200}, "'plan' is 'free' in 0% of rows, after 50%.", True),
    ],
)
def test_changes_are_reported_and_unsafe_ones_stop_promotion(tmp_path, columns, message, promoted):
    usual = {"plan": ["free", "paid"] * 100}
    deliver(tmp_path, "1", bandit_day(1, 200, **usual))
    deliver(tmp_path, "2", bandit_day(2, 200, **usual | columns))
    run = configure(tmp_path).run(end_of(2))["runs"][1]
    assert message in " ".join(run["warnings"]) if message else not run["warnings"]
    assert run["promoted"] == promoted


def test_a_change_of_units_stops_promotion_while_the_window_mixes_them(tmp_path):
    deliver_days(tmp_path, [1], rows=200)
    deliver_days(tmp_path, [2, 3, 4], rows=200, pays={"email": 0, "push": 100})
    status = configure(tmp_path).run(end_of(4))
    assert column(status, "promoted") == [True, False, False, True]


def test_a_column_that_is_gone_for_good_can_be_let_go(tmp_path):
    deliver_days(tmp_path, [1], y=np.arange(40))
    deliver_days(tmp_path, [2, 3])
    tables = {"schedule": {"window": 1}}
    status = configure(tmp_path, **tables).run(end_of(2))
    assert status["live_run"] == 1
    assert "The column 'y' is missing" in status["runs"][1]["reason"]
    assert configure(tmp_path, logs={"ignore": ["y"]}, **tables).run(end_of(3))["live_run"] == 3


def test_a_rollback_during_a_run_is_not_overruled_by_stale_evidence(tmp_path, monkeypatch):
    deliver_days(tmp_path, [1], rows=1000)
    deliver_days(tmp_path, [2], rows=1000, pays={"email": 1, "push": 0})
    judging(tmp_path).run(end_of(1))
    monkeypatch.setattr(bt.Evaluation, "report", lambda *_: Project(tmp_path).rollback(clear=True))
    status = Project(tmp_path).run(end_of(2))
    assert (status["runs"][1]["verdict"], status["current"]) == ("better", None)
