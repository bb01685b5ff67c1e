"""The gate that judges each period by the policy trained before it."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import backtrail as bt
from backtrail.pipeline import Project
from backtrail.pipeline.cohorts import last_complete
from backtrail.pipeline.layout import policy_folder
from backtrail.pipeline.outlook import periods_to_show
from backtrail.pipeline.sequence import Evidence, Tally
from backtrail.pipeline.steps import read_step
from tests.pipeline.projects import (
    bandit_day,
    column,
    configure,
    deliver,
    deliver_days,
    end_of,
    play,
)

STORED = Path(__file__).parents[1] / "stored" / "version-1"


def gated(folder, logs=(), training=(), schedule=(), **promotion):
    tables = {"logs": dict(logs), "training": dict(training), "schedule": dict(schedule)}
    return configure(folder, promotion={"rule": "better", **promotion}, **tables)


def judged_users(project, run):
    """By period."""
    tallies = read_step(project.path, run, "evaluate")["state"]["gate"]["tallies"]
    return {tally.period: tally.users for tally in Evidence.load(1, tallies).tallies}


def test_a_first_run_promotes_by_stages_and_trains_on_everyone(tmp_path, with_reports):
    project = gated(tmp_path)
    status = play(project, [0.5])
    (run,) = status["runs"]
    assert (run["promoted"], run["verdict"], run["against"]) == (True, "better", None)
    assert len(bt.load(project.current).trained_on) == 1000
    assert judged_users(project, 1)[1] == pytest.approx(800, abs=40)
    # It pushes 95% of the time, and the logger 50%.
    assert status["live"]["forecast"]["low"] < 0.225 < status["live"]["forecast"]["high"]
    assert Path(run["report"]).is_file() and status["notes"] == []


def test_evidence_adds_up_beyond_the_window_and_a_plan_says_how_long(tmp_path, cli):
    project = gated(tmp_path, training={"algorithm": "constant"}, schedule={"window": 2, "keep": 1})
    status = play(project, [0.25] * 2, rows=300)
    assert status["current"] is None and 0 < status["outlook"]["days"] < 60
    assert "more day" in cli("status", tmp_path).out
    while status["current"] is None and len(status["runs"]) < 12:
        status = play(project, [0.25], rows=300)
    users = judged_users(project, status["live_run"])
    assert list(users) == list(range(1, status["live_run"] + 1)) and users[2] == 300


def test_a_period_is_judged_by_a_policy_that_has_not_seen_it(tmp_path):
    """Each day the other offer pays. Trained on a day, a policy gains 0.45 there and loses on the next."""
    for day in range(1, 5):
        deliver_days(tmp_path, [day], rows=100, pays={"email": day % 2, "push": 1 - day % 2})
    project = gated(tmp_path, schedule={"window": 1}, rule="manual")
    gains = [run["difference"]["estimate"] for run in project.run(end_of(4))["runs"]]
    assert gains[1:] == pytest.approx([-0.45] * 3, abs=0.03)


def test_a_new_best_action_replaces_the_live_policy_a_run_after_it_was_learned(tmp_path):
    deliver_days(tmp_path, [1], rows=200)
    deliver_days(tmp_path, [2, 3], rows=200, pays={"email": 1, "push": 0})
    status = gated(tmp_path, schedule={"window": 1}).run(end_of(3))
    assert column(status, "promoted") == [True, False, True]
    assert column(status, "against") == [None, 1, 1]
    assert status["runs"][2]["forecast"]["estimate"] == pytest.approx(0.9, abs=0.03)


def test_good_forerunners_do_not_promote_a_bad_policy(tmp_path):
    def spoil(episodes):
        return episodes.replace(reward=-episodes.reward) if episodes.rows > 200 else episodes

    deliver_days(tmp_path, [1, 2], rows=200)
    gated(tmp_path, rule="manual").run(end_of(1))
    gated(tmp_path)
    run = Project(tmp_path, transforms=[spoil]).run(end_of(2))["runs"][1]
    assert not run["promoted"] and "this run's policy shows no gain" in run["reason"]


def test_a_minimised_reward_keeps_its_sign_and_the_margin_is_of_the_improvement(tmp_path):
    deliver_days(tmp_path, [1], rows=200)
    project = gated(tmp_path, logs={"minimise": True}, margin=0.2)
    status = project.run(end_of(1))
    assert bt.load(project.current).with_rule(explore=0).act({"x": 0.5})["offer"] == "email"
    assert status["live"]["forecast"]["estimate"] == pytest.approx(-0.45, abs=0.05)
    assert status["runs"][0]["lower_bound"] > 0.2


@pytest.mark.parametrize("held_out", [0, 0.3])
@pytest.mark.parametrize(
    ("limit", "promoted"), [("share:push<=0.7", False), ("share:push>=0.7", True)]
)
def test_a_broken_limit_withholds_promotion(tmp_path, limit, promoted, held_out):
    deliver_days(tmp_path, [1], rows=400)
    (run,) = gated(tmp_path, limit=limit, held_out=held_out).run(end_of(1))["runs"]
    assert run["promoted"] == promoted and (promoted or "share:push" in run["reason"])


def test_one_lucky_window_does_not_pass_a_limit_that_the_earlier_ones_broke(tmp_path):
    """A day's mean complaint has an error of about 0.043, so 0.39 is 2.5 errors inside the limit."""
    project = gated(
        tmp_path,
        {"outcomes": "complaint"},
        {"algorithm": "constant"},
        {"window": 1},
        limit="complaint<=0.5",
    )
    for day, level in enumerate([0.7, 0.7, 0.39, 0], 1):
        pushed = bandit_day(day, 1000)["reward"].to_numpy()
        complaint = np.full(1000, level, float)
        for offer in (0, 1):
            complaint[pushed == offer] += np.resize([1, -1], 500)
        deliver(tmp_path, f"{day}", bandit_day(day, 1000, complaint=complaint))
    status = project.run(end_of(4))
    assert column(status, "promoted") == [False, False, False, True]
    assert "not over all periods" in status["runs"][2]["reason"]


