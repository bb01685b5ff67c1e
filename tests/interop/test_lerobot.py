"""LeRobot data sets in the layouts of its versions 2.1 and 3.0."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from backtrail.logs import read
from backtrail.spec import LogError
from tests.interop.samples import ends


def png(shade):
    Image.new("RGB", (6, 4), (shade, 0, 0)).save(content := io.BytesIO(), "PNG")
    return {"bytes": content.getvalue(), "path": f"frame_{shade}.png"}


def frames(**more):
    """Two episodes of three frames. As in PushT, `next.done` is also set on the last but one."""
    index = np.arange(6)
    columns = {
        "observation.state": [[float(i), 0.5] for i in index],
        "action": [[i / 8, -1.5] for i in index],
        "action.gripper": index / 4,
        "episode_index": index // 3,
        "frame_index": index % 3,
        "timestamp": index % 3 / 10,
        "next.reward": index / 2,
        "next.done": [False, True, True, False, False, False],
        "next.success": index == 2,
        "index": index,
        "task_index": index // 3,
    }
    return pa.table(
        {name: values for name, values in (columns | more).items() if values is not None}
    )


def write(folder, table, version="v3.0", **info):
    features = {"observation.images.top": {"dtype": "video", "shape": [96, 96, 3]}}
    info = {"codebase_version": version, "total_frames": 6, "features": features} | info
    others = {
        "meta/info.json": json.dumps(info),
        "meta/stats.json": '{"action": {"min": [0]}}',
        "meta/tasks.jsonl": '{"task_index": 0, "task": "Push"}',
        "videos/observation.images.top/chunk-000/file-000.mp4": "\0\0\0 ftypisom",
    }
    tables = {"meta/episodes/chunk-000/file-000.parquet": pa.table({"episode_index": [0, 1]})}
    if version == "v3.0":
        tables["data/chunk-000/file-000.parquet"] = table
    else:
        tables |= {
            f"data/chunk-000/episode_00000{e}.parquet": table.slice(3 * e, 3) for e in (0, 1)
        }
    for name, content in (others | tables).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content) if name in others else pq.write_table(
            content, folder / name
        )
    return folder


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot(tmp_path, version):
    folder = write(tmp_path / "push", frames(), version)
    for source in (folder, folder / "data", shutil.make_archive(folder, "zip", folder)):
        logs = read(source)
        episodes = logs.load()
        assert (logs.format, list(episodes.features)) == ("lerobot", ["observation.state"])
        assert (episodes.returns().tolist(), ends(episodes)[0]) == ([1.5, 6], "terminated")
        assert episodes.action[1].tolist() == [0.125, -1.5]
        assert sum("Videos are not read" in warning for warning in logs.warnings) == 1


def test_images_are_decoded_and_several_tasks_are_a_feature(tmp_path):
    table = frames(**{"observation.image": [png(40 * i) for i in range(6)]})
    episodes = read(write(tmp_path, table, total_tasks=2)).load()
    kinds = {feature.name: (feature.kind, feature.shape) for feature in episodes.spec.features}
    assert kinds["observation.image"] == ("image", (4, 6, 3))
    assert kinds["task_index"] == ("category", ())
    assert episodes.features["observation.image"][:, 0, 0, 0].tolist() == [0, 40, 80, 120, 160, 200]


def test_demonstrations_need_no_reward_and_any_column_may_be_one(tmp_path):
    folder = write(tmp_path, frames(**{"next.reward": None}))
    assert read(folder).load().returns().tolist() == [0, 0]
    assert read(folder, reward="next.success").load().returns().tolist() == [1, 0]


def test_data_sets_read_together_keep_their_episodes_apart(tmp_path):
    write(tmp_path / "a", frames())
    write(tmp_path / "b", frames(**{"next.reward": np.ones(6)}))
    assert read(tmp_path).load().returns().tolist() == [1.5, 6, 3, 3]


def test_missing_frames_are_an_error(tmp_path):
    with pytest.raises(LogError, match="should have 9 frames, but 6"):
        read(write(tmp_path, frames(), total_frames=9))
