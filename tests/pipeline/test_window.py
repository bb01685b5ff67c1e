"""What a run gives to training."""

import numpy as np
import pyarrow as pa
import pytest

import backtrail as bt
from backtrail.episodes import End, transitions
from backtrail.pipeline import learning
from backtrail.pipeline.steps import Skip
from tests.pipeline.projects import bandit_day, configure, deliver, end_of

HEADER = "user,at,x,offer,reward,terminated\n"
DAY_1 = "u,2026-03-02 01:00,1,a,1,false\nu,2026-03-02 02:00,2,b,2,false\n"
DAY_2 = "u,2026-03-03 03:00,3,a,4,true\n"


@pytest.fixture
def shown(monkeypatch):
    """The episodes that each run would train on. Nothing is trained."""
    windows = []

    def note(logs, *_, **__):
        windows.append(logs.load())
        raise Skip("seen")

    monkeypatch.setattr(learning, "learn", note)
    return windows


def keyed(folder, files, logs=(), training=(), **schedule):
    project = configure(
        folder,
        logs={"episode": "user", **dict(logs)},
        schedule={"min_transitions": 1, **schedule},
        training=dict(training),
    )
    for name, rows in files.items():
        (folder / "logs" / f"{name}.csv").write_text(HEADER + rows)
    return project


def targets(episodes):
    steps = transitions(episodes, 0.5)
    return (steps.reward + steps.discount * 10)[steps.has_target].tolist()


@pytest.mark.parametrize(
    "later",
    [{"2": DAY_2}, {"2": DAY_2, "2-again": DAY_2}, {"0": DAY_2}, {"both": DAY_2 + DAY_1}],
    ids=["once", "twice", "reversed", "overlapping"],
)
def test_two_imports(tmp_path, shown, later):
    keyed(tmp_path, {"1": DAY_1}).run(end_of(1))
    keyed(tmp_path, later).run(end_of(2))
    first, second = shown
    assert (first.ends.tolist(), targets(first)) == ([End.OPEN], [6])
    assert (second.ends.tolist(), targets(second)) == ([End.TERMINATED], [6, 7, 4])
    assert second.returns().tolist() == [7]


def test_an_episode_that_began_before_the_window_trains_but_is_no_start(tmp_path, shown):
    others = (
        "v,2026-03-02 01:00,7,a,0,true\nv,2026-03-04 01:00,8,a,0,true\nw,2026-03-02 01:00,9,a,0,\n"
    )
    late = "u,2026-03-04 03:00,3,a,4,true\nu,2026-03-02 00:30,0,a,0,false\n"
    files = {"all": DAY_1 + late + others}
    keyed(tmp_path, files, window=1, training={"algorithm": "dqn", "frames": 2}).run(end_of(3))
    episodes = shown[-1]
    assert episodes.key.tolist() == ["u", "v"]
    assert episodes.features["x"].tolist() == [1, 2, 3, 8]
    assert episodes.trainable.tolist() == [False, False, True, True]
    assert episodes.is_start.tolist() == [False, True]


def test_an_episode_that_the_window_cuts_stays_open(tmp_path, shown):
    project = keyed(tmp_path, {}, logs={"ends": "terminated"}, lag=1)
    rows = {"user": ["u", "u", "v", "u"], "at": [end_of(day) for day in (0, 0.1, 0.2, 1)]}
    deliver(
        tmp_path, "all", pa.table(rows | {"x": [1, 2, 3, 4], "offer": [*"abab"], "reward": [1] * 4})
    )
    project.run(end_of(2))
    assert shown[0].ends.tolist() == [End.OPEN, End.TERMINATED]


def test_silence_counts_up_to_the_windows_end(tmp_path, shown):
    keyed(tmp_path, {"1": DAY_1}, logs={"idle": "20h"}).run(end_of(1))
    assert shown[0].ends.tolist() == [End.TERMINATED]


def test_times_without_a_zone_are_in_the_projects(tmp_path, shown):
    rows = "u,2026-03-02 23:30,1,a,1,true\nv,2026-03-02T15:30:00Z,2,a,1,true\n"
    keyed(tmp_path, {"1": rows}, timezone="Asia/Tokyo", window=1).run("2026-03-04")
    assert [episodes.key.tolist() for episodes in shown] == [["u"], ["v"]]


def test_a_partition_can_date_rows_whose_time_counts_steps(tmp_path, shown):
    files = {
        "day=2026-03-02/part": "u,1,1,a,1,\nu,2,2,b,2,\n",
        "day=2026-03-03/part": "u,3,3,a,4,true\n",
    }
    for name in files:
        (tmp_path / "logs" / name).parent.mkdir(parents=True)
    with pytest.raises(bt.BacktrailError, match="dated_by"):
        keyed(tmp_path, files).run(end_of(2))
    keyed(tmp_path, files, logs={"dated_by": "day"}).run(end_of(2))
    assert [targets(episodes) for episodes in shown] == [[6], [6, 7, 4]]
    assert list(shown[1].features) == ["x"]


def test_rewards_from_a_second_table_are_taken_up_when_they_come(tmp_path, shown):
    project = configure(tmp_path, logs={"rewards": "logs/outcomes", "decision_id": "id"})
    for day in (1, 2):
        deliver(tmp_path, f"{day}", bandit_day(day, reward=None, id=np.arange(40) + 100 * day))
        deliver(tmp_path, f"outcomes/{day}", pa.table({"id": [100 + day], "reward": [day]}))
        project.run(end_of(day))
    assert [episodes.reward.sum() for episodes in shown] == [1, 3]


@pytest.mark.parametrize("key", [None, "user"])
def test_held_out_rows_stay_out_as_the_window_moves_and_the_file_grows(tmp_path, shown, key):
    logs = {"episode": key, "ends": key and "terminated"}
    project = configure(
        tmp_path, logs=logs, promotion={"rule": "better", "held_out": 0.3}, schedule={"window": 2}
    )
    days = []
    for day in (1, 2, 3):
        ids = np.arange(200) + 1000 * day
        days.insert(0, bandit_day(day, 200, x=ids, user=ids if key else None))
        deliver(tmp_path, "export", pa.concat_tables(days))
        project.run(end_of(day))
    seen = [set(episodes.features["x"].tolist()) for episodes in shown]
    assert 120 < len(seen[0]) < 160
    assert seen[0] == {x for x in seen[1] if x < 2000}
    assert {x for x in seen[1] if x >= 2000} == {x for x in seen[2] if x < 3000}