def returning_users(day, sticky):
    """The same 200 users, each known by `x`, with a level of their own and no effect of the offer."""
    (x, levels), offers = (
        np.random.default_rng(0).normal(size=(2, 200)),
        bandit_day(0, 200)["offer"],
    )
    own = {"offer": offers} if sticky else {}
    reward = levels + np.random.default_rng(day).normal(size=200)
    return bandit_day(day, 200, user=np.arange(200), x=x, reward=reward, **own)


@pytest.mark.parametrize(
    ("gamma", "sticky", "periods"), [(0, False, [1, 2, 3]), (0, True, [1]), (0.9, False, [])]
)
def test_returning_users_are_new_evidence_only_by_decision_and_if_drawn_anew(
    tmp_path, gamma, sticky, periods
):
    for day in (1, 2, 3):
        deliver(tmp_path, f"{day}", returning_users(day, sticky))
    project = gated(tmp_path, {"episode": "user", "ends": "open"}, {"gamma": gamma})
    status = project.run(end_of(3))
    assert status["current"] is None
    assert ("no new users" in status["runs"][2]["reason"]) == sticky
    assert (status["outlook"] is None) == (3 not in periods)
    assert list(judged_users(project, 3)) == periods


def test_an_episode_that_spans_periods_counts_once_in_the_period_where_it_began(tmp_path):
    """`push` pays 1 at once and costs 3 on the next day, so first days alone would promote it."""
    project = gated(
        tmp_path, logs={"episode": "user", "terminated": "done"}, schedule={"window": 5}
    )
    for day in range(1, 5):
        new = bandit_day(
            day, 200, user=np.arange(200) + 1000 * day, x=np.zeros(200), done=[False] * 200
        )
        pushed = bandit_day(day - 1, 200)["reward"].to_numpy()
        back = {"user": np.arange(200) + 1000 * (day - 1), "x": 1 + pushed, "reward": -3 * pushed}
        old = bandit_day(day, 200, **back, done=[True] * 200).select(new.column_names)
        deliver(tmp_path, f"{day}", pa.concat_tables([new, old][: 1 + (day > 1)]))
    status = project.run(end_of(4))
    # Run 1 has no transition, so run 2 judges four fifths of both days' users by stages.
    assert (status["live_run"], judged_users(project, 2)) == (2, {2: 320})
    assert bt.load(project.current).with_rule(explore=0).act({"x": 0})["offer"] == "email"


@pytest.mark.parametrize("logs", [{"reward_window": "1d", "reward_time": "at"}, {}])
def test_late_rewards_are_waited_for(tmp_path, logs):
    """Both offers pay 1, but that of `email` comes a day later."""
    logs |= {"rewards": "outcomes", "decision_id": "id"}
    project = gated(
        tmp_path,
        logs,
        schedule={"window": 5},
        rule="better" if "reward_window" in logs else "manual",
    )
    (tmp_path / "outcomes").mkdir()
    for day in range(1, 5):
        ids = np.arange(200) + 1000 * day
        deliver(tmp_path, f"{day}", bandit_day(day, 200, reward=None, id=ids))
        for offer, decided in (("push", day), ("email", day - 1))[: 1 + (day > 1)]:
            rows = bandit_day(decided, 200, id=np.arange(200) + 1000 * decided, reward=np.ones(200))
            paid = rows.filter(pa.compute.equal(rows["offer"], offer)).select(
                ["id", "at", "reward"]
            )
            deliver(tmp_path, f"../outcomes/{day}-{offer}", paid)
        status = project.run(end_of(day))
    assert status["current"] is None and "better" not in column(status, "verdict")[1:]
    assert max(judged_users(project, 4)) == 3


def test_a_period_is_complete_once_older_ones_have_stopped_changing():
    def rewards(*means, count=100):
        return {
            p: {"count": [count], "mean": [m], "deviation": [1]} for p, m in enumerate(means, 1)
        }

    def complete(now, before):
        return last_complete(now, {str(period): found for period, found in before.items()})

    assert complete(rewards(1, 1, 1), rewards(1, 1)) == 3
    assert complete(rewards(1, 1, 0.5), rewards(1, 0.5)) == 2
    assert complete(rewards(1, 0.7, 0.5), rewards(0.7, 0.5)) == 0
    assert complete(rewards(1.05, 1, count=110), rewards(1)) == 2


