import json
import math
from datetime import datetime

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from backtrail.episodes import End
from backtrail.logs import Logs, read
from backtrail.logs.writers import write_logs
from backtrail.spec import OptionError
from tests.builders import make_episodes

ROLES = {"episode": "user", "time": "at", "action": "offer", "reward": "spend"}
ACTIONS = {
    "labels": {"offer": ["b", "a", "b", "c"]},
    "price": {"offer": [0.5, 1.5, 2.5, 0.25]},
    "vector": {"offer": [[0.5, 1.0], [1.5, 2.0], [0.0, 1.0], [0.5, 3.0]]},
    "parts": {"offer": ["b", "a", "b", "c"], "channel": [1, 2, 2, 1]},
    "composite": {"offer": ["b", "a", "b", "c"], "price": [0.5, 1.5, 2.5, 0.25]},
}


def shop(actions="labels", **more):
    columns = {
        "user": ["007", "007", "u2", "u2"],
        "at": [datetime(2026, 3, day) for day in (1, 2, 1, 3)],
        "plan": ["free", None, "paid", "free"],
        "member": [True, False, None, True],
        "grid": [[[float(row), 1.0], [2.0, 3.0]] for row in range(4)],
        "spend": [1.0, 2.0, 4.0, 8.0],
        "propensity": [0.5, 0.25, 0.5, 0.5],
        "terminated": [False, True, False, False],
        "truncated": [False, False, False, True],
    }
    return read(
        pa.table(columns | ACTIONS[actions] | more), **ROLES | {"action": list(ACTIONS[actions])}
    )


def assert_same(found, expected, parts=("offsets", "action", "reward", "ends", "following")):
    assert found.spec == expected.spec
    np.testing.assert_equal(found.observations(), expected.observations())
    for part in parts:
        np.testing.assert_equal(getattr(found, part), getattr(expected, part))


@pytest.mark.parametrize("to", ["csv", "parquet", "jsonl", "xlsx"])
def test_a_flat_table_reads_back_the_same(tmp_path, to):
    logs = shop(allowed=[["a", "b"], ["a"], ["b", "c"], ["c"]])
    assert write_logs(logs, tmp_path / f"a.{to}", to) == []
    parts = ("offsets", "action", "reward", "ends", "key", "time", "propensity", "allowed")
    assert_same(read(tmp_path / f"a.{to}", **ROLES).load(), logs.load(), parts)


@pytest.mark.parametrize("actions", ACTIONS)
def test_every_kind_of_action_can_be_written(tmp_path, actions):
    logs = shop(actions, terminated=[False, True, False, True])
    write_logs(logs, tmp_path / "a.csv", "csv")
    again = read(tmp_path / "a.csv", **ROLES | {"action": list(ACTIONS[actions])})
    assert_same(again.load(), logs.load())
    for to in ("minari", "rllib"):
        write_logs(logs, tmp_path / to, to)
        assert read(tmp_path / to).load().returns().tolist() == [3, 12]


def test_final_observations_gaps_and_open_ends_survive_a_flat_table(tmp_path):
    episodes = make_episodes([2, 2], action=[0, 1, 0, 1], ends=[End.OPEN] * 2)
    episodes = episodes.replace(after_rows=np.array([0, 3]), after={"x": np.array([0.5, 9.0])})
    write_logs(Logs.from_episodes(episodes), tmp_path / "a.csv", "csv")
    assert_same(read(tmp_path / "a.csv").load(), episodes)


def test_minari_gets_one_more_observation_and_says_what_it_drops(tmp_path):
    notes = " ".join(write_logs(shop(), tmp_path / "shop", "minari"))
    for words in ("propensities", "times", "last decision and reward of 1 ", "Zeros", "labels"):
        assert words in notes
    with h5py.File(tmp_path / "shop/data/main_data.hdf5") as root:
        assert root["episode_0/observations/grid"].shape == (3, 2, 2)
        assert root["episode_0/terminations"][()].tolist() == [False, True]
        assert root["episode_1/observations/grid"][:, 0, 0].tolist() == [2, 3]
        assert root["episode_1/rewards"][()].tolist() == [4]
        assert root["episode_1/truncations"][()].tolist() == [True]
    metadata = json.loads((tmp_path / "shop/data/metadata.json").read_text())
    assert (metadata["dataset_id"], metadata["total_steps"]) == ("shop-v0", 3)
    back = read(tmp_path / "shop").to_arrow().to_pydict()
    assert (back["action"], back["obs.plan"]) == (["b", "a", "b"], ["free", None, "paid"])


def test_minari_splits_at_a_gap(tmp_path):
    episodes = make_episodes([3], reward=[1, 2, 4])
    episodes = episodes.replace(after_rows=np.array([0, 2]), after={"x": np.array([0.5, 9.0])})
    notes = write_logs(Logs.from_episodes(episodes), tmp_path / "a", "minari")
    back = read(tmp_path / "a").load()
    assert (back.returns().tolist(), back.view("obs.x", 1).tolist()) == ([1, 6], [0.5, 2, 9])
    assert any("gap" in note for note in notes)


