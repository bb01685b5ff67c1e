import shutil

import numpy as np
import pyarrow as pa
import pytest
from filelock import FileLock

import backtrail as bt
from backtrail.models import weights_of
from backtrail.spec import BacktrailError, BacktrailWarning
from backtrail.storage import LogFile
from tests.pipeline.projects import (
    QUICK,
    TINY,
    bandit_day,
    column,
    configure,
    deliver,
    deliver_days,
    end_of,
)


def policy_of(project, run):
    return bt.load(project.path / "runs" / f"{run:06d}" / "train" / "policy")


def test_a_new_project_backfills_and_a_second_call_does_nothing(tmp_path, cli):
    configure(tmp_path, training=TINY)
    deliver_days(tmp_path, [1, 2, 3])
    first = cli("run", tmp_path, "--until", "2026-03-04T00:00:00", "--json").json
    assert column(first, "id") == [1, 2]
    assert column(first, "rows") == [40, 80]
    assert column(first, "global_step") == [20, 40]
    assert column(first, "promoted") == [True, True]
    assert bt.load(first["current"]).training["global_step"] == 40
    assert (tmp_path / "current").resolve().samefile(first["current"])

    again = cli("run", tmp_path, "--until", "2026-03-04T23:59:59", "--json").json
    assert again == first | {"plan": []}
    assert cli("status", tmp_path, "--json").json["runs"] == first["runs"]
    assert "The policy of run 2 is live" in cli("status", tmp_path).out


def test_a_dry_run_shows_the_plan_and_writes_nothing(tmp_path, cli):
    configure(tmp_path, schedule={"lag": 1, "window": 2})
    before = sorted(tmp_path.rglob("*"))
    shown = cli("run", tmp_path, "--until", "2026-03-06", "--dry-run", "--json").json
    assert [run["window"] for run in shown["plan"]] == [[], [1], [1, 2], [2, 3]]
    assert (shown["runs"], shown["current"]) == ([], None)
    assert "2 to 3" in cli("run", tmp_path, "--until", "2026-03-06", "--dry-run").out
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("lag", "window", "periods"),
    [
        (0, 1, [[1], [2], [3], [4]]),
        (0, 3, [[1], [1, 2], [1, 2, 3], [2, 3, 4]]),
        (1, 2, [[], [1], [1, 2], [2, 3]]),
        (2, 5, [[], [], [1], [1, 2]]),
    ],
)
def test_runs_train_on_exactly_their_periods(tmp_path, lag, window, periods):
    seen = []

    def note(episodes):
        seen.append(sorted({int(x) for x in episodes.features["x"]}))
        return episodes

    configure(tmp_path, schedule={"lag": lag, "window": window})
    days = [bandit_day(period, 12, x=np.full(12, period + 0.5)) for period in range(6)]
    deliver(tmp_path, "all", pa.concat_tables(days))
    project = bt.Project(tmp_path, transforms=[note])
    for run, expected in enumerate(periods, 1):
        seen.clear()
        record = project.run(end_of(run))["runs"][-1]
        assert (seen[0] if seen else []) == expected
        assert record["rows"] == 12 * len(expected)
        assert record["state"] == ("done" if expected else "skipped")


def test_an_empty_or_thin_newest_period_is_skipped_and_the_live_policy_stays(tmp_path):
    project = configure(tmp_path, schedule={"window": 2}, training=TINY)
    deliver_days(tmp_path, [1, 4])
    deliver(tmp_path, "day-3", bandit_day(3, rows=4))
    (tmp_path / "logs" / "day-2.csv").write_text("at,x,offer,reward,propensity\n")
    status = project.run(end_of(3))
    assert column(status, "state") == ["done", "skipped", "skipped"]
    assert "newest period, 2, is empty" in status["runs"][1]["reason"]
    assert "Too few transitions to train on: 4" in status["runs"][2]["reason"]
    assert status["live_run"] == 1
    assert column(project.run(end_of(4)), "global_step") == [20, 20, 20, 40]


def test_a_missing_older_period_is_left_out_until_its_rows_come(tmp_path):
    project = configure(tmp_path)
    deliver_days(tmp_path, [1, 3, 4])
    with pytest.warns(BacktrailWarning, match="run 3: Periods without rows .*: 2"):
        project.run(end_of(3))
    deliver_days(tmp_path, [2])
    assert column(project.run(end_of(4)), "rows") == [40, 0, 80, 120]


