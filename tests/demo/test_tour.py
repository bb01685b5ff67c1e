import shlex
from pathlib import Path

import pytest

import backtrail as bt
from backtrail.demo import ROLES, Process, simulate, true_value
from backtrail.demo.tour import free_folder


def test_dqn_takes_most_of_the_possible_gain():
    policy = bt.train(bt.read(simulate(10_000), **ROLES), algorithm="dqn")
    assert Process().share_of_gain(policy) >= 0.8


def test_the_demo_tells_the_truth_and_its_commands_repeat_it(tmp_path, cli):
    result = cli("demo", "--out", tmp_path / "a b", "--episodes", 600, "--seed", 3, "--json").json
    assert result["true_values"]["learned"] == pytest.approx(true_value(bt.load(result["policy"])))
    assert result["verdict"].capitalize() in Path(result["report"]).read_text()
    inspect, train, evaluate, act = (
        cli(*shlex.split(command)[1:], "--json").json for command in result["commands"]
    )
    assert inspect["episodes"] == 600
    assert evaluate["difference"] == result["evaluation"]["difference"]
    assert train["algorithm"] == "auto"
    assert act["rows"] == result["rows"]


def test_the_demo_overwrites_nothing(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "backtrail-demo").mkdir()
    (tmp_path / "decisions.csv").write_text("mine")
    assert free_folder(None) == Path("backtrail-demo-2")
    refused = cli("demo", "--out", tmp_path)
    assert (refused.status, "overwrites nothing" in refused.err) == (2, True)
    assert (tmp_path / "decisions.csv").read_text() == "mine"


def test_inspect_finds_nothing_wrong_with_the_demos_log():
    assert bt.read(simulate(300), **ROLES).summary()["warnings"] == []
