import pytest

from backtrail.logs import read
from tests.logs.formats.samples import ends, timeline_row, write_lines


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
