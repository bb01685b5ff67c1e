"""When the verdict speaks, and when it must not."""

import math
from dataclasses import replace

import numpy as np
import pytest

import backtrail as bt
from backtrail.evaluation import evaluate
from benchmarks.processes import PROCESSES
from tests.evaluation.logs import bandit, sequences


def failed(found, required=True):
    checks = found.diagnostics["checks"]
    return {c["name"] for c in checks if not c["passed"] and c["required"] == required}


def judge(process, seed=0, **options):
    logs = bt.read(process.simulate(seed), **process.reading)
    return evaluate(process.rule, logs, gamma=process.gamma, **options)


@pytest.mark.parametrize("name", PROCESSES)
def test_exact_values_are_found(name):
    process = replace(PROCESSES[name], episodes=3 * PROCESSES[name].episodes)
    effect_steps = 0 if name.startswith("40 steps") else None
    found, gain = judge(process, effect_steps=effect_steps), process.truth()[1]
    assert found.verdict == "better" if gain > 0 else found.lower_bound(0.001) < 0
    if name != "lasting hidden state":
        width = found.difference.high - found.difference.low
        assert found.difference.estimate == pytest.approx(gain, abs=0.75 * width)


def test_the_marginalised_estimate_leads_where_it_is_tighter():
    found = judge(PROCESSES["40 steps"])
    assert found.diagnostics["headline"] == "marginalised_doubly_robust"
    assert not found.to_dict()["estimators"]["doubly_robust"]["reliable"]


def test_hidden_state_hands_the_headline_to_the_sequential_estimate():
    gentle = np.tile([0.6, 0.2, 0.2], (6, 1))
    process = replace(PROCESSES["lasting hidden state"], policy=gentle, episodes=4000)
    found = judge(process)
    assert found.to_dict()["estimators"]["marginalised_doubly_robust"]["difference"]["low"] > 0
    assert failed(found, required=False) >= {"markov"}
    assert found.diagnostics["headline"] == "doubly_robust"
    assert found.difference.low <= process.truth()[1] <= found.difference.high
    assert found.verdict == "worse"


def test_hidden_state_with_little_overlap_withholds_the_interval():
    found = judge(PROCESSES["lasting hidden state"])
    assert failed(found) >= {"markov", "running_weights"}
    assert (found.verdict, found.difference.low, found.lower_bound()) == (
        "unclear",
        None,
        -math.inf,
    )


def test_users_who_always_spend_more_widen_the_interval_but_keep_the_verdict():
    rng = np.random.default_rng(0)
    log = sequences(2000, 7, lambda step, a: 0.3 * a + rng.normal(size=len(step)))
    log["reward"] += rng.normal(0, 0.3, 2000).repeat(7)
    found = evaluate("always:a", bt.read(log), gamma=1)
    assert found.difference.low <= 0.15 * 7 <= found.difference.high
    assert found.verdict == "better"
    assert any("widened" in reason for reason in found.reasons)


def test_too_few_users_are_unclear_however_many_rows():
    log = bandit(2000, lambda x, a, _: a) | {"episode": np.arange(2000) % 20}
    found = evaluate("always:a", bt.read(log | {"terminated": np.ones(2000, bool)}))
    assert (found.verdict, failed(found)) == ("unclear", {"episodes"})
    assert "10 more" in found.to_dict()["would_settle"][0]


def test_wrong_propensities_show_in_the_mean_weight():
    log = bandit(2000, lambda x, a, _: a, chances=(0.7, 0.3)) | {"propensity": np.full(2000, 0.5)}
    found = evaluate("always:a", bt.read(log))
    assert (found.verdict, failed(found)) == ("unclear", {"propensity", "weights"})


def test_a_rare_action_has_too_little_overlap():
    found = evaluate("always:a", bt.read(bandit(1000, lambda x, a, _: a, chances=(0.01, 0.99))))
    assert (found.verdict, failed(found)) == ("unclear", {"overlap"})
    assert "--explore" in found.to_dict()["would_settle"][0]


@pytest.mark.parametrize("kind", ["threshold", "stripes", "continuous"])
def test_a_deterministic_logger_without_propensities_is_not_smoothed(kind):
    x, z = np.random.default_rng(0).random((2, 3000))
    action = {
        "threshold": np.where(x > 0.5, "1", "2"),
        "stripes": np.where(np.sin(14 * x) * np.sin(14 * z) > 0, "1", "2"),
        "continuous": np.sin(9 * x) * np.cos(9 * z) + 1,
    }[kind]
    log = {"x": x, "z": z, "action": action, "reward": action.astype(float) + x}
    found = evaluate("always:1", bt.read(log))
    assert (found.verdict, failed(found)) == ("unclear", {"exploration"})
    assert list(found.estimators) == ["fitted_q"]


