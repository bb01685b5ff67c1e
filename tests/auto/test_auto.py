"""`auto` on tables: its stack, its stages and its verdict."""

import subprocess
import sys
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import backtrail as bt
from backtrail.auto import choosing, stages
from backtrail.cluster.session import OneMachine
from backtrail.jobs.learning import learn
from backtrail.spec import OptionError, TrainOptions
from benchmarks.audit_logs import ramp_up
from benchmarks.quality.single import BANDITS
from tests.learners.tables import actions, b_where_x_is_high, offers

LOG = offers(b_where_x_is_high, rows=1000)


@pytest.fixture(scope="module")
def policy():
    return bt.train(LOG)


def unjudged(log):
    """The policy that `train` saves, without the stages that only its verdict needs."""
    return learn(bt.read(log), TrainOptions(), OneMachine(), stages=False)


def share_and_verdict(task):
    policy = bt.train(task.log)
    gain = task.gain(policy.act(task.new)["action"].to_numpy())
    return gain / task.possible, policy.training["evaluation"]["verdict"]


def test_plain_ab():
    share, verdict = share_and_verdict(BANDITS["plain A/B test"](0))
    assert share >= 0.9
    assert verdict == "better"


def test_small_log():
    shares, verdicts = zip(*(share_and_verdict(BANDITS["small"](s)) for s in range(3)), strict=True)
    assert np.mean(shares) >= 0.8
    assert verdicts.count("better") >= 2


def test_rare_action():
    task = BANDITS["rare action"](0)
    assert task.gain(unjudged(task.log).act(task.new)["action"].to_numpy()) >= 0.8 * task.possible


def test_ramp_up_does_not_choose_the_new_variant():
    log = pd.DataFrame(ramp_up(np.random.default_rng(0), rows=20_000)[0])
    assert (unjudged(log).act(log)["action"] == "new").mean() < 0.1


def test_the_policy_learns_from_all_and_its_stages_from_ever_more(policy):
    fits = [*policy.stages, policy]
    assert [len(fit.trained_on) for fit in fits] == [200, 400, 600, 800, 1000]
    assert all(np.isin(a.trained_on, b.trained_on).all() for a, b in pairwise(fits))
    assert (policy.training["rows"], policy.training["training_rows"]) == (1000, 1000)


def test_the_verdict_is_that_of_evaluate_on_the_same_log(policy):
    found = bt.evaluate(policy, LOG)
    assert found.to_dict()["difference"] == policy.training["evaluation"]["difference"]
    assert (found.verdict, found.diagnostics["episodes"]) == ("better", 800)
    assert found.difference.low < 0.399 < found.difference.high  # The mean of |x| / 2.


def test_no_stage_depends_on_the_outcomes_that_it_is_judged_on(policy):
    is_later = ~np.isin(bt.read(LOG).load().identity, policy.stages[1].trained_on)

    def spoiled(episodes):
        return episodes.replace(reward=np.where(is_later, -episodes.reward, episodes.reward))

    again = bt.train(bt.read(LOG).map(spoiled))
    same = [a.version == b.version for a, b in zip(again.stages, policy.stages, strict=True)]
    assert same == [True, True, False, False]


def test_the_candidates_hold_the_constant_and_their_stack_is_chosen(policy):
    rows = {row["name"]: row for row in policy.training["candidates"]}
    assert [name for name in rows if rows[name]["chosen"]] == [policy.training["chosen"]]
    assert sum(row.get("weight", 0) for row in rows.values()) == pytest.approx(1)
    assert rows["constant"]["difference"]["estimate"] == pytest.approx(0, abs=0.1)
    assert rows["stack"]["difference"]["estimate"] == pytest.approx(0.399, abs=0.1)


def test_a_holdout_is_untouched_and_judges_exactly_the_saved_policy():
    policy = bt.train(LOG, holdout=0.3)
    result = policy.training["evaluation"]
    assert (len(policy.trained_on), len(policy.stages)) == (700, 0)
    assert (result["verdict"], result["diagnostics"]["episodes"]) == ("better", 300)
    with pytest.raises(OptionError, match="none of these logs' users to judge"):
        bt.train(LOG, holdout=1e-5)


