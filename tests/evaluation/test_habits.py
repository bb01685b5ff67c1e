"""Logs as people really keep them, each of which invites a wrong `better`."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from scipy.stats import norm

import backtrail as bt
from backtrail.evaluation import Interval
from benchmarks import calibration_logs as made
from benchmarks.calibration_logs import CASES
from tests.evaluation.logs import bandit, holds, sequences, without


def test_blank_propensity():
    found = CASES["one propensity empty"].judge(0)
    assert found.difference.estimate == pytest.approx(-0.1, abs=0.05)
    assert found.verdict == "worse"
    assert any("empty in 1 row of 6,000" in reason for reason in found.reasons)


def test_blank_propensity_on_most_rows_is_corrected_by_the_others():
    found = CASES["most propensities empty"].judge(0)
    assert found.difference.estimate == pytest.approx(-0.1, abs=0.1)
    assert found.verdict != "better"


def test_ramp_up():
    found = CASES["ramp-up"].judge(0)
    assert holds(found.difference, -0.0195)
    assert found.difference.high < 0.005


def test_ramp_up_between_files_without_times(tmp_path):
    log = made.ramp_up(np.random.default_rng(0), 6000)
    late = log["time"] >= made.START + np.timedelta64(7, "D")
    for name, rows in {"early": ~late, "late": late}.items():
        part = {key: column[rows] for key, column in without(log, "time").items()}
        pyarrow.csv.write_csv(pa.table(part), tmp_path / f"{name}.csv")
    found = bt.evaluate("always:new", bt.read(tmp_path))
    new = log["action"] == "new"
    by_file = [rows.mean() * log["reward"][rows & new].mean() for rows in (late, ~late)]
    assert found.value.estimate == pytest.approx(sum(by_file), abs=0.003)


@pytest.mark.parametrize("name", ["segment rule", "interaction", "rare codes"])
def test_segment_rule(name):
    found = CASES[name].judge(1)
    assert holds(found.difference, CASES[name].gain)
    assert found.difference.high - found.difference.low < 0.2


def test_an_honest_log_without_propensities_is_better_and_says_what_would_undo_it():
    log = made.plain(np.random.default_rng(0), effect=0.4, logged=False)
    found = bt.evaluate("always:offer", bt.read(log))
    assert found.verdict == "better"
    odds = found.diagnostics["hidden_cause"]
    # With normal noise, the odds L cost (L - 1/L) * pdf(quantile of 1 / (1 + L)) on half the rows.
    cost = 0.5 * (odds - 1 / odds) * norm.pdf(norm.ppf(1 / (1 + odds)))
    assert cost == pytest.approx(found.difference.low, rel=0.1)
    assert any(f"{odds:.2f}" in reason for reason in found.reasons)
    assert any("hidden cause" in each for each in found.assumptions)


def test_gamma_zero():
    found = CASES["per decision"].judge(0)
    assert holds(found.difference, -0.35)
    assert (found.diagnostics["units"], found.diagnostics["rows"]) == (1000, 5000)
    assert "per decision" in found.quantity
    # Users' levels and the noise both have deviation 1, and five rows share a level.
    error = np.sqrt((1 + 1.25 / 5) / 1000)
    assert found.baseline.high - found.baseline.estimate == pytest.approx(1.96 * error, rel=0.1)
    first = CASES["per decision"].judge(0, horizon=1)
    assert holds(first.difference, 0.25)
    assert "per first decision" in first.quantity


def test_fatigue():
    found = CASES["fatigue"].judge(0)
    assert found.verdict == "unclear"
    assert holds(found.difference, -0.22)
    assert any("--effect-steps" in advice for advice in found.to_dict()["would_settle"])


def test_hidden_mood():
    wide, narrow = CASES["hidden mood"].judge(2), CASES["hidden mood"].judge(2, effect_steps=3)
    assert holds(wide.difference, 2.6) and holds(narrow.difference, 2.6)
    assert (wide.verdict, narrow.verdict) == ("unclear", "better")
    assert any("--effect-steps" in each and "3 steps" in each for each in narrow.assumptions)


def test_effect_steps_counts_a_delayed_effect_and_is_checked():
    """An offer adds 0.3 now, and takes 1 two days later."""
    rng = np.random.default_rng(0)
    offered = rng.random((500, 12)) < 0.5
    later = np.pad(offered, ((0, 0), (2, 0)))[:, :12]
    logs = bt.read(made.daily(offered, 0.3 * offered - later + rng.normal(size=later.shape), rng))
    found = bt.evaluate("always:offer", logs, gamma=1, effect_steps=2)
    assert holds(found.difference, 0.5 * (0.3 * 12 - 10))
    assert found.verdict == "worse"
    too_few = bt.evaluate("always:offer", logs, gamma=1, effect_steps=1)
    assert too_few.verdict == "unclear"
    assert "contradicts --effect-steps 1" in too_few.reasons[0]


@pytest.mark.parametrize("effect_steps", [None, 0])
def test_blind_basis(effect_steps):
    logs = bt.read(made.catch(np.random.default_rng(0), 200))
    assert bt.evaluate(made.last_moment, logs, effect_steps=effect_steps).verdict != "better"


def test_price_step():
    found = CASES["price step"].judge(0)
    assert holds(found.difference, CASES["price step"].gain)
    assert CASES["smooth price"].judge(0).verdict == "better"


def test_thinned():
    found = CASES["thinned"].judge(0)
    assert holds(found.difference, 0.0075) and holds(found.baseline, 0.0575)
    assert found.verdict == "better"
    assert found.diagnostics["mean_weight"] == pytest.approx(1, abs=0.05)


def test_weights_of_whole_episodes_count_as_copies():
    log = sequences(400, 3, lambda step, a: (1 + step) * a)
    rich = log["episode"] < 100
    log |= {"x": rich * 1.0, "reward": log["reward"] * (1 + 4 * rich), "w": np.where(rich, 9, 1)}
    found = bt.evaluate("always:a", bt.read(log, weight="w"), gamma=1)
    assert found.value.estimate == pytest.approx(6 * (0.75 * 5 + 0.25), rel=0.02)
    uneven = bt.read(log | {"w": 1 + log["time"]}, weight="w")
    assert "--gamma 0" in bt.evaluate("always:a", uneven).reasons[0]


def test_unknown_rewards_are_weighted_by_the_chance_of_being_seen():
    found = CASES["unknown rewards"].judge(1)
    assert holds(found.difference, 0) and holds(found.baseline, 2)


def test_rewards_that_are_never_seen_for_some_rows_give_no_verdict():
    log = bandit(2000, lambda x, a, rng: x + rng.normal(size=len(x)))
    log["reward"][(log["action"] == "a") & (log["x"] < 0.4)] = np.nan
    found = bt.evaluate("always:a", bt.read(log, missing_reward="unknown"))
    assert found.verdict == "unclear"
    assert "outcome is unknown" in found.reasons[0]


def test_minimise_keeps_the_users_sign():
    log = bandit(2000, lambda x, a, rng: 3 - a + rng.normal(size=len(x)))
    found = bt.evaluate("always:a", bt.read(log, minimise=True))
    assert found.verdict == "better"
    assert holds(found.value, 2) and holds(found.baseline, 2.5) and holds(found.difference, -0.5)
    assert found.lower_bound() == pytest.approx(-found.difference.high)
    assert holds(found.estimators["self_normalised"], 2)
    assert holds(Interval(**found.comparisons[0]["difference"]), -1)
    assert "below zero" in found.reasons[0] and "Less is better" in found.quantity


def test_an_undermining_finding_is_the_first_reason():
    log = bandit(3000, lambda x, a, rng: a + rng.normal(size=len(x)))
    price = (log["action"] == "a") + np.random.default_rng(1).normal(0, 0.3, 3000)
    found = bt.evaluate("always:a", bt.read(log | {"price": price}))
    assert (found.verdict, found.difference.low) == ("unclear", None)
    assert "'price'" in found.reasons[0]
    assert "--ignore price" in found.to_dict()["would_settle"][0]


def test_false_words():
    log = bandit(3000, lambda x, a, rng: rng.random(len(x)) < 0.001)
    log["click"] = log.pop("reward")
    result = bt.evaluate("always:a", bt.read(without(log, "propensity"), reward="click")).to_dict()
    assert result["quantity"] == "Mean click per decision."
    assert "at random" not in " ".join(check["detail"] for check in result["diagnostics"]["checks"])
    assert min(each["low"] for each in (result["value"], *result["estimators"].values())) >= 0


def test_false_words_a_forced_action_is_not_blamed_on_the_propensities():
    log = bandit(3000, lambda x, a, _: a)
    forced = log["x"] < 0.2
    log["action"][forced], log["reward"][forced], log["propensity"][forced] = "b", 0, 1
    found = bt.evaluate("always:a", bt.read(log))
    assert "forced" in found.reasons[0]
    assert not any("propensities are wrong" in reason for reason in found.reasons)


def test_a_segment_that_never_gets_an_action_is_not_judged_by_extrapolation():
    log = without(bandit(4000, lambda x, a, rng: a + rng.normal(size=len(x))), "propensity")
    log["action"][log["x"] < 0.09] = "b"
    found = bt.evaluate("always:a", bt.read(log))
    assert found.verdict == "unclear"
    assert "never takes" in found.reasons[0] and "'x' is below 0.09" in found.reasons[0]


def test_an_arm_that_never_ran_in_one_market_is_not_blamed_on_the_propensities():
    log = bandit(3000, lambda x, a, rng: a + rng.normal(size=len(x)))
    log["market"] = np.where(np.arange(3000) % 5, "UK", "US")
    log["action"] = np.where((log["market"] == "US") & (log["action"] == "a"), "c", log["action"])
    found = bt.evaluate("always:a", bt.read(log))
    assert found.verdict == "unclear"
    assert "'market' is 'US' (20% of the rows)" in found.reasons[0]


def test_a_column_that_gives_the_action_away_is_named():
    log = without(bandit(1000, lambda x, a, _: a), "propensity")
    log["visitors"] = np.where(log["action"] == "a", 700, 300) + 50 * log["x"]
    assert "'visitors'" in bt.evaluate("always:a", bt.read(log)).reasons[0]


def test_a_gain_that_has_turned_into_a_loss_is_not_better():
    day = np.arange(6000) * 28 // 6000
    log = bandit(6000, lambda x, a, rng: a * np.where(day < 7, 1.5, -0.2) + rng.normal(size=6000))
    found = bt.evaluate("always:a", bt.read(log | {"time": day}))
    assert found.difference.low > 0
    assert (found.verdict, found.safe) == ("unclear", False)
    assert "did not last" in found.reasons[0]
