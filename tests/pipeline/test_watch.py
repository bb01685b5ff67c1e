"""The watch on the live policy, and backing out."""

import shutil

import numpy as np
import pytest

import backtrail as bt
from backtrail.pipeline import Project
from backtrail.pipeline.history import read_run
from backtrail.spec import BacktrailWarning
from tests.pipeline.projects import column, configure, deliver, end_of, play, played_day
from tests.serving.conftest import running

DAY = {"rows": 4000}


def watching(folder, training=(), logs=(), **promotion):
    return configure(
        folder,
        logs=dict(logs),
        training={"algorithm": "constant", **dict(training)},
        schedule={"window": 9},
        promotion={"rule": "better", **promotion},
    )


def pushes(project):
    return bt.load(project.current).act({"x": 0.5}, probabilities=True)["p_push"]


@pytest.fixture(scope="module")
def good_days(tmp_path_factory):
    project = watching(tmp_path_factory.mktemp("good_days"))
    assert play(project, [0.5] * 3, **DAY)["live_run"] == 1
    return project.path


@pytest.fixture
def folder(good_days, tmp_path):
    return shutil.copytree(good_days, tmp_path / "project", symlinks=True)


def test_status_shows_the_forecast_beside_the_observed_gain(folder, cli):
    live = cli("status", folder, "--json", "--report", folder / "page.html").json["live"]
    for gain in (live["forecast"], live["observed"]):
        assert 0.1 < gain["low"] < 0.225 < gain["high"] < 0.35
    assert (live["verdict"], live["since"]) == ("better", 2)
    for text in (cli("status", folder).out, (folder / "page.html").read_text()):
        assert "orecast" in text and "bserved since period 2" in text


def test_without_the_setting_a_reversal_is_only_told(folder, cli):
    project = Project(folder)
    deliver(folder, "4", played_day(project, 4, -0.5, **DAY))
    outcome = cli("run", folder, "--until", end_of(4), "--json")
    assert (
        "is worse than the model of the original" in outcome.err
        and "rollback = true" in outcome.err
    )
    assert "is worse than the model of the original" in outcome.json["runs"][-1]["warnings"][-1]
    live = outcome.json["live"]
    assert (outcome.json["live_run"], live["verdict"], live["since"]) == (1, "worse", 4)
    assert live["observed"]["low"] < -0.225 < live["observed"]["high"] < 0
    with pytest.warns(BacktrailWarning, match="is worse"):
        project.run(end_of(4))
    assert project.promote(0)["live_run"] == 0


def test_a_first_policy_falls_back_to_the_clone_and_stays_out(folder):
    project = watching(folder, rollback=True)
    with running(folder, poll="0.02s", log=folder.parent / "log") as server:
        status = play(project, [-0.5], **DAY)
        assert (status["live_run"], column(status, "rolled_back")[0]) == (0, True)
        assert pushes(project) == pytest.approx(0.5, abs=0.03)
        server.wait_for(version=bt.load(folder / "current").version)
    # Most of the window still speaks for pushing, so the next runs learn it again.
    assert play(project, [-0.5], **DAY)["live_run"] == 0


def test_a_kill_just_after_backing_out_changes_nothing(folder):
    project = watching(folder, rollback=True)
    before = play(project, [-0.5], **DAY)
    shutil.rmtree(folder / "runs" / "000004" / "promote")
    (folder / "runs" / "000004" / "run.json").unlink()
    assert project.run(end_of(4)) == before


def test_a_worse_successor_gives_way_to_the_policy_that_it_replaced(folder):
    watching(folder, rollback=True)
    spoiling = Project(
        folder, transforms=[lambda episodes: episodes.replace(reward=-episodes.reward)]
    )
    play(spoiling, [0.5], **DAY)
    spoiling.promote(4)
    status = play(Project(folder), [0.5], **DAY)
    assert (
        status["live_run"] == 1 and "worse than the policy of run 1" in status["runs"][-1]["reason"]
    )


def test_a_chain_of_policies_that_each_look_harmless_cannot_drift_below_the_start(tmp_path):
    """Every run learns the same bad policy. A day shows too little, and none differs from the last."""
    watching(tmp_path, rule="always", rollback=True)
    project = Project(
        tmp_path, transforms=[lambda episodes: episodes.replace(reward=1.0 * episodes.action)]
    )
    status = play(project, [-0.25])
    while status["live_run"] != 0 and len(status["runs"]) < 15:
        status = play(project, [-0.25])
    assert status["live_run"] == 0 and read_run(project.path, len(status["runs"]))["watch"][
        "since"
    ] < len(status["runs"])


def test_a_policy_that_comes_to_break_a_guardrail_is_taken_back(tmp_path):
    def leaving(share):
        return {
            "left": lambda pushed: (
                1.0 * (np.random.default_rng(0).random(4000) < 0.02 + share * pushed)
            )
        }

    project = watching(
        tmp_path, logs={"outcomes": "left"}, limit="left<=logged+0.02", rollback=True
    )
    assert play(project, [0.5] * 2, **DAY, **leaving(0))["live_run"] == 1
    status = play(project, [0.5], **DAY, **leaving(0.2))
    assert status["live_run"] == 0 and "breaks the limit left<=" in status["runs"][-1]["reason"]


def test_without_exploration_it_says_that_it_cannot_tell(tmp_path):
    status = play(watching(tmp_path, {"explore": 0}, rollback=True), [0.5, -0.5])
    assert (status["live_run"], status["live"]["verdict"]) == (1, "unclear")
    assert status["live"]["reason"].startswith("Exploration is too thin to tell")


def test_a_damaged_live_policy_is_told_and_blocks_no_run(folder):
    day = played_day(Project(folder), 4, 0.5, **DAY)
    (folder / "current" / "weights.safetensors").write_bytes(b"")
    deliver(folder, "4", day)
    run = Project(folder).run(end_of(4))["runs"][-1]
    assert run["state"] == "done" and "is live but damaged" in run["warnings"][-1]