def test_a_file_delivered_twice_counts_once(tmp_path):
    project = configure(tmp_path)
    deliver_days(tmp_path, [1, 2])
    project.run(end_of(1))
    shutil.copy(tmp_path / "logs" / "day-1.csv", tmp_path / "logs" / "again.csv")
    (tmp_path / "logs" / "day-1.csv").touch()
    record = project.run(end_of(2))["runs"][-1]
    assert record["rows"] == 80
    assert any("again.csv was delivered before" in text for text in record["warnings"])


def test_a_file_may_grow_be_corrected_or_be_overwritten(tmp_path):
    project = configure(tmp_path, schedule={"window": 9})
    day = bandit_day(1)
    deliver(tmp_path, "export", day.slice(0, 30))
    project.run(end_of(1))
    corrected = day.slice(0, 35).set_column(1, "x", pa.array(np.linspace(0, 1, 35)))
    deliver(tmp_path, "export", pa.concat_tables([corrected, bandit_day(2)]))
    project.run(end_of(2))
    deliver(tmp_path, "export", pa.concat_tables([day.slice(35), bandit_day(3)]))
    assert column(project.run(end_of(3)), "rows") == [30, 35 + 40, 40 + 40 + 40]


def test_a_run_opens_no_old_file_however_many_there_are(tmp_path, monkeypatch):
    project = configure(tmp_path, schedule={"window": 1, "history": 1, "keep": 1})
    deliver_days(tmp_path, range(1, 5))
    project.run(end_of(4))
    deliver_days(tmp_path, [5])
    opened, stored = set(), LogFile.stored
    monkeypatch.setattr(LogFile, "stored", lambda file: opened.add(file.path) or stored(file))
    project.run(end_of(5))
    folders = {path.split("/")[-2] for path in opened if path.endswith(".parquet")}
    assert [path.split("/")[-1] for path in opened if path.endswith(".csv")] == ["day-5.csv"]
    assert folders == {"5"}
    assert sorted(path.name for path in (tmp_path / "runs" / "rows").glob("*/")) == ["4", "5"]


def test_a_faulty_file_is_named_and_holds_up_only_its_own_run(tmp_path, cli):
    configure(tmp_path)
    deliver_days(tmp_path, [1])
    deliver(tmp_path, "day-2", bandit_day(2, reward=[1.0] * 6 + [np.inf] + [0.0] * 33))
    failed = cli("run", tmp_path, "--until", end_of(2))
    assert failed.status == 2
    assert "day-2.csv" in failed.err and "row 7" in failed.err
    assert column(cli("status", tmp_path, "--json").json, "state") == ["done", "failed"]
    deliver_days(tmp_path, [2])
    assert column(cli("run", tmp_path, "--until", end_of(2), "--json").json, "rows") == [40, 80]


def test_a_mistyped_column_and_one_that_turns_to_text_are_named(tmp_path):
    deliver_days(tmp_path, [1])
    deliver(tmp_path, "day-2", bandit_day(2, x=["high"] * 40))
    with pytest.raises(BacktrailError, match=r"'xx' in ignore.*Did you mean 'x'"):
        configure(tmp_path, logs={"ignore": ["xx"]}).run(end_of(2))
    with pytest.raises(BacktrailError, match=r"logs/day-2\.csv.*'x'"):
        configure(tmp_path).run(end_of(2))
    deliver_days(tmp_path, [2])
    assert column(configure(tmp_path).run(end_of(2)), "rows") == [40, 80]


@pytest.mark.parametrize(
    "training", [QUICK, TINY | {"updates": 400, "set": {"held_out": 0, "learning_rate": 0.01}}]
)
def test_new_action(tmp_path, training):
    project = configure(
        tmp_path,
        schedule={"window": 1},
        training=training | {"explore": 0},
    )
    deliver(tmp_path, "day-1", bandit_day(1))
    second_day = bandit_day(2, pays={"call": 0, "push": 1})
    deliver(tmp_path, "day-2", second_day)
    with pytest.warns(BacktrailWarning, match="later policies cannot be judged"):
        status = project.run(end_of(2))
    first, second = policy_of(project, 1), policy_of(project, 2)
    rows = second_day.select(["x"])
    assert set(first.act(rows)["offer"].to_pylist()) == {"push"}
    assert set(second.act(rows)["offer"].to_pylist()) == {"push"}
    assert second.subpolicies["default"].coding.actions.labels == ("email", "push", "call")
    assert "The newest period has new actions: call." in status["runs"][1]["warnings"]
    estimators = bt.evaluate(first, bt.read(second_day, action="offer", time="at")).to_dict()[
        "estimators"
    ]
    assert estimators["self_normalised"]["estimate"] == pytest.approx(1)


