import os

import numpy as np
import pytest

from backtrail.logs import read
from backtrail.spec import LogError
from tests.interop.samples import ends

STATES = np.arange(10, dtype="f4").reshape(5, 2)
STEPS = {"actions": [0, 1, 1, 0], "rewards": [1.0, 2.0, 4.0, 8.0]}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_arrays_named_as_in_d4rl_need_no_roles(tmp_path, save, shape):
    flat = {"rewards": STEPS["rewards"], "terminals": [0, 1, 0, 0], "timeouts": [0, 0, 0, 1]}
    flat = {name: np.reshape(values, shape).astype(">f4") for name, values in flat.items()}
    save(tmp_path / "a.npz", observations=STATES[:4], next_observations=STATES[1:], **STEPS | flat)
    logs = read(tmp_path)
    episodes = logs.load()
    assert (logs.format, episodes.returns().tolist()) == ("npz", [3, 12])
    assert ends(episodes) == ["terminated", "truncated"]
    assert episodes.view("observations", 1)[3].tolist() == [8, 9]


def test_other_names_take_roles(tmp_path):
    pixels = np.arange(4 * 48, dtype="u1").reshape(4, 4, 4, 3)
    np.savez(tmp_path / "a.npz", screen=pixels, offer=np.array(list("abba"), "S"), spend=np.ones(4))
    episodes = read(tmp_path / "a.npz", action="offer", reward="spend").load()
    assert episodes.spec.actions.labels == ("a", "b")
    np.testing.assert_equal(episodes.features["screen"], pixels)


def test_a_file_with_one_more_observation_is_one_episode(tmp_path):
    for number in (0, 1):
        np.savez(tmp_path / f"{number}.npz", obs=STATES + 10 * number, **STEPS)
    episodes = read(tmp_path).load()
    assert (episodes.returns().tolist(), list(episodes.features)) == ([15, 15], ["obs"])
    assert episodes.view("obs", 1)[[3, 7], 1].tolist() == [9, 19]


def test_stable_baselines_marks_first_steps(tmp_path):
    starts, returns = [True, False, False, True], [7, 8]
    np.savez(
        tmp_path / "a.npz", obs=STATES[:4], episode_starts=starts, episode_returns=returns, **STEPS
    )
    logs = read(tmp_path / "a.npz")
    assert (logs.load().returns().tolist(), list(logs.load().features)) == (returns, ["obs"])
    assert any(warning.endswith("decision: episode_returns.") for warning in logs.warnings)


def test_pickled_arrays_are_never_loaded(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    np.savez(tmp_path / "a.npz", infos=np.array([MakesFolder()] * 4), obs=STATES[:4], **STEPS)
    assert any("infos" in warning for warning in read(tmp_path / "a.npz").warnings)
    assert not (tmp_path / "made").exists()


def test_arrays_of_other_lengths_and_cut_files_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", obs=np.zeros((6, 2)), **STEPS)
    with pytest.raises(LogError, match=r"a\.npz: 'obs' has 6 rows, but there are 4 decisions"):
        read(tmp_path / "a.npz")
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-30])
    with pytest.raises(LogError, match=r"a\.npz: .*cut off"):
        read(tmp_path / "a.npz")
