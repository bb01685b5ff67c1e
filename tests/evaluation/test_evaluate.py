"""Values, on logs of every kind."""

import json

import numpy as np
import pytest

import backtrail as bt
from backtrail.evaluation import evaluate
from backtrail.spec import LogError, OptionError
from tests.evaluation.logs import a_then_b, bandit, holds, sequences, two_rooms, without


@pytest.mark.parametrize("scale", [1, 1000, 1e-6])
def test_fqe_value(scale):
    found = evaluate(a_then_b, bt.read(two_rooms(scale=scale)), gamma=0.5)
    assert found.estimators["fitted_q"].estimate == pytest.approx(5 * scale, rel=0.01)
    assert found.value.estimate == pytest.approx(5 * scale, rel=0.01)
    assert found.baseline.estimate == pytest.approx(2.5 * scale, rel=0.05)
    assert found.verdict == "better"


def test_propensity_checks_missing_ones_are_estimated_and_said_to_be():
    found = evaluate(a_then_b, bt.read(without(two_rooms(), "propensity")), gamma=0.5)
    assert found.estimators["fitted_q"].estimate == pytest.approx(5, abs=0.05)
    assert found.diagnostics["propensities"] == "estimated"
    assert "estimated propensities" in found.to_dict()["estimators"]["doubly_robust"]["label"]
    assert any("estimated propensities" in reason for reason in found.reasons)
    assert found.diagnostics["propensity_fit"]["log_loss"] == pytest.approx(np.log(2), abs=0.005)


@pytest.mark.parametrize("impossible", [0, -0.69, 1.2])
def test_propensity_checks_impossible_ones_name_the_row(impossible):
    log = two_rooms(20)
    log["propensity"][6] = impossible
    with pytest.raises(LogError, match="row 7"):
        evaluate(a_then_b, bt.read(log))


def test_propensity_checks_a_density_may_exceed_one():
    rng = np.random.default_rng(0)
    action = rng.uniform(0, 0.4, 3000)
    log = {"x": rng.random(3000), "action": action, "reward": action, "propensity": [2.5] * 3000}
    found = evaluate("always:0.3", bt.read(log))
    assert found.value.estimate == pytest.approx(0.3, abs=0.005)
    assert found.verdict == "better"
    assert any("kernel-smoothed" in reason for reason in found.reasons)


def test_thin_evidence_with_no_overlap():
    log = {"x": np.arange(100.0), "action": ["a"] * 100, "reward": [1.0] * 100}
    found = evaluate("always:b", bt.read(log | {"propensity": np.ones(100)}))
    assert found.diagnostics["effective_sample_size"] == 0
    assert "self_normalised" not in found.estimators
    assert found.verdict == "unclear"
    assert "deterministic" in found.reasons[0]
    assert found.value.low is None
    json.dumps(found.details(), allow_nan=False)


def test_thin_evidence_with_one_enormous_weight():
    log = sequences(20, 2000, lambda step, _: np.ones(len(step)))
    log["action"] = np.where((log["time"] == 0) & (log["episode"] > 0), "b", "a")
    found = evaluate("always:a", bt.read(log), gamma=0.99)
    assert found.estimators["self_normalised"].estimate == pytest.approx(100, abs=0.005)
    assert found.diagnostics["effective_sample_size"] == 1
    assert found.verdict == "unclear"
    assert any("overlap" in reason for reason in found.reasons)
    json.dumps(found.to_dict(), allow_nan=False)


def test_fast_evaluate():
    even = np.arange(600_000) % 2 == 0
    log = {"x": np.zeros(len(even)), "action": np.where(even, "a", "b"), "reward": even * 1.0}
    found = evaluate("always:a", bt.read(log | {"propensity": np.full(len(even), 0.5)}))
    assert found.estimators["importance_sampling"].estimate == pytest.approx(1)
    assert found.estimators["self_normalised"].estimate == pytest.approx(1)
    assert found.baseline.estimate == pytest.approx(0.5)
    assert found.diagnostics["effective_sample_size"] == pytest.approx(300_000)