def test_the_plan_counts_the_periods_after_which_the_gate_would_open():
    def day(period):
        return Tally(period, 1000, 1000, 1000, 30, 1000)

    days = periods_to_show(Evidence(1, (day(1), day(2))), 0.03, 0, 1, 3650)
    opens = next(
        n for n in range(3, 99) if Evidence(1, tuple(map(day, range(1, n + 1)))).shows_more_than(0)
    )
    assert opens <= 2 + days <= opens + 2
    assert periods_to_show(Evidence(1, (day(1), day(2))), 0.03, 0, 0.5, 3650) < 0.7 * days
    assert periods_to_show(Evidence(1, (day(1), day(2))), 0.03, 0.03, 1, 3650) is None


def test_the_plan_prices_more_exploration(tmp_path):
    """The logger pushes 98% of the time, for 0.1. A coin loses 0.048 by that, and a tenth of it 0.0048."""
    rng = np.random.default_rng(0)
    pushed = rng.random(20_000) < 0.98
    rows = {"offer": np.where(pushed, "push", "email"), "propensity": np.where(pushed, 0.98, 0.02)}
    deliver(tmp_path, "1", bandit_day(1, 20_000, **rows, reward=rng.normal(0.1 * pushed, 0.1)))
    project = gated(tmp_path, training={"algorithm": "constant", "explore": 0}, margin=0.0018)
    outlook = project.run(end_of(1))["outlook"]
    assert outlook["exploration"]["cost"] == pytest.approx(0.0048, abs=0.0005)
    # The rare offer's chance goes from 0.02 to 0.068, and the noise falls nearly as much.
    assert 2 < outlook["days"] / outlook["exploration"]["days"] < 6


def test_the_audits_findings_are_shown_and_stop_promotion(tmp_path, cli):
    day = bandit_day(1, 1000)
    deliver(tmp_path, "1", day.append_column("price", pa.array(5 + 2 * day["reward"].to_numpy())))
    (run,) = gated(tmp_path).run(end_of(1))["runs"]
    assert not run["promoted"] and "'price'" in run["reason"]
    assert any("'price'" in warning for warning in run["warnings"])


def test_a_project_of_the_first_release_keeps_its_split_until_it_is_moved(tmp_path, cli):
    shutil.copytree(STORED, tmp_path, symlinks=True, dirs_exist_ok=True)
    config = tmp_path / "project" / "backtrail.toml"
    config.write_text(config.read_text().replace('"always"', '"better"'))
    project = Project(tmp_path / "project")
    assert "set held_out = 0" in cli("status", project.path).out
    project.run(end_of(3))
    assert read_step(project.path, 3, "train")["result"]["shares"]["0.3"] == 3

    config.write_text(config.read_text() + "\nheld_out = 0\n")
    status = project.run(end_of(4))
    assert (column(status, "state"), status["notes"], status["live_run"]) == (["done"] * 4, [], 2)
    assert "first period that can test these policies is 5" in status["runs"][3]["reason"]


def test_a_budget_is_met_and_promotions_do_not_loosen_it(tmp_path):
    """The first logger pushes half of the time, so every policy may push 80% of the time."""
    project = gated(tmp_path, training={"limit": "share:push<=logged+0.3"}, schedule={"window": 1})
    assert play(project, [1] * 3, rows=2000)["runs"][0]["promoted"]
    for run in (1, 3):
        policy = bt.load(policy_folder(tmp_path, run))
        chances = policy.act(bandit_day(9, 1000).select(["x"]), probabilities=True)["p_push"]
        assert 0.7 < np.mean(chances) < 0.84


def test_sampling_weights_hold_in_the_gate(tmp_path):
    """`push` pays 1 to half of the rows, and costs 1 to the others, who each stand for three."""
    day = bandit_day(1, 1000, x=np.zeros(1000))
    is_thinned = np.random.default_rng(0).random(1000) < 0.5
    reward = day["reward"].to_numpy() * np.where(is_thinned, -1, 1)
    deliver(tmp_path, "1", bandit_day(1, 1000, reward=reward, stands_for=1 + 2 * is_thinned))
    status = gated(tmp_path, logs={"weight": "stands_for"}).run(end_of(1))
    assert status["live"]["forecast"]["estimate"] == pytest.approx(0.45 * 0.5, abs=0.06)


def test_a_price_is_promoted_and_watched(tmp_path):
    project = gated(
        tmp_path, logs={"action_bounds": [0, 1]}, training={"updates": 50, "hidden": [8]}
    )
    for day in (1, 2):
        rng = np.random.default_rng(day)
        price = rng.random(1000)
        reward = rng.normal(-4 * (price - 0.7) ** 2, 0.2)
        deliver(
            tmp_path,
            f"{day}",
            bandit_day(day, 1000, offer=price, reward=reward, propensity=np.ones(1000)),
        )
    status = project.run(end_of(2))
    assert (status["live_run"], status["live"]["verdict"]) == (1, "better")
