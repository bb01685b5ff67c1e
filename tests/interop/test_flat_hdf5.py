import h5py
import numpy as np
import pytest

from backtrail.logs import read
from backtrail.spec import LogError
from tests.interop.samples import ends, write_hdf5

FLAT = {
    "observations": np.arange(6.0)[:, None],
    "actions": np.linspace(-1, 1, 6)[:, None],
    "rewards": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    "terminals": [0, 0, 1, 0, 0, 0],
}


def test_d4rl_ends_at_terminals_and_timeouts(tmp_path):
    more = {
        "timeouts": [[0], [0], [0], [0], [1], [0]],
        "next_observations": FLAT["observations"] + 1,
        "infos/action_log_probs": np.log(np.full(6, 0.25)),
        "infos/qpos": np.arange(6.0),
        "metadata/algorithm": "SAC",
    }
    logs = read(write_hdf5(tmp_path / "a.hdf5", FLAT | more), extras="infos.qpos")
    episodes = logs.load()
    assert (logs.format, episodes.returns().tolist()) == ("d4rl", [7, 24, 32])
    assert ends(episodes) == ["terminated", "truncated", "open"]
    assert episodes.view("obs", 1).ravel().tolist() == [1, 2, 3, 4, 5, 6]
    assert episodes.propensity == pytest.approx([0.25] * 6)
    assert episodes.extras["infos.qpos"].tolist() == [0, 1, 2, 3, 4, 5]


def test_d4rl_without_timeouts_counts_steps_to_the_limit(tmp_path):
    path = write_hdf5(tmp_path / "a.hdf5", FLAT)
    assert any("--time-limit" in warning for warning in read(path).warnings)
    episodes = read(path, time_limit=2).load()
    assert episodes.returns().tolist() == [3, 4, 24, 32]
    assert ends(episodes) == ["truncated", "terminated", "truncated", "open"]


def test_d3rlpy_1_splits_on_episode_terminals_only(tmp_path):
    more = {
        "terminals": [0, 1, 1, 0, 0, 0],
        "episode_terminals": [0, 0, 1, 0, 0, 1],
        "version": "1.0",
    }
    episodes = read(write_hdf5(tmp_path / "a.h5", FLAT | more)).load()
    assert (episodes.returns().tolist(), ends(episodes)) == ([7, 56], ["terminated", "truncated"])


def test_early_d3rlpy_keeps_a_reward_one_row_later(tmp_path):
    more = {"episode_terminals": [0, 0, 1, 0, 0, 1], "discrete_action": False}
    episodes = read(write_hdf5(tmp_path / "a.h5", FLAT | more)).load()
    assert episodes.reward.tolist() == [2, 4, 16, 32]
    assert episodes.features["obs"].ravel().tolist() == [0, 1, 3, 4]
    assert episodes.view("obs", 1).ravel().tolist() == [1, 2, 4, 5]
    assert ends(episodes) == ["terminated", "truncated"]


def test_d3rlpy_2_goes_by_number_and_takes_whole_floats_as_ids(tmp_path):
    arrays = {"num_episodes": 11}
    for i in range(11):
        arrays |= {f"observations_{i}": [[0.5]], f"actions_{i}": [[i % 2 * 1.0]]}
        arrays |= {f"rewards_{i}": [[float(i)]], f"terminated_{i}": i == 10}
    episodes = read(write_hdf5(tmp_path / "a.h5", arrays)).load()
    assert (episodes.reward.tolist(), episodes.spec.actions.labels) == (list(range(11)), (0, 1))
    assert ends(episodes) == ["truncated"] * 10 + ["terminated"]


def test_other_files_and_unstored_sizes_are_not_followed(tmp_path):
    link = h5py.ExternalLink(str(write_hdf5(tmp_path / "other.h5", FLAT)), "observations")
    with pytest.raises(LogError, match=r"a.h5: 'observations' is a link"):
        read(write_hdf5(tmp_path / "a.h5", FLAT | {"observations": link}))
    with h5py.File(tmp_path / "b.h5", "w") as root:
        root.create_dataset("observations", (10**12,), "f4", chunks=True)
    with pytest.raises(LogError, match=r"b.h5: .*over the limit"):
        read(tmp_path / "b.h5")
