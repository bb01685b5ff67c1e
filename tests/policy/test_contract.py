"""Every kind of scorer trains, saves, loads, acts, is served, exports and is judged.

In the log, `up` pays x + 0.5 for members and x for others, `down` pays -x, and `stay` pays nothing.
"""

import json
import pickle
import subprocess
import sys
from functools import cache

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import backtrail as bt
from backtrail.policy import Policy, WeightedSum, as_policy, mix
from tests.policy import outside
from tests.policy.examples import example_policy, example_rows, onnx_feed, priced
from tests.serving.conftest import running

ROWS = [{"x": x, "plan": plan} for x in (-1.5, 1.5) for plan in ("member", "guest")]
BEST = ["down", "down", "up", "up"]
LABELS = ("down", "stay", "up")


def simulate(seed, rows=1500, dose=False):
    rng = np.random.default_rng(seed)
    x, plan = rng.uniform(-2, 2, rows), rng.choice(["member", "guest"], rows)
    if dose:
        action = rng.uniform(-2, 2, rows)
        reward, chance = -((action - x / 2) ** 2), 1 / 4
    else:
        place = rng.integers(3, size=rows)
        action, chance = np.array(LABELS)[place], 1 / 3
        reward = np.choose(place, [-x, 0, x + 0.5 * (plan == "member")])
    log = {"x": x, "plan": plan, "action": action, "propensity": np.full(rows, chance)}
    return bt.read(log | {"reward": reward + rng.normal(size=rows) / 10})


@cache
def trained(algorithm):
    quick = {"updates": 300, "hidden": 16, "set": {"learning_rate": 0.01, "held_out": 0}}
    return bt.train(simulate(0), algorithm=algorithm, **(quick if algorithm == "dqn" else {}))


def summed():
    network, line = trained("dqn"), trained("linear").subpolicy_for()
    coding, scorers = line.coding, (network.subpolicy_for().scorers[0], line.scorers[0])
    assert network.subpolicy_for().coding.centre == pytest.approx(coding.centre)
    total = WeightedSum((network.subpolicy_for().coding.reward_scale / 2, 0.5), scorers)
    return Policy.of(coding, total, read_options=network.read_options)


# What each does on ROWS, and its gain over the logger, whose value is 1/12.
KINDS = {
    "constant": (lambda: trained("constant"), ["up"] * 4, 1 / 6),
    "linear": (lambda: trained("linear"), BEST, 1.06),
    "trees": (lambda: trained("trees"), BEST, 1.06),
    "rules": (lambda: trained("rules"), BEST, 1.06),
    "network": (lambda: trained("dqn"), BEST, 1.06),
    "outside": (lambda: trained("neighbours"), BEST, 1.06),
    "sum": (summed, BEST, 1.06),
    "priced": (
        lambda: priced(trained("trees"), (0.5, [0, 0, -9]), (0.5, [0, 0, -8])),
        ["down", "down", "stay", "stay"],
        5 / 12,
    ),
    "mixture": (lambda: mix([(0.5, trained("linear")), (0.5, trained("trees"))]), BEST, 1.06),
    "always": (lambda: as_policy("always:stay", simulate(0).spec), ["stay"] * 4, -1 / 12),
}


@pytest.fixture(scope="module", params=KINDS)
def saved(request, tmp_path_factory):
    """The folder, the policy loaded from it, its actions on ROWS and its true gain."""
    make, actions, gain = KINDS[request.param]
    policy, folder = make(), tmp_path_factory.mktemp("contract") / "policy"
    policy.save(folder)
    loaded = bt.load(folder)
    assert loaded.version == policy.version
    return folder, loaded, actions, gain


def test_it_acts_on_rows_tables_and_files(saved, cli):
    folder, policy, actions, _ = saved
    assert [policy.act(row)["action"] for row in ROWS] == actions
    assert [row["action"] for row in pickle.loads(pickle.dumps(policy)).act(ROWS)] == actions
    pq.write_table(pa.Table.from_pylist(ROWS), folder.parent / "rows.parquet")
    cli("act", folder, folder.parent / "rows.parquet", "--out", folder.parent / "out.parquet")
    assert pq.read_table(folder.parent / "out.parquet")["action"].to_pylist() == actions
    assert policy.version in repr(policy)


def test_it_explores_among_the_allowed_actions(saved):
    _, policy, actions, _ = saved
    row = ROWS[0] | {"allowed": [actions[0], "stay" if actions[0] != "stay" else "up"]}
    answer = policy.with_rule(explore=0.2).act(row, probabilities=True)
    assert sorted(answer[f"p_{label}"] for label in LABELS) == pytest.approx([0, 0.1, 0.9])
    assert answer[f"p_{actions[0]}"] == pytest.approx(0.9)


