"""What each released version stored opens whole, and can be worked on."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import backtrail as bt
from backtrail.demo import ROLES
from tests.pipeline.projects import deliver_days, end_of
from tests.serving.conftest import running
from tests.stored.make import ROWS, TINY, chances, new_item_scores, table_chances

VERSIONS = sorted(Path(__file__).parent.glob("version-*"))
since_version_2 = pytest.mark.parametrize(
    "expected", VERSIONS[1:], indirect=True, ids=lambda path: path.name
)


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored", symlinks=True))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["policy", "recurrent"])
def test_a_policy_answers_as_it_did_and_trains_on(expected, name):
    assert chances(name) == pytest.approx(expected[name], abs=1e-5)
    assert bt.train("log.csv", start=name, updates=5).training["global_step"] == 25


def test_a_policy_still_knows_the_episodes_that_it_was_trained_on(expected):
    assert sorted(bt.read("log.csv", **ROLES).load().identity) == sorted(
        bt.load("policy").trained_on
    )


def test_a_checkpoint_resumes_to_the_policy_of_the_undisturbed_run(expected):
    steps = []

    def note(progress):
        steps.append(progress.step)

    note.every = 5
    bt.train(bt.read("log.csv", **ROLES), out="interrupted", resume=True, callbacks=[note], **TINY)
    assert steps == [15, 20]
    assert chances("interrupted") == pytest.approx(expected["policy"], abs=1e-4)


def test_a_store_holds_the_rows_of_its_log(expected):
    with open("log.csv") as file:
        logged = [
            (int(row["user"]), row["offer"], float(row["spend"])) for row in csv.DictReader(file)
        ]
    stored = bt.read("store").to_arrow().to_pylist()
    assert sorted((row["user"], row["offer"], row["spend"]) for row in stored) == sorted(logged)


def test_a_decision_log_reads_and_grows(expected):
    logs = bt.read("decisions")
    assert (logs.rows, logs.episodes, logs.summary()["mean_return"]) == (2, 1, 12.5)
    with running("policy", log="decisions") as client:
        client.act(ROWS[0])
    assert bt.read("decisions").rows == 3


def test_a_project_keeps_its_history_and_runs_on(expected):
    project = bt.Project("project")
    assert chances(project.status()["current"]) == pytest.approx(expected["live"], abs=1e-5)
    project.run(until="2026-03-05")
    assert [run["global_step"] for run in project.status()["runs"]] == [20, 40, 60]
    project.rollback()
    assert chances(project.status()["current"]) == pytest.approx(expected["live"], abs=1e-5)


@since_version_2
@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("transformer", chances),
        ("auto", table_chances),
        ("rules", table_chances),
        ("catalogue", new_item_scores),
    ],
)
def test_each_kind_of_scorer_answers_as_it_did(expected, name, answers):
    assert answers(name) == pytest.approx(expected[name], abs=1e-5)


@since_version_2
def test_a_catalogues_store_and_decision_log_keep_their_actions(expected):
    stored = bt.read("catalogue-store")
    assert (stored.rows, stored.summary()["action_table"]["actions"]) == (600, 300)
    assert set(stored.load().allowed.sum(axis=1)) == {2}
    served = bt.read("catalogue-decisions")
    (row,) = served.to_arrow().to_pylist()
    assert (row["item"], row["reward"], row["returned"]) == ("honey", 3, 1)
    assert served.action_table.columns["sweetness"][served.action_table.places(["honey"])] == 3


@since_version_2
def test_a_projects_evidence_goes_on_adding_up(expected):
    project = bt.Project("gated")
    assert project.status()["live"] == expected["gated"]
    deliver_days(project.path, [3], rows=100)
    live = project.run(end_of(3))["live"]
    assert (live["since"], live["verdict"]) == (2, "better")
    assert live["observed"]["estimate"] == pytest.approx(0.45, abs=0.03)