def test_a_little_exploration_is_enough_to_estimate_propensities():
    rng = np.random.default_rng(0)
    x = rng.random(6000)
    took_a = (x > 0.5) ^ (rng.random(6000) < 0.05)
    reward = x + 0.5 * took_a + rng.normal(0, 0.3, 6000)
    found = evaluate(
        "always:a", bt.read({"x": x, "action": np.where(took_a, "a", "b"), "reward": reward})
    )
    assert found.diagnostics["mean_weight"] == pytest.approx(1, abs=0.15)
    assert found.difference.low <= 0.25 <= found.difference.high
    assert found.verdict == "better"


def test_no_clicks_on_a_rare_action_do_not_prove_it_worse():
    log = bandit(10_000, lambda x, a, rng: ~a & (rng.random(len(x)) < 0.004), chances=(0.01, 0.99))
    found = evaluate("always:a", bt.read(log))
    assert found.to_dict()["estimators"]["self_normalised"]["difference"]["high"] < 0
    assert found.verdict == "unclear"


def test_no_failures_on_a_rare_action_do_not_prove_it_better():
    log = bandit(10_000, lambda x, a, rng: a | (rng.random(len(x)) > 0.004), chances=(0.01, 0.99))
    assert evaluate("always:a", bt.read(log)).verdict == "unclear"


@pytest.mark.parametrize("ended", [True, False])
def test_rounding_is_no_gain(ended):
    logs = bt.read(sequences(300, 5, lambda step, _: np.full(len(step), 1e6 / 3), ended=ended))
    assert {evaluate(rule, logs).verdict for rule in ("always:a", "always:b")} == {"unclear"}


def test_a_gain_in_a_tail_that_the_log_does_not_cover_is_unclear():
    log = sequences(1000, 4, lambda _, a: a, ended=False)
    pushes = (log["action"] == "a").reshape(-1, 4)
    log["x"] = (pushes.cumsum(axis=1) - pushes).ravel() * 1.0  # Grows past any logged value.
    found = evaluate("always:a", bt.read(log), gamma=0.95)
    assert found.verdict == "unclear"
    assert "tail" in failed(found)
    assert any("--horizon 3" in advice for advice in found.to_dict()["would_settle"])
    assert evaluate("always:a", bt.read(log), gamma=0.95, horizon=3).verdict == "better"


def test_states_that_the_log_never_reaches_are_not_judged():
    """a climbs and b falls, and the logger mostly falls. Height pays, up to a cliff at 12."""
    rng = np.random.default_rng(0)
    climbs, height = rng.random((400, 30)) < 0.3, np.zeros((400, 30))
    for step in range(29):
        height[:, step + 1] = np.maximum(height[:, step] + 2 * climbs[:, step] - 1, 0)
    log = sequences(400, 30, lambda step, _: step) | {
        "x": height.ravel(),
        "action": np.where(climbs.ravel(), "a", "b"),
        "propensity": np.where(climbs.ravel(), 0.3, 0.7),
        "reward": np.where(height < 12, height, -100).ravel() + rng.normal(size=height.size),
    }
    assert height.max() < 12
    found = evaluate("always:a", bt.read(log))
    assert (found.verdict, found.value.low) == ("unclear", None)


def test_the_advice_on_more_episodes_follows_from_the_error():
    logs = bt.read(
        bandit(1000, lambda x, a, rng: 0.08 * a + (-1) ** np.where(a, a.cumsum(), (~a).cumsum()))
    )
    found = evaluate("always:a", logs)
    gain = found.difference
    needed = 1000 * (2.8 * (gain.high - gain.low) / 3.92 / gain.estimate) ** 2 - 1000
    said = found.to_dict()["would_settle"][0].split("about ")[1].split()[0]
    assert int(said.replace(",", "")) == pytest.approx(needed, rel=0.06)


def test_lower_bounds_widen_as_normal_quantiles_do():
    logs = bt.read(bandit(4000, lambda x, a, rng: a + rng.normal(size=len(x))))
    found = evaluate("always:a", logs)
    margins = [found.difference.estimate - found.lower_bound(alpha) for alpha in (0.025, 0.05 / 30)]
    assert found.lower_bound(0.025) == found.difference.low
    assert margins == pytest.approx(np.array([1.96, 2.935]) * np.sqrt(1.25 / 4000), rel=0.06)
    assert found.safe