def test_it_is_served(saved):
    folder, _, actions, _ = saved
    with running(folder) as client:
        assert [decision["action"] for decision in client.act(*ROWS)] == actions


def chances_in_onnx(policy, path):
    policy.export_onnx(path)
    session = onnxruntime.InferenceSession(path)
    feed = onnx_feed(session, ROWS) or {"rows": np.zeros(len(ROWS), np.float32)}
    return session.run(["probabilities"], feed)[0]


def chances_in_torch(policy, path):
    pytest.importorskip("torch")
    module = policy.to_torch()
    return module(module.encode(ROWS))[0]["probabilities"].detach().numpy()


@pytest.mark.parametrize("exported", [chances_in_onnx, chances_in_torch])
def test_it_exports(saved, exported, tmp_path):
    policy = saved[1].with_rule(sample=True, explore=0.1)
    answers = policy.act(ROWS, probabilities=True)
    expected = [[answer[f"p_{label}"] for label in LABELS] for answer in answers]
    np.testing.assert_allclose(exported(policy, tmp_path / "policy.onnx"), expected, atol=1e-5)


@cache
def new_logs():
    return simulate(1, 3000)


def test_it_is_judged(saved):
    folder, _, _, gain = saved
    found = bt.evaluate(folder, new_logs()).to_dict()["difference"]
    assert found["estimate"] == pytest.approx(gain, abs=0.1)


def test_a_dose_goes_the_same_ways(tmp_path):
    bt.train(simulate(0, dose=True), algorithm="linear").save(tmp_path / "policy")
    policy = bt.load(tmp_path / "policy")
    doses = [row["action"] for row in policy.act(ROWS)]
    assert doses == pytest.approx([-0.75, -0.75, 0.75, 0.75], abs=0.3)
    with running(tmp_path / "policy") as client:
        assert [decision["action"] for decision in client.act(*ROWS)] == doses
    policy.export_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["action"], onnx_feed(session, ROWS))[0] == pytest.approx(doses, abs=1e-6)
    assert bt.evaluate(policy, simulate(1, dose=True)).verdict == "better"
    pytest.importorskip("torch")
    module = policy.to_torch()
    assert module(module.encode(ROWS))[0]["action"][:, 0].tolist() == pytest.approx(doses, abs=1e-6)


def test_loading_imports_neither_jax_nor_a_scorers_module(tmp_path):
    trained("trees").save(tmp_path / "trees")
    trained("dqn").save(tmp_path / "network")
    trained("neighbours").save(tmp_path / "outside")
    (remembering := example_policy("gru")).save(tmp_path / "gru")
    script = f"""
import sys, backtrail as bt
for name in ("trees", "network"):
    print(bt.load(name).act({json.dumps(ROWS)})[0]["action"], "jax" in sys.modules)
print(len(bt.load("gru").act({example_rows(remembering)})), "jax" in sys.modules)
bt.load("outside")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "down False\n" * 2 + "8 False\n"
    assert "The scorer 'neighbours' is not registered" in done.stderr


def test_stages_and_fingerprints_are_kept(tmp_path):
    hashes = np.array([3, 3, 2**63 + 1], np.uint64)
    stage = trained("constant").replace(trained_on=hashes[2:], fingerprints=hashes[:2])
    trained("linear").replace(stages=[stage], fingerprints=hashes).save(tmp_path / "policy")
    loaded = bt.load(tmp_path / "policy")
    (back,) = loaded.stages
    assert (loaded.version, back.version) == (trained("linear").version, stage.version)
    assert loaded.fingerprints.tolist() == [3, 3, 2**63 + 1]
    assert (back.trained_on.tolist(), back.fingerprints.tolist()) == ([2**63 + 1], [3, 3])
    assert loaded.with_rule(explore=0.3).stages[0].subpolicy_for().explore == 0.3
    assert mix([(0.5, loaded), (0.5, back)]).fingerprints.tolist() == [3, 3, 2**63 + 1]


def test_a_scorer_at_several_prices_is_stored_once(tmp_path):
    KINDS["priced"][0]().save(tmp_path / "policy")
    first, second = bt.load(tmp_path / "policy").subpolicy_for().components
    assert first.scorer is second.scorer


def test_scores_of_the_wrong_shape_are_refused():
    wrong = outside.Neighbours(np.zeros((1, 1)), np.ones((1, 2)), np.ones(1))
    with pytest.raises(bt.BacktrailError, match=r"shape \(1, 2\).*each of the 3 actions"):
        Policy.of(trained("linear").subpolicy_for().coding, wrong).act(ROWS[0])