@pytest.mark.parametrize(
    ("horizon", "gamma", "steps_worth"),
    [(None, 0.5, 2), (None, 0.9, 10), (2, 0.5, 1.5), (3, 0.5, 1.75), (12, 1, 12)],
)
def test_time_limit_cut_episodes_go_on_in_the_model(horizon, gamma, steps_worth):
    logs = bt.read(sequences(500, 3, lambda _, a: 1 + a, ended=False))
    found = evaluate("always:a", logs, gamma=gamma, horizon=horizon)
    assert found.value.estimate == pytest.approx(2 * steps_worth, rel=0.01)
    assert holds(found.baseline, 1.5 * steps_worth)
    assert found.verdict == "better"
    modelled = 0 if horizon in (2, 3) else 1 - (1 + gamma) / steps_worth
    assert found.diagnostics["modelled_share"] == pytest.approx(modelled, abs=0.01)
    assert any("extrapolated" in reason for reason in found.reasons) == (modelled > 0)


def test_endless_episodes_at_gamma_one_get_a_stated_horizon():
    logs = bt.read(sequences(100, 4, lambda _, a: a, ended=False))
    with pytest.warns(bt.BacktrailWarning, match="first 4 steps"):
        found = evaluate("always:a", logs, gamma=1)
    assert found.value.estimate == pytest.approx(4, abs=0.01)
    assert "at most 4 steps" in found.quantity


def test_cuts_do_not_make_episodes_seem_shorter():
    """Each step pays 1 and ends the episode one time in four. The log drops half at each step."""
    rng = np.random.default_rng(0)
    lasts, followed = rng.geometric(0.25, 6000), rng.geometric(0.5, 6000)
    lengths = np.minimum(lasts, followed)
    log = sequences(1, lengths.sum(), lambda step, _: np.ones(len(step)))
    log["episode"] = np.repeat(np.arange(6000), lengths)
    log["terminated"] = np.isin(log["time"], (lengths.cumsum() - 1)[lasts <= followed])
    found = evaluate("always:a", bt.read(log), gamma=1)
    assert found.baseline.estimate == pytest.approx(4, abs=0.25)
    assert holds(found.value, 4)


def test_rules_keep_to_the_allowed_actions():
    log = bandit(2000, lambda x, a, _: a)
    only_b = (log["x"] < 0.25) & (np.arange(2000) % 2 == 0)
    log["action"][only_b], log["reward"][only_b], log["propensity"][only_b] = "b", 0, 1
    log["allowed"] = [["b"] if forced else ["a", "b"] for forced in only_b]
    logs, free = bt.read(log), 1 - only_b.mean()
    assert evaluate("always:a", logs).value.estimate == pytest.approx(free, abs=0.01)
    assert evaluate("uniform", logs).value.estimate == pytest.approx(free / 2, abs=0.01)


def test_any_rule_can_stand_on_either_side():
    log = bandit(2000, lambda x, a, _: a == (x > 0.5))
    logs = bt.read(log | {"advice": np.where(log["x"] > 0.5, "a", "b")})
    rules = {
        "column:advice": 1,
        "always:a": 0.5,
        "uniform": 0.5,
        lambda f: np.where(f["x"] > 0.75, "a", "b"): 0.75,
        lambda f: {"a": 0.9 * (f["x"] > 0.5), "b": 1 - 0.9 * (f["x"] > 0.5)}: 0.95,
    }
    for rule, value in rules.items():
        found = evaluate("column:advice", logs, against=rule)
        assert found.baseline.estimate == pytest.approx(value, abs=0.03)
        assert found.verdict == ("unclear" if value == 1 else "better")
    assert evaluate("uniform", logs, against="column:advice").verdict == "worse"


def test_the_difference_is_paired():
    logs = bt.read(bandit(2000, lambda x, a, rng: 0.5 * a + rng.normal(size=len(x))))
    found = evaluate(lambda f: {"a": 0.6, "b": 0.4}, logs, against="uniform")
    assert holds(found.difference, 0.05)
    assert found.verdict == "better"
    assert found.value.low < found.baseline.high


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("column:advise", {}, "needs the column 'advise'"),
        ("column:x", {}, "no action"),
        ("always:", {}, "needs a name"),
        (7, {}, "cannot stand for a policy"),
        (lambda f: ["a", "b"], {}, "2 answers for 50 rows"),
        (lambda f: {"a": 0.7, "b": 0.7}, {}, "sum to 1"),
        (lambda f: None, {}, "no action in 50 rows"),
        ("uniform", {"horizon": 0}, "horizon cannot be 0"),
        ("uniform", {"gamma": 1.5}, "gamma cannot be 1.5"),
    ],
)
def test_bad_rules_and_options_are_explained(rule, options, message):
    with pytest.raises((LogError, OptionError), match=message):
        evaluate(rule, bt.read(bandit(50, lambda x, a, _: a)), **options)


