"""Judging trained policies, from Python and by the command."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import backtrail as bt
from backtrail.evaluation import evaluate
from tests.evaluation.logs import two_rooms

SMALL = {"hidden": (16,), "batch_size": 64, "gamma": 0.5}
SETTINGS = {"held_out": 0, "learning_rate": 0.01, "averaging": 20}
ROOMS = {"x": np.array(["s", "t"])}


@cache
def rooms():
    return bt.read(two_rooms(1000))


@pytest.fixture(scope="module")
def trained():
    return bt.train(rooms(), algorithm="linear", gamma=0.5)


@pytest.mark.parametrize("seed", range(4))
def test_an_undertrained_policy_is_not_called_better(seed):
    """The logger is right nine times in ten, so only the very best policy beats it."""
    rng, log = np.random.default_rng(seed), two_rooms(1000, seed=1)
    first, right = log["time"] == 0, rng.random(2000) < 0.9
    log |= {
        "action": np.where(first == right, "a", "b"),
        "propensity": np.where(right, 0.9, 0.1),
        "reward": right * np.where(first, 1, 8) + rng.normal(size=2000),
    }
    policy = bt.train(rooms(), algorithm="cql", updates=0, seed=seed, set=SETTINGS, **SMALL)
    lucky = list(policy.act(ROOMS)["action"]) == ["a", "b"]
    assert evaluate(policy, bt.read(log)).verdict == ("better" if lucky else "worse")
    assert evaluate(policy.with_rule(sample=True), bt.read(log)).verdict == "worse"


def test_an_overconfident_policy_is_not_called_better(trained):
    """It learned that b pays 8 in t. In this log b is a loss there, or is hardly ever tried."""
    log = two_rooms(1000, seed=1)
    changed = log | {"reward": np.where(log["time"] == 1, -log["reward"], log["reward"])}
    assert evaluate(trained, bt.read(changed)).verdict == "worse"
    tried = (log["time"] == 1) & (np.arange(2000) < 10)
    shy = log | {
        "action": np.where(tried, "b", "a"),
        "reward": tried * 8.0,
        "propensity": np.where(tried, 0.005, 0.995),
    }
    found = evaluate(trained, bt.read(shy))
    assert (found.verdict, found.difference.low) == ("unclear", None)


def test_a_policy_with_memory_is_judged_with_its_history():
    """Only the first row shows the cue, and each row pays for an action that matches it."""

    def cues(seed, skill):
        rng = np.random.default_rng(seed)
        cue, step = np.repeat(rng.choice([-1, 1], 600), 3), np.tile(np.arange(3), 600)
        right = rng.random(1800) < skill
        log = {
            "episode": np.arange(1800) // 3 + 600 * seed,
            "x": cue * (step == 0.0),
            "action": np.where(right, cue, -cue),
            "reward": right + rng.normal(0, 0.3, 1800),
            "propensity": np.where(right, skill, 1 - skill),
        }
        return bt.read(log)

    policy = bt.train(
        cues(0, 0.95), algorithm="bc", encoder="gru", updates=150, set=SETTINGS, **SMALL
    )
    found = evaluate(policy, cues(1, 0.5))
    assert found.value.estimate == pytest.approx(1.75, abs=0.1)
    assert found.verdict == "better"


def test_each_agent_is_judged_by_its_own_policy(trained):
    """q is paid the opposite of what p is, and only p's policy explores."""
    subpolicy = trained.subpolicies["default"]
    policy = trained.replace(
        subpolicies={"one": subpolicy.with_rule(explore=0.5), "other": subpolicy},
        policy_of={"p": "one", "q": "other"},
    )
    p, q = two_rooms(1000, seed=1), two_rooms(1000, seed=2)
    q |= {"reward": -q["reward"], "episode": p["episode"]}
    log = {name: np.concatenate([p[name], q[name]]) for name in p}
    found = evaluate(policy, bt.read(log | {"agent": np.repeat(["p", "q"], 2000)}))
    gains = {name: gain["estimate"] for name, gain in found.diagnostics["agents"].items()}
    assert gains == pytest.approx({"p": 1.25, "q": -2.5}, abs=0.2)
    assert found.diagnostics["units"] == 1000
    assert any("held as logged" in reason for reason in found.reasons)


@pytest.fixture(scope="module")
def files(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    trained.save(folder / "policy")
    log = two_rooms(500, seed=5)
    pyarrow.csv.write_csv(pa.table(log | {"advice": ["a"] * 1000}), folder / "log.csv")
    return folder / "policy", folder / "log.csv"


def test_the_command_prints_the_contracts_keys(cli, files):
    result = cli("evaluate", *files, "--json").json
    assert result["verdict"] == "better"
    assert "gamma 0.5" in result["quantity"]
    assert result["value"]["estimate"] == pytest.approx(5, abs=0.05)
    assert result["diagnostics"]["headline"] in result["estimators"]
    assert result["diagnostics"]["modelled_share"] == 0
    for found in [result["baseline"], result["difference"], *result["estimators"].values()]:
        assert found["low"] <= found["estimate"] <= found["high"]


@pytest.mark.parametrize(
    ("flags", "value", "baseline"),
    [
        (["--against", "always:b"], 5, 4),
        (["--against", "column:advice"], 5, 1),
        (["--against", "uniform", "--horizon", 1], 1, 0.5),
        (["--against", "always:b", "--explore", 0.4, "--gamma", 1], 7.2, 8),
    ],
)
def test_the_commands_flags_set_the_quantity(cli, files, flags, value, baseline):
    result = cli("evaluate", *files, *flags, "--json").json
    found = (result["value"]["estimate"], result["baseline"]["estimate"])
    assert found == pytest.approx((value, baseline), abs=0.05)


def test_the_command_prints_the_verdict_first_and_writes_a_report(cli, files, tmp_path):
    policy, log = files
    done = cli("evaluate", "always:b", log, "--against", policy, "--report", tmp_path / "r.html")
    assert done.out.startswith("Verdict: worse")
    assert "always:b" in (tmp_path / "r.html").read_text()


def test_the_command_refuses_bad_usage(cli, files):
    policy, log = files
    mistyped = cli("evaluate", "unifrom", log)
    assert (mistyped.status, "always:LABEL" in mistyped.err) == (2, True)
    assert cli("evaluate", policy, log, "--report", log).status == 2
    assert log.read_text().startswith('"episode"')