def test_a_run_continues_the_latest_trained_run_even_if_it_was_not_promoted(tmp_path):
    project = configure(tmp_path, training=TINY)
    deliver_days(tmp_path, [1])
    deliver(tmp_path, "day-2", bandit_day(2, x=np.linspace(0, 2, 40)))
    project.run(end_of(1))
    project.rollback(clear=True)
    configure(tmp_path, training=TINY | {"updates": 0}).run(end_of(2))
    first, second = policy_of(project, 1), policy_of(project, 2)
    assert second.subpolicies["default"].coding == first.subpolicies["default"].coding
    state = [name for name in first.learner.arrays if "/state/" in name]
    assert any(".nu." in name and first.learner.arrays[name].any() for name in state)
    for name in state:
        np.testing.assert_array_equal(second.learner.arrays[name], first.learner.arrays[name])


def test_tensorboard_steps_go_on_across_runs(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    project = configure(tmp_path, training=TINY | {"log_every": 10})
    deliver_days(tmp_path, [1, 2])
    project.run(end_of(2))
    steps = []
    for path in sorted((tmp_path / "runs" / "tensorboard" / "from-run-1").iterdir()):
        data = path.read_bytes()
        while data:  # A record is its length, a checksum, the event and another checksum.
            size = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            steps += [event.step for value in event.summary.value if value.tag == "loss"]
    assert steps == [10, 20, 30, 40]


def test_another_model_in_the_config_starts_afresh(tmp_path):
    deliver_days(tmp_path, [1, 2])
    configure(tmp_path, training=TINY).run(end_of(1))
    project = configure(tmp_path, training=TINY | {"hidden": [4], "updates": 0})
    record = project.run(end_of(2))["runs"][-1]
    assert "hidden changed in the config, so training starts afresh." in record["warnings"]
    weights = weights_of(policy_of(project, 2).subpolicies["default"].scorers[0].actor)
    assert max(max(array.shape) for array in weights.values()) == 4


def test_retention_spares_the_live_policy_the_one_before_and_the_latest(tmp_path):
    deliver_days(tmp_path, range(1, 6))
    configure(tmp_path).run(end_of(5))
    project = configure(tmp_path, schedule={"keep": 1})
    project.rollback()
    project.rollback()
    status = project.run(end_of(6))
    kept = [int(path.parts[-3]) for path in sorted(tmp_path.glob("runs/*/train/policy"))]
    assert kept == [2, 3, 5]
    assert column(status, "id") == [1, 2, 3, 4, 5, 6]
    assert project.rollback()["live_run"] == 2
    with pytest.raises(BacktrailError, match="that of run 1 was pruned"):
        project.rollback()


def test_a_second_run_at_the_same_time_is_refused(tmp_path, cli):
    project = configure(tmp_path)
    deliver_days(tmp_path, [1, 2, 3])
    project.run(end_of(2))
    with FileLock(tmp_path / "runs" / "run.lock"):
        refused = cli("run", tmp_path, "--until", end_of(3))
        assert cli("rollback", tmp_path, "--json").json["live_run"] == 1
    assert refused.status == 1
    assert "already running" in refused.err
    assert len(project.status()["runs"]) == 2


def test_a_changed_schedule_or_a_newer_format_is_refused(tmp_path, cli):
    configure(tmp_path).run(end_of(1))
    configure(tmp_path, schedule={"every": "2d"})
    assert "start, every or timezone has changed" in cli("run", tmp_path).err
    (tmp_path / "runs" / "format.json").write_text('{"format_version": 99}')
    for command in ("run", "status", "rollback"):
        refused = cli(command, tmp_path)
        assert (refused.status, "Upgrade backtrail" in refused.err) == (2, True)


def test_a_passing_mistake_in_the_config_loses_no_rows_and_blocks_no_rollback(tmp_path):
    deliver_days(tmp_path, [1, 2])
    configure(tmp_path).run(end_of(2))
    (tmp_path / "logs" / "day-1.csv").unlink()
    configure(tmp_path, logs={"time": "mistyped"}).run(end_of(2))
    assert configure(tmp_path, schedule={"mistyped": 1}).rollback()["live_run"] == 1
    deliver_days(tmp_path, [3])
    assert column(configure(tmp_path).run(end_of(3)), "rows") == [40, 80, 120]


def test_a_project_can_be_moved(tmp_path):
    deliver_days(tmp_path / "here", [1, 2])
    configure(tmp_path / "here", training=TINY).run(end_of(1))
    (tmp_path / "here").rename(tmp_path / "there")
    status = bt.Project(tmp_path / "there").run(end_of(2))
    assert column(status, "rows") == [40, 80]
    assert column(status, "warnings") == [[], []]
    assert bt.load(tmp_path / "there" / "current").training["global_step"] == 2 * TINY["updates"]