@pytest.mark.parametrize("logged", [True, False])
def test_continuous_actions_over_several_steps(logged):
    """The action becomes the next state. Each row pays its state, less the action's square."""
    rng = np.random.default_rng(0)
    action = rng.normal(0, 0.6, (1500, 3))
    state = np.column_stack([np.zeros(1500), action[:, :2]]) + rng.normal(0, 0.3, action.shape)
    log = without(sequences(1500, 3, lambda step, _: step), "propensity") | {
        "x": state.ravel(),
        "action": action.ravel(),
        "reward": (state - action**2 + rng.normal(0, 0.3, action.shape)).ravel(),
    }
    if logged:
        log["propensity"] = np.exp(-0.5 * (log["action"] / 0.6) ** 2) / (0.6 * np.sqrt(2 * np.pi))
    found = evaluate("always:0.5", bt.read(log), gamma=1)
    assert found.value.estimate == pytest.approx(1 - 0.75, abs=0.12)
    assert found.verdict == "better"
    assert evaluate("always:5", bt.read(log), gamma=1).verdict == "unclear"


def test_a_log_too_large_for_memory_is_sampled_and_says_so(tmp_path):
    bt.read(two_rooms(3000)).write(tmp_path / "store")
    found = evaluate(a_then_b, bt.read(tmp_path / "store"), gamma=0.5, memory="2MB")
    used, left_out = found.diagnostics["episodes"], found.diagnostics["left_out"]["not_sampled"]
    assert 400 < used < 700
    assert (found.diagnostics["rows"], used + left_out) == (2 * used, 3000)
    assert any(f"sample of {used} of the 3,000" in reason for reason in found.reasons)
    assert found.value.estimate == pytest.approx(5, abs=0.05)


def test_episodes_that_began_earlier_are_no_start_states():
    logs = bt.read(sequences(100, 2, lambda step, _: np.arange(len(step)) < 100))
    found = evaluate("uniform", logs.map(lambda e: e.replace(is_start=e.returns() > 0)), gamma=1)
    assert found.baseline.estimate == 2
    assert found.diagnostics["left_out"]["not_starts"] == 50


def test_same_seed_gives_the_same_result_on_any_executor():
    logs, calls = bt.read(two_rooms(300)), []

    def backwards(function, arguments):
        calls.append(len(arguments))
        return [function(argument) for argument in arguments[::-1]][::-1]

    first = evaluate("always:a", logs, seed=1).to_dict()
    assert evaluate("always:a", logs, seed=1, executor=backwards).to_dict() == first
    assert evaluate("always:a", logs, seed=2).to_dict() != first
    assert set(calls) == {5}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("episodes", "length"), [(1, 1), (1, 40), (3, 2), (40, 1)])
@pytest.mark.parametrize("ended", [True, False])
@pytest.mark.parametrize("column", ["none", "propensity", "x"])
def test_tiny_logs_are_unclear_and_never_crash(episodes, length, ended, column):
    log = without(sequences(episodes, length, lambda step, _: step % 2, ended=ended), column)
    found = evaluate("always:a", bt.read(log))
    assert found.verdict == "unclear"
    assert found.to_dict()["would_settle"]
    json.dumps(found.details(), allow_nan=False)


def test_the_effective_sample_size_is_given_by_step():
    log = two_rooms(500)
    by_step = evaluate(a_then_b, bt.read(log)).diagnostics["by_step"]
    agrees = (log["action"] == a_then_b(log)).reshape(500, 2)
    sizes = [step["effective_sample_size"] for step in by_step]
    assert sizes == pytest.approx(agrees.cumprod(axis=1).sum(axis=0))


def test_uniform_policy_from_the_thompson_sampling_log(data):
    roles = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}
    found = evaluate("uniform", bt.read(data / "obd" / "bts-all.csv.gz", time="timestamp", **roles))
    plain = found.estimators["importance_sampling"]
    assert (plain.estimate, plain.low, plain.high) == pytest.approx(
        (0.002360, 0.000652, 0.004067), abs=1e-6
    )
    assert found.estimators["self_normalised"].estimate == pytest.approx(0.002334, abs=1e-6)
    figures = [
        found.diagnostics[k] for k in ("mean_weight", "largest_weight", "effective_sample_size")
    ]
    assert figures == pytest.approx([1.011, 277.8, 340], rel=2e-3)
    assert holds(found.value, 0.0038)
    assert found.verdict == "unclear"
