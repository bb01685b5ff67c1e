"""`inspect` and `convert`."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest

import backtrail as bt
from tests.logs.tables.helpers import table, warned, write

LOG = """
    user,sent_at,plan,age,offer,spend
    a,2026-03-02,free,30,mail,1
    a,2026-03-03,free,,push,2
    b,2026-03-02,<b>paid</b>,50,mail,6
    """
ROLES = ["--episode", "user", "--time", "sent_at", "--action", "offer", "--reward", "spend"]


def test_inspect_gives_the_figures(cli, tmp_path):
    found = cli("inspect", write(tmp_path, LOG), *ROLES, "--json").json
    assert {
        key: found[key] for key in ("format", "rows", "episodes", "mean_return", "ends", "warnings")
    } == {
        "format": "csv",
        "rows": 3,
        "episodes": 2,
        "mean_return": 4.5,
        "ends": {"terminated": 2, "truncated": 0, "open": 0},
        "warnings": [],
    }
    actions, (plan, age) = found["actions"], found["features"]
    assert (actions["labels"], actions["counts"], actions["mean_rewards"]) == (
        ["mail", "push"],
        [2, 1],
        [3.5, 2],
    )
    assert (plan["kind"], age["kind"], age["mean"]) == ("category", "number", 40)
    assert (age["missing"], found["roles"]["time"]) == (pytest.approx(1 / 3), "sent_at")
    assert (
        sum(found["returns"]["histogram"]["counts"])
        == sum(found["lengths"]["histogram"]["counts"])
        == 2
    )


def test_inspect_states_its_choices_and_writes_a_page(cli, tmp_path):
    outcome = cli("inspect", write(tmp_path, LOG), *ROLES, "--report", tmp_path / "page.html")
    assert "without a flag is terminated" in outcome.out and "discrete, 2 labels" in outcome.out
    assert "&lt;b&gt;paid" in (tmp_path / "page.html").read_text()


def test_bad_input_exits_with_2_and_no_traceback(cli, tmp_path):
    outcome = cli("inspect", write(tmp_path, LOG), "--action", "ofer")
    assert (outcome.status, outcome.out) == (2, "")
    assert "Did you mean 'offer'" in outcome.err and "Traceback" not in outcome.err


def test_inspect_imports_no_learning_library(tmp_path):
    arguments = ["-X", "importtime", "-m", "backtrail", "inspect", write(tmp_path, LOG), *ROLES]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pyarrow" in imported
    assert imported.isdisjoint({"jax", "ray", "torch", "gymnasium", "h5py", "openpyxl"})


def test_convert_writes_a_store_that_needs_no_roles(cli, tmp_path):
    converted = cli(
        "convert", write(tmp_path, LOG), *ROLES, "--out", tmp_path / "store", "--json"
    ).json
    reopened = cli("inspect", tmp_path / "store", "--json").json
    assert all(
        converted[key] == reopened[key] for key in ("rows", "mean_return", "ends", "actions")
    )
    assert (converted["format"], reopened["format"]) == ("csv", "store")


def test_convert_replaces_only_what_it_wrote(cli, tmp_path):
    log, notes = write(tmp_path, LOG), write(tmp_path, "name,phone\nme,1\n", "notes.csv")
    for out in (log, notes, tmp_path):
        assert cli("convert", log, *ROLES, "--out", out).status == 2
    assert notes.read_text() == "name,phone\nme,1\n"
    assert cli("convert", log, *ROLES, "--out", notes, "--overwrite").status == 0
    assert cli("convert", log, *ROLES, "--out", notes, "--json").json["to"] == "csv"


def test_convert_escapes_formulas_unless_told_not_to(cli, tmp_path):
    log, out = write(tmp_path, "action,reward\n=1+1,1\nb,0\n"), tmp_path / "out.csv"
    assert warned(cli("convert", log, "--out", out, "--json").json, "--no-escape")
    assert "'=1+1" in out.read_text()
    assert cli("convert", log, "--out", out, "--no-escape").status == 0
    assert "'=" not in out.read_text()


def noisy(rows=200, **columns):
    rng = np.random.default_rng(0)
    reward = np.where(rng.random(rows) < 0.3, rng.exponential(10, rows), 0)
    base = {"x": rng.normal(size=rows), "age": rng.integers(18, 80, rows), "reward": reward}
    made = {name: make(reward) if callable(make) else make for name, make in columns.items()}
    return table(**base | made)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"order": [f"o{i}" for i in range(200)]}, "'order' looks like an id"),
        ({"row": np.arange(200)}, "'row' looks like an id"),
        ({"action": ["mail", "Mail"] * 100}, "The action has both 'Mail' and 'mail'"),
        ({"order no": np.arange(200)}, "--ignore 'order no'."),
        ({"tax": lambda reward: 0.2 * reward}, "'tax' gives the reward away"),
        ({"bought": lambda reward: reward > 0}, "'bought' gives the reward away"),
        ({"sent": [0, 1] * 100}, "'sent' repeats the action"),
        ({"x": [1e30] + [0.5] * 199}, "'x' reaches 1e+30"),
        ({"plan": ["free", "Free"] * 100}, "both 'Free' and 'free'"),
        ({"propensity": [1] * 200}, "never explored"),
        ({"reward": [0] * 200}, "Every reward is 0"),
        ({"terminated": ([0] * 19 + [1]) * 10}, "--time-limit 20"),
        (
            {"episode": np.arange(200) // 2, "terminated": [0] * 200, "reward": [0, 1] * 100},
            "100% of the reward",
        ),
    ],
)
def test_inspect_warns(columns, words):
    assert warned(bt.read(noisy(**columns)).summary(), words)


def test_an_ordinary_log_gets_no_warnings():
    assert bt.read(noisy()).summary()["warnings"] == []


def test_open_bandit_log(cli, data):
    roles = [
        "--time",
        "timestamp",
        "--action",
        "item_id",
        "--reward",
        "click",
        "--propensity",
        "propensity_score",
    ]
    found = cli("inspect", data / "obd" / "bts-all.csv.gz", *roles, "--json").json
    assert (found["rows"], found["episodes"], found["mean_return"]) == (10_000, 10_000, 0.0042)
    assert found["actions"]["labels"] == list(range(80))
    kinds = [feature["kind"] for feature in found["features"]]
    assert kinds == ["number"] + ["category"] * 4 + ["number"] * 80
    assert len(found["warnings"]) == 1


_CONVERT_AND_WAIT = """
import sys, time
from backtrail.cli.app import main
from backtrail.logs import ingest

def wait(*_):
    print("spilled", flush=True)
    time.sleep(60)

ingest.settle = wait
main()
"""


@pytest.mark.slow
def test_left_behind(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    path = write(tmp_path, "episode,action,reward\n" + "1,a,1\n" * 5000)
    arguments = ["convert", path, "--out", tmp_path / "store", "--memory", "10KB"]
    with subprocess.Popen(
        [sys.executable, "-c", _CONVERT_AND_WAIT, *arguments],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(scratch)},
    ) as process:
        assert process.stdout.readline() == b"spilled\n" and any(scratch.rglob("*.arrow"))
        process.terminate()
    assert process.returncode == 143
    assert sorted(x.name for x in tmp_path.rglob("*")) == ["log.csv", "scratch"]


def test_a_full_disk_is_not_bad_input(cli, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = write(tmp_path, LOG)
    for target, memory in (("pyarrow.ipc.new_stream", "10"), ("os.fsync", "1GB")):
        with monkeypatch.context() as patch:
            patch.setattr(target, full)
            arguments = ["convert", path, *ROLES, "--out", tmp_path / "store", "--memory", memory]
            done = cli(*arguments)
        assert done.status == 1 and "space" in done.err
