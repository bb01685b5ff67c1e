"""A kill leaves the folder as it is at that moment, so a copy made then stands for one."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest

import backtrail as bt
from backtrail.pipeline import Project, Step
from tests.pipeline.projects import TINY, column, configure, deliver_days, end_of

RUNS = 2


def count(context):
    context.state["runs"] += 1
    if os.environ.get("KILL_IN_RUN") == str(context.run):
        (context.out / "half").write_text("written")
        os.kill(os.getpid(), signal.SIGKILL)


def opened(folder):
    return Project(folder, steps=[Step("count", count, ["promote"], {"runs": 0})])


def prepared(folder):
    configure(folder, training=TINY | {"log_every": 10, "checkpoint_every": "0.000001s"})
    deliver_days(folder, range(1, RUNS + 1))
    return opened(folder)


def outcome(project):
    """The runs, each policy's weights and optimiser state, and which files there are."""
    status, policies = project.status(), []
    for folder in sorted(project.path.glob("runs/*/train/policy")):
        policy = bt.load(folder)
        policies.append(
            [policy.version, {k: v.tobytes() for k, v in policy.learner.arrays.items()}]
        )
    files = {str(path.relative_to(project.path)) for path in project.path.rglob("*")}
    files = {name for name in files if "tfevents" not in name}
    steps = [path.read_text() for path in sorted(project.path.glob("runs/*/count/step.json"))]
    return status["runs"], status["live_run"], policies, files, steps


def assert_whole(project):
    if project.current:
        assert bt.load(project.current).act({"x": [0.5]})["offer"][0] in ("email", "push")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    project = prepared(tmp_path_factory.mktemp("undisturbed"))
    assert column(project.run(end_of(RUNS)), "global_step") == [20, 40]
    return outcome(project)


def before_each_rename(monkeypatch, action):
    """Every write ends in a rename, and so does every step."""

    def preceded(rename):
        return lambda *paths, **options: (action(), rename(*paths, **options))[1]

    monkeypatch.setattr(os, "replace", preceded(os.replace))
    monkeypatch.setattr(os, "rename", preceded(os.rename))


def test_a_kill_at_any_write_or_step_boundary_changes_nothing(tmp_path, undisturbed):
    project, copies = prepared(tmp_path / "project"), []

    def copy():
        copies.append(shutil.copytree(project.path, tmp_path / f"{len(copies)}", symlinks=True))

    with pytest.MonkeyPatch.context() as patch:
        before_each_rename(patch, copy)
        project.run(end_of(RUNS))
    assert any(list(folder.rglob("checkpoint.safetensors")) for folder in copies)
    assert len(copies) > 10 * RUNS
    for folder in copies:
        for draft in folder.rglob(".*.partial"):
            for file in filter(os.path.isfile, [draft, *draft.rglob("*")]):
                os.truncate(file, file.stat().st_size // 2)
        assert_whole(opened(folder))
        opened(folder).run(end_of(RUNS))
        assert outcome(opened(folder)) == undisturbed, folder


def test_a_disk_that_fills_up_again_and_again_changes_nothing(tmp_path, undisturbed):
    project = prepared(tmp_path)
    for room in itertools.count():
        writes = itertools.count()

        def write(room=room, writes=writes):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            before_each_rename(patch, write)
            try:
                project.run(end_of(RUNS))
                break
            except (OSError, bt.BacktrailError) as error:
                assert "No space left" in str(error)
        assert_whole(project)
    assert room > 4
    assert outcome(project) == undisturbed


@pytest.mark.slow
def test_a_real_kill_frees_the_lock_and_the_next_run_finishes(tmp_path, undisturbed):
    project = prepared(tmp_path)
    code = f"from tests.pipeline.test_kills import *; opened({str(tmp_path)!r}).run(end_of(RUNS))"
    killed = subprocess.run([sys.executable, "-c", code], env=os.environ | {"KILL_IN_RUN": "1"})
    assert killed.returncode == -signal.SIGKILL
    assert column(project.status(), "state") == ["unfinished"]
    assert_whole(project)
    project.run(end_of(RUNS))
    assert outcome(project) == undisturbed