def test_rllib_gets_vectors_and_numbered_actions(tmp_path):
    notes = " ".join(write_logs(shop(), tmp_path / "a", "rllib"))
    assert "0 = a, 1 = b, 2 = c" in notes
    assert "plan (one-hot: free, paid); member; grid" in notes
    table = pq.read_table(tmp_path / "a").to_pydict()
    assert table["obs"][0] == [1, 0, 1, 0, 1, 2, 3]
    assert table["new_obs"][2] == [1, 0, 1, 3, 1, 2, 3]
    assert (table["eps_id"], table["actions"]) == (["0", "0", "1"], [1, 0, 1])
    assert (table["terminateds"], table["truncateds"]) == (
        [False, True, False],
        [False, False, True],
    )
    assert table["action_logp"] == pytest.approx([math.log(p) for p in (0.5, 0.25, 0.5)])


@pytest.mark.parametrize("to", ["minari", "rllib"])
def test_images_keep_their_shape_and_only_our_own_output_is_replaced(tmp_path, to):
    pixels = np.arange(3 * 48, dtype=np.uint8).reshape(3, 4, 4, 3)
    columns = {"obs": pixels[:2], "next_obs": pixels[1:], "action": [0, 1], "reward": [1.0, 2.0]}
    logs = read(columns | {"truncated": [False, True]})
    for _ in range(2):
        write_logs(logs, tmp_path / "a", to)
    back = read(tmp_path / "a").load()
    assert back.spec.features == logs.spec.features
    np.testing.assert_equal(back.observations()["obs"], pixels)
    with pytest.raises(OptionError, match="holds something else"):
        write_logs(logs, tmp_path, to)


def test_a_flat_table_names_the_flags_that_read_it_back(tmp_path):
    flags = {"action_kind": "discrete", "categories": "store", "extras": "note"}
    columns = {"store": [3, 9], "note": [1.5, 2.5], "action": [[0, 4], [2, 1]], "reward": [1, 2]}
    logs = read(pa.table(columns), **flags)
    (note,) = write_logs(logs, tmp_path / "a.csv", "csv")
    assert note.endswith("--extras note --action-kind discrete --categories store.")
    assert_same(read(tmp_path / "a.csv", **flags).load(), logs.load())


def decisions(action, **options):
    columns = {
        "x": [1.0, 2.0, 3.0],
        "action": action,
        "reward": [1, 2, 3],
        "propensity": [0.025] * 3,
    }
    return read(columns, **options)


def test_to_rllib_scales_continuous_actions_and_their_density(tmp_path):
    logs = decisions([10.5, 30.0, 50.0], action_bounds=(10, 50))
    notes = " ".join(write_logs(logs, tmp_path, "rllib"))
    written = pq.read_table(tmp_path).to_pydict()
    assert np.ravel(written["actions"]) == pytest.approx([-0.975, 0, 1])
    assert np.exp(written["action_logp"]) == pytest.approx([0.5] * 3)  # Uniform on -1..1.
    assert "from 10..50 to -1..1" in notes
    back = read(tmp_path)
    assert (back.load().action.ravel().tolist(), back.warnings) == ([10.5, 30, 50], [])
    assert back.load().propensity == pytest.approx([0.025] * 3)
    stated = read(tmp_path, normalized_actions=(10, 50)).load()
    assert stated.action.ravel() == pytest.approx([10.5, 30, 50])


@pytest.mark.parametrize(
    ("action", "options", "written"),
    [
        ([5, 1, 2], {}, [2, 0, 1]),
        ([2, 0, 2], {"actions": "2,1,0"}, [2, 0, 2]),
        ([[7, 1], [3, 1], [3, 0]], {"action_kind": "discrete"}, [[1, 1], [0, 1], [0, 0]]),
    ],
)
def test_to_rllib_numbers_actions_from_zero(tmp_path, action, options, written):
    notes = " ".join(write_logs(decisions(action, **options), tmp_path, "rllib"))
    assert pq.read_table(tmp_path)["actions"].to_pylist() == written
    assert ("without gaps" in notes) == (action != written)
    assert read(tmp_path).to_arrow()["actions"].to_pylist() == action


def test_to_minari_states_its_size(tmp_path):
    logs = read({"x": np.zeros((2, 50_000)), "action": [0, 1], "reward": [1, 2]})
    write_logs(logs, tmp_path, "minari")
    # Two episodes, each with two observations of 400 kB.
    assert json.loads((tmp_path / "data/metadata.json").read_text())["dataset_size"] == 1.6


def test_weights_outcomes_and_unknown_losses_survive_a_flat_table(tmp_path):
    flags = {"reward": "loss", "weight": "w", "outcomes": "days", "missing_reward": "unknown"}
    columns = {"x": [1, 2], "action": [0, 1], "loss": [3.0, None], "w": [1, 10], "days": [5, 6]}
    logs = read(columns, minimise=True, **flags)
    (note,) = write_logs(logs, tmp_path / "a.parquet", "parquet")
    assert note.endswith("--outcomes days --weight w --missing-reward unknown --minimise.")
    assert pq.read_table(tmp_path / "a.parquet", columns=list(columns)).to_pydict() == columns
    notes = " ".join(write_logs(logs, tmp_path / "b", "rllib"))
    for words in ("negated", "sampling weights", "unknown rewards", "'days'"):
        assert words in notes