def test_thirty_users_get_stages_and_fewer_are_told():
    def b_pays(log):
        return 1.0 * (log["action"] == "b")

    enough = bt.train(offers(b_pays, rows=30))
    assert (len(enough.stages), actions(enough, x=[0.0])) == (4, ["b"])
    with pytest.warns(bt.BacktrailWarning, match="too few to judge"):
        few = bt.train(offers(b_pays, rows=20))
    result = few.training["evaluation"]
    assert (result["verdict"], actions(few, x=[0.0])) == ("unclear", ["b"])
    assert "fewer than 30" in result["reasons"][0]


def test_an_unclear_verdict_says_that_the_policy_is_unproven():
    result = bt.train(offers(lambda c: 0 * c["x"], rows=300)).training["evaluation"]
    assert result["verdict"] == "unclear"
    assert "unproven" in result["reasons"][-1]


def test_a_spent_budget_leaves_out_the_trees():
    policy = bt.train(LOG, budget="0.000001s")
    assert "trees" not in {row["name"] for row in policy.training["candidates"]}
    assert actions(policy, x=[-1, 1.0]) == [*"ab"]


def test_resuming_takes_up_the_finished_stages(policy, tmp_path, monkeypatch):
    fitted, fit = [], choosing._fit_values

    def counted(most, logs, *arguments, **keywords):
        if len(fitted) == most:
            raise KeyboardInterrupt
        fitted.append(logs.rows)
        return fit(logs, *arguments, **keywords)

    monkeypatch.setattr(choosing, "_fit_values", partial(counted, 3))
    with pytest.raises(KeyboardInterrupt):
        bt.train(LOG, out=tmp_path / "policy")
    monkeypatch.setattr(choosing, "_fit_values", partial(counted, 9))
    resumed = bt.train(LOG, out=tmp_path / "policy", resume=True)
    assert sorted(fitted) == [200, 400, 600, 800, 1000]
    assert resumed.version == policy.version


def test_episodes_known_through_an_earlier_policy_are_left_out_of_the_verdict(policy):
    new = offers(b_where_x_is_high, rows=500, seed=1)
    both = {name: np.concatenate([LOG[name], new[name]]) for name in LOG}
    judged = bt.train(both, start=policy).training["evaluation"]["diagnostics"]["episodes"]
    assert judged == pytest.approx(400, abs=30)


def test_no_updates_keep_the_earlier_policy(policy):
    kept = bt.train(offers(b_where_x_is_high, rows=40, seed=1), start=policy, updates=0)
    assert kept.version == policy.version


def test_the_command_trains_on_a_table_without_jax_and_says_what_it_did(tmp_path):
    pd.DataFrame(LOG).to_csv(tmp_path / "log.csv", index=False)
    program = (
        "import sys\nfrom backtrail.cli.app import main\ntry:\n"
        "    main(['train', 'log.csv', '--out', 'policy'])\nfinally:\n"
        "    print('jax' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Verdict: better" in done.stdout
    assert "auto, fitted on 1,000 rows" in done.stdout
    assert done.stdout.endswith("False\n")


def test_a_rare_agent_does_not_stop_the_stages():
    log = offers(b_where_x_is_high, rows=200) | {"agent": np.array(["p"] * 199 + ["q"])}
    policy = bt.train(log, policy_of={"p": "one", "q": "other"})
    assert all(fit.subpolicies.keys() == {"one", "other"} for fit in (*policy.stages, policy))
    assert len(policy.stages) < 4


def test_a_leak_is_told_before_training():
    log = LOG | {"price": 5.0 + (LOG["action"] == "b")}
    with pytest.warns(bt.BacktrailWarning, match="'price'"):
        bt.train(log, algorithm="constant")


@pytest.mark.slow
def test_stages_on_several_cores_are_the_same(policy, monkeypatch):
    monkeypatch.setattr(stages, "_PARALLEL_WORK", 0)
    monkeypatch.setattr(stages, "cores", lambda: 2)
    fitted_here, fit = [], stages.UserOrder.between
    monkeypatch.setattr(
        stages.UserOrder, "between", lambda *given: fitted_here.append(given[2]) or fit(*given)
    )
    again = bt.train(LOG)
    assert fitted_here == [1.0, 0.6, 0.2]
    assert [fit.version for fit in (*again.stages, again)] == [
        fit.version for fit in (*policy.stages, policy)
    ]
