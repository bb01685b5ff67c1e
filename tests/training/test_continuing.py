"""Resuming, repeating and continuing runs."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pyarrow.csv
import pytest

import backtrail as bt
from backtrail.spec import RunError
from backtrail.training.checkpoints import read_checkpoint
from tests.training.logs import bandit, delayed_reward, interrupt_at, same_learner, scores

FLAGS = ["--algorithm", "dqn", "--hidden", "8", "--set", "target_every=150", "--set", "held_out=0"]
OPTIONS = {"algorithm": "dqn", "hidden": [8], "set": {"target_every": 150, "held_out": 0}}
UNIT = np.random.default_rng(1).uniform(size=500)


@pytest.fixture(scope="module")
def csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "delayed.csv"
    pyarrow.csv.write_csv(delayed_reward(), path)
    return path


def command(*arguments):
    return [sys.executable, "-m", "backtrail", *map(str, arguments)]


@pytest.mark.slow
def test_exact_resume_in_a_fresh_process(csv, tmp_path):
    bt.train(csv, out=tmp_path / "p", updates=100, **OPTIONS)
    flags = [*FLAGS, "--out", tmp_path / "p", "--updates", 300, "--resume", "--json"]
    done = subprocess.run(command("train", csv, *flags), capture_output=True, check=True)
    assert json.loads(done.stdout)["updates"] == 300
    resumed = bt.train(csv, out=tmp_path / "p", updates=400, resume=True, **OPTIONS)
    assert same_learner(resumed, bt.train(csv, updates=400, **OPTIONS))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_exact_resume_after_a_signal(stop, csv, tmp_path):
    out, workspace = tmp_path / "p", tmp_path / "p.training"
    arguments = [
        "train",
        csv,
        *FLAGS,
        "--out",
        out,
        "--updates",
        10**8,
        "--checkpoint-every",
        "0.05s",
    ]
    # The command would inherit an ignored SIGINT, which a shell's background jobs have.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True) as process:
        while not (workspace / "checkpoint.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert not out.exists()
    updates = read_checkpoint(workspace)[0]["step"] + 50
    resumed = bt.train(csv, out=out, resume=True, updates=updates, **OPTIONS)
    assert same_learner(resumed, bt.train(csv, updates=updates, **OPTIONS))
    assert not workspace.exists()


@pytest.mark.parametrize("stop", [7, 16])
def test_exact_resume_while_streaming_with_priorities(stop, csv, tmp_path):
    options = OPTIONS | {
        "updates": 40,
        "sampler": "prioritised",
        "set": {"block_rows": 1100, "held_out": 0},
    }
    with pytest.raises(KeyboardInterrupt):
        bt.train(csv, out=tmp_path / "p", callbacks=[interrupt_at(stop)], **options)
    assert same_learner(
        bt.train(csv, out=tmp_path / "p", resume=True, **options), bt.train(csv, **options)
    )


def test_resuming_with_other_options_is_refused(csv, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        bt.train(csv, out=tmp_path / "p", callbacks=[interrupt_at(5)], **OPTIONS)
    with pytest.raises(bt.BacktrailError, match="started with seed 0, not 1"):
        bt.train(csv, out=tmp_path / "p", resume=True, seed=1, **OPTIONS)
    assert read_checkpoint(tmp_path / "p.training")[0]["step"] == 5


def test_same_seed(csv, tmp_path):
    flags = [*FLAGS, "--out", tmp_path / "p", "--updates", 50, "--seed", 1]
    other_hashes = os.environ | {"PYTHONHASHSEED": "7"}
    subprocess.run(command("train", csv, *flags), env=other_hashes, check=True)
    apart = bt.load(tmp_path / "p")
    assert same_learner(apart, bt.train(csv, updates=50, seed=1, **OPTIONS))
    assert not same_learner(apart, bt.train(csv, updates=50, seed=2, **OPTIONS))


def test_results_do_not_depend_on_when_python_wakes(csv):
    assert same_learner(
        *(bt.train(csv, updates=60, log_every=every, **OPTIONS) for every in (7, 60))
    )


def test_continuing_on_the_same_logs_equals_one_long_run(csv):
    continued = bt.train(csv, start=bt.train(csv, updates=100, **OPTIONS), updates=100)
    assert (continued.training["updates"], continued.training["global_step"]) == (100, 200)
    assert same_learner(continued, bt.train(csv, updates=200, **OPTIONS))


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(csv, tmp_path):
    def spoil(episodes, policy):
        late = policy.training["global_step"] >= 20
        return {"reward": episodes.reward + 1e30 * late}

    options = OPTIONS | {"set": {"refresh_every": 10, "held_out": 0}}
    with pytest.raises(
        RunError, match=r"NaN or infinite between updates 20 and 30.*last good checkpoint"
    ):
        bt.train(csv, out=tmp_path / "p", transforms=[spoil], **options)
    info, arrays = read_checkpoint(tmp_path / "p.training")
    assert info["step"] == 20
    assert all(np.isfinite(array).all() for array in arrays.values())


@pytest.mark.parametrize("algorithm", ["dqn", "iql"])
def test_warm_start(algorithm, tmp_path):
    first = bt.train(bandit(UNIT, lambda x: "hi"), out=tmp_path / "first", updates=50, **OPTIONS)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    later = bandit(UNIT + 100, lambda x: "lo")
    second = bt.train(later, start=tmp_path / "first", algorithm=algorithm, updates=0)
    assert scores(second, x=[0.1, 0.9]) == pytest.approx(scores(first, x=[0.1, 0.9]), abs=1e-5)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("more", [{}, {"duelling": True}, {"activation": "tanh"}])
def test_new_action_and_category_disturb_nothing(more):
    def logs(labels, plans):
        return bandit(UNIT, lambda x: "push", labels) | {"plan": np.resize(plans, len(UNIT))}

    rows = {"x": [0.1, 0.5, 0.9], "plan": ["free", "paid", "trial"]}
    first = bt.train(
        logs(["email", "push"], ["free", "paid"]),
        updates=200,
        **OPTIONS | {"set": more | {"held_out": 0}},
    )
    grown = bt.train(logs(["call", "push"], ["trial", "free"]), start=first, updates=0)
    assert grown.subpolicy_for().coding.actions.labels == ("email", "push", "call")
    assert scores(grown, **rows)[:, :2] == pytest.approx(scores(first, **rows), abs=1e-5)
    assert (scores(grown, **rows).argmin(axis=1) == 2).all()


def test_a_new_action_that_pays_more_is_learned():
    options = OPTIONS | {"hidden": [32, 32], "updates": 1500}
    first = bt.train(bandit(UNIT, lambda x: "push", ["email", "push"]), **options)
    second = bt.train(bandit(UNIT, lambda x: "call", ["call", "push"]), start=first, **options)
    assert set(second.act({"x": UNIT})["action"]) == {"call"}


def test_a_continued_policy_cannot_change_its_shape(csv):
    with pytest.raises(bt.BacktrailError, match="hidden cannot change"):
        bt.train(csv, start=bt.train(csv, updates=0, **OPTIONS), hidden=[16])


def test_a_refused_command_keeps_the_checkpoint_and_a_new_rate_can_resume_it(csv, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        bt.train(csv, out=tmp_path / "p", callbacks=[interrupt_at(5)], **OPTIONS)
    with pytest.raises(bt.BacktrailError, match="no algorithm"):
        bt.train(csv, out=tmp_path / "p", algorithm="dqnn")
    assert read_checkpoint(tmp_path / "p.training")[0]["step"] == 5
    slower = OPTIONS | {"set": OPTIONS["set"] | {"learning_rate": 1e-4}}
    with pytest.warns(bt.BacktrailWarning, match="from 0.001 to 0.0001"):
        bt.train(csv, out=tmp_path / "p", resume=True, updates=6, **slower)


def test_resuming_on_corrected_logs_is_refused(tmp_path):
    rows = {"episode": [1, 1], "x": [1.0, 2.0], "action": ["a", "b"], "reward": [0, 1]}
    bt.train(rows, out=tmp_path / "p", updates=0, **OPTIONS)
    with pytest.raises(bt.BacktrailError, match="other logs"):
        bt.train(rows | {"x": [1.0, 2000.0]}, out=tmp_path / "p", resume=True, **OPTIONS)


def test_continuing_says_what_cannot_change():
    rows = {"x": [1.0, 2.0], "action": [10.5, 20.5], "reward": [0, 1]}
    first = bt.train(rows, algorithm="bc", updates=0)
    with pytest.warns(bt.BacktrailWarning, match="clipped to 10.5..20.5"):
        bt.train(rows | {"action": [30.5, 40.5]}, start=first, updates=0)
    with pytest.warns(bt.BacktrailWarning, match="keeps its dropout"):
        bt.train(rows, start=first, updates=0, set={"dropout": 0.5})


@pytest.mark.parametrize("present", ["p", "q"])
def test_continuing_keeps_the_networks_of_absent_agents(present):
    rows = {"agent": ["p", "q"], "x": [1.0, 2.0], "action": ["a", "b"], "reward": [0, 1]}
    first = bt.train(rows, policy_of={"p": "one"}, updates=0, **OPTIONS)
    own = {name: [column[present == "q"]] for name, column in rows.items()}
    second = bt.train(own, start=first, updates=0)
    assert list(second.act(rows)["action"]) == ["a", "b"]
    assert same_learner(bt.train(rows, start=second, updates=0), first)
