import io
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

from backtrail.logs import read
from backtrail.spec import LogError
from tests.interop.samples import box, discrete, ends, write_minari, write_minari_table

OBSERVATIONS = np.arange(4, dtype="f4")[:, None]


def targets(episodes):
    """With gamma 0.5 and a value of 10 everywhere."""
    return (episodes.reward + 0.5 * 10 * ~episodes.terminated)[episodes.has_target].tolist()


def test_minari_lengths(tmp_path):
    for folder in (
        write_minari(tmp_path / "hdf5", {"": OBSERVATIONS}),
        write_minari_table(tmp_path / "arrow", OBSERVATIONS.tolist()),
    ):
        episodes = read(folder).load()
        assert (episodes.rows, episodes.returns().tolist(), targets(episodes)) == (
            3,
            [6],
            [6, 7, 8],
        )
        assert (episodes.view("obs", 1).tolist(), ends(episodes)) == (
            [[1], [2], [3]],
            ["truncated"],
        )
    short = read(write_minari(tmp_path / "short", {"": OBSERVATIONS[:3]}))
    assert targets(short.load()) == [6, 7]
    assert any("episode_0" in warning for warning in short.warnings)
    with pytest.raises(LogError, match="episode_0: it has 2 observations, 3 actions"):
        read(write_minari(tmp_path / "shorter", {"": OBSERVATIONS[:2]}))


def test_any_path_into_a_data_set_opens_it(tmp_path):
    folder = write_minari(tmp_path / "set", {"": OBSERVATIONS}, action_space=discrete(5))
    archive = shutil.make_archive(tmp_path / "set", "zip", folder)
    for path in (folder, folder / "data", folder / "data/main_data.hdf5", archive):
        logs = read(path)
        assert (logs.format, logs.rows, logs.spec.actions.labels) == ("minari", 3, (0, 1, 2, 3, 4))


def test_data_sets_read_together_keep_their_episodes_apart(tmp_path):
    write_minari(tmp_path / "a", {"": OBSERVATIONS})
    write_minari(tmp_path / "b", {"": OBSERVATIONS + 10})
    assert read(tmp_path).load().features["obs"].ravel().tolist() == [0, 1, 2, 10, 11, 12]


def test_a_missing_episode_is_an_error(tmp_path):
    with pytest.raises(LogError, match="should have 2 episodes, but 1"):
        read(write_minari(tmp_path, {"": OBSERVATIONS}, episodes=2))


def test_tuples_and_discrete_states(tmp_path):
    space = {"type": "Tuple", "subspaces": [box(1), discrete(9)]}
    observations = {"/_index_0": OBSERVATIONS, "/_index_1": [8, 3, 3, 0]}
    features = read(write_minari(tmp_path, observations, space)).spec.features
    assert [(f.name, f.kind) for f in features] == [("obs.0", "vector"), ("obs.1", "category")]


def test_actions_beyond_the_stored_space_are_kept_with_a_warning(tmp_path):
    actions, space = [[0.5], [1.5], [0.0]], box(1, low=-1, high=1)
    logs = read(write_minari(tmp_path, {"": OBSERVATIONS}, actions=actions, action_space=space))
    assert logs.load().action.tolist() == actions
    assert any("outside" in warning for warning in logs.warnings)


@pytest.mark.parametrize("layout", ["hdf5", "arrow"])
def test_jpeg_images_are_decoded(tmp_path, layout):
    cells = []
    for shade in (0, 80, 160, 240):
        Image.new("RGB", (32, 40), (shade,) * 3).save(content := io.BytesIO(), "JPEG")
        cells.append(content.getvalue())
    space = box(40, 32, 3, low=0, high=255, dtype="uint8")
    if layout == "arrow":
        write_minari_table(tmp_path, cells, space)
    else:
        with h5py.File(write_minari(tmp_path, {}, space) / "data/main_data.hdf5", "a") as root:
            stored = root.create_dataset("episode_0/observations", (4,), h5py.vlen_dtype("u1"))
            for row, cell in enumerate(cells):
                stored[row] = np.frombuffer(cell, "u1")
    episodes = read(tmp_path).load()
    assert [(f.kind, f.shape) for f in episodes.spec.features] == [("image", (40, 32, 3))]
    shades = episodes.observations()["obs"].mean(axis=(1, 2, 3))
    assert shades == pytest.approx([0, 80, 160, 240], abs=1)
