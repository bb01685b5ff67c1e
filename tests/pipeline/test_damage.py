"""Files of a project that were cut short or emptied, and switches that were interrupted."""

import errno
import itertools
import os
import shutil

import pytest

import backtrail as bt
from backtrail.pipeline import Project
from backtrail.pipeline.layout import policy_folder
from tests.pipeline.projects import TINY, bandit_day, column, configure, deliver_days, end_of


@pytest.fixture(scope="module")
def three_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three_runs")
    deliver_days(folder, range(1, 5))
    configure(folder).run(end_of(3))
    return folder


@pytest.fixture
def project(three_runs, tmp_path):
    return Project(shutil.copytree(three_runs, tmp_path / "project", symlinks=True))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def linked(project):
    link = project.path / "current"
    return link.resolve() if link.is_symlink() else None


def test_half_rollback(project, cli):
    (project.path / "runs/000001/run.json").write_text("")
    answer = cli("rollback", project.path, "--json").json
    assert (answer["live_run"], column(answer, "state")) == (2, ["damaged", "done", "done"])
    assert "damaged" in cli("status", project.path, "--report", project.path / "page.html").out

    (project.path / "runs/000001/run.json").write_text('{"format_version": 99}')
    assert cli("rollback", project.path).status == 2
    assert project.current == linked(project) == policy_folder(project.path, 2)


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize(
    ("switch", "after"),
    [(Project.rollback, 2), (lambda p: p.rollback(clear=True), None), (lambda p: p.promote(1), 1)],
)
def test_a_switch_that_is_stopped_at_any_write_is_all_or_nothing(project, switch, after, stop):
    for allowed in itertools.count():
        writes, replace = itertools.count(), os.replace

        def write(*paths, allowed=allowed, writes=writes, replace=replace):
            if next(writes) >= allowed:
                raise stop
            replace(*paths)

        failure = None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", write)
            try:
                switch(project)
            except type(stop) as error:
                failure = error
        live = project.status()["live_run"]
        assert project.current == linked(project)
        if live != 3:
            break
        assert failure
    assert live == after and allowed > 0 and not isinstance(failure, OSError)


def test_damaged_live(project, cli):
    cut_short(policy_folder(project.path, 2) / "weights.safetensors")
    for command in (["rollback"], ["promote", "--run", 2]):
        refused = cli(*command, project.path)
        assert (refused.status, "Nothing was switched" in refused.err) == (2, True)
        assert project.status()["live_run"] == 3


@pytest.mark.parametrize(
    "pattern",
    [
        "000003/train/policy/weights.safetensors",
        "000003/train/policy/learner.safetensors",
        "000003/train/policy/policy.json",
        "000003/run.json",
        "000003/*/step.json",
        "00000[23]/*.json",
        "rows/3/*.parquet",
        "rows/catalogue.json",
        "format.json",
    ],
)
def test_a_damaged_file_never_blocks_the_next_run(project, pattern):
    if "learner" in pattern:
        shutil.rmtree(project.path / "runs")
        configure(project.path, training=TINY).run(end_of(3))
    assert list((project.path / "runs").glob(pattern))
    for path in list((project.path / "runs").glob(pattern)):
        cut_short(path)
    status = project.run(end_of(4))
    assert (status["live_run"], status["runs"][-1]["rows"]) == (4, 120)
    assert bt.load(project.current).act({"x": [0.5]})["offer"][0] in ("email", "push")


def test_damaged_rows_are_fetched_again_or_reported_lost(project):
    cut_short(next(project.path.glob("runs/rows/2/*")))
    (project.path / "logs" / "day-2.csv").unlink()
    run = project.run(end_of(4))["runs"][-1]
    assert run["rows"] == 80 and "copy of period 2 was damaged" in run["warnings"][0]

    configure(project.path / "fetched", logs={"path": None})
    fetched = Project(project.path / "fetched", ingest=lambda start, _: bandit_day(start.day - 1))
    fetched.run(end_of(2))
    cut_short(next(fetched.path.glob("runs/rows/1/*")))
    assert fetched.run(end_of(3))["runs"][-1]["rows"] == 120


def test_a_damaged_record_of_the_live_policy_says_how_to_go_on(project, cli):
    cut_short(project.path / "runs" / "live.json")
    assert "Delete it, and choose one" in cli("run", project.path, "--until", end_of(4)).err
    (project.path / "runs" / "live.json").unlink()
    assert project.promote(3)["live_run"] == 3
