import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from backtrail.logs import read
from tests.interop.samples import ends, timeline_row, write_lines


def test_a_reagent_row_without_an_action_is_the_final_state(tmp_path):
    rows = [
        timeline_row("7", 1, "b", ["b"]),
        timeline_row("7", 0, "a"),
        timeline_row("7", 2, None, []),
        timeline_row("8", 0, "a"),
        timeline_row("8", 1, None),
        timeline_row("9", 0, "b"),
    ]
    episodes = read(write_lines(tmp_path / "a.json", *rows)).load()
    assert (episodes.returns().tolist(), ends(episodes)) == (
        [3, 1, 1],
        ["terminated", "open", "open"],
    )
    assert list(episodes.features) == ["state_features.2", "state_features.10"]
    assert episodes.view("state_features.10", 1)[:3].tolist() == [1.5, 2.5, 1.5]
    assert episodes.allowed[:2].tolist() == [[True, True], [False, True]]
    assert episodes.propensity is None


def test_reagent_actions_may_be_maps_of_numbers(tmp_path):
    rows = [timeline_row("1", t, {"5": t / 4}, None, action_probability=0.5) for t in (0, 1)]
    path = write_lines(tmp_path / "a.json", *rows, timeline_row("1", 2, {}, None, reward=0.0))
    episodes = read(path).load()
    assert (episodes.action.tolist(), episodes.propensity.tolist()) == ([[0], [0.25]], [0.5, 0.5])


def test_a_timestep_table_gives_each_reward_to_the_decision_before(tmp_path):
    steps = [
        ("a", 0, 10, 0, 0.0, 1.0, 0),
        ("a", 1, 11, 1, 0.5, 0.9, 1),
        ("a", 2, 12, 0, 2.0, 0.0, 2),
        ("b", 0, 20, 1, 7.0, 1.0, 0),
        ("b", 1, 21, 1, 0.25, 0.8, 1),
    ]
    names = ("user", "step", "obs", "action", "reward", "discount", "step_type")
    rows = [dict(zip(names, row, strict=True), policy_info={"q": [row[2], 1.0]}) for row in steps]
    episodes = read(write_lines(tmp_path / "a.json", *rows), episode="user", time="step").load()
    assert (episodes.reward.tolist(), ends(episodes)) == ([0.5, 2, 0.25], ["terminated", "open"])
    assert episodes.discount == pytest.approx([0.9, 0, 0.8])
    assert episodes.view("obs", 1).tolist() == [11, 12, 21]
    assert episodes.extras["policy_info.q"][:, 0].tolist() == [10, 11, 20]


def write_as(kind, path, rows):
    """In Parquet, Spark keeps features as maps from whole numbers."""
    if kind == "json":
        return write_lines(path, *rows)
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    for name, cells in columns.items():
        if name != "metrics" and isinstance(cells[0], dict):
            pairs = [[(int(key), value) for key, value in cell.items()] for cell in cells]
            columns[name] = pa.array(pairs, pa.map_(pa.int64(), pa.float64()))
    pq.write_table(pa.table(columns), path)
    return path


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_reagent_export(tmp_path, kind):
    """The columns of ReAgent's `replay_buffer_to_pre_timeline_df`, whose rows are shuffled."""
    steps = [("7", 1, "b", []), ("8", 0, "b", ["a", "b"]), ("7", 0, "a", ["a", "b"])]
    more = {"ds": "2019-01-01", "action_probability": 0.5, "metrics": {"reward": 1.0}}
    rows = [timeline_row(*step, possible_actions_mask=[1] * len(step[3]), **more) for step in steps]
    logs = read(write_as(kind, tmp_path / "export", rows))
    episodes = logs.load()
    assert (logs.format, episodes.returns().tolist()) == ("reagent", [3, 1])
    assert (episodes.action.tolist(), ends(episodes)) == ([0, 1, 1], ["terminated", "open"])
    assert list(episodes.features) == ["state_features.2", "state_features.10"]
    assert episodes.propensity.tolist() == [0.5] * 3


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_a_finished_reagent_timeline(tmp_path, kind):
    steps = [
        ("7", 0, "b", {"10": 1.5, "2": 1.0}),
        ("7", 1, "", {}),
        ("8", 0, "a", {"10": 9.0, "2": 1.0}),
    ]
    rows = [
        timeline_row(key, step, "a", next_action=action, next_state_features=state)
        for key, step, action, state in steps
    ]
    episodes = read(write_as(kind, tmp_path / "timeline", rows)).load()
    assert (episodes.returns().tolist(), ends(episodes)) == ([3, 1], ["terminated", "open"])
    assert episodes.view("state_features.10", 1)[[0, 2]].tolist() == [1.5, 9]


def test_a_reagent_log_that_lists_no_possible_actions_has_no_ends(tmp_path):
    rows = [timeline_row("7", step, "a", []) for step in range(3)]
    assert read(write_lines(tmp_path / "a.json", *rows)).load().returns().tolist() == [6]
