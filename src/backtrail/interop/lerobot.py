"""LeRobot data sets: `meta/info.json` describes the Parquet files under `data/`, a row per frame.

Columns named `next.*` hold what followed the row's action, so they are never features.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.interop.decoding import parquet_files
from backtrail.interop.decoding.damage import parsing
from backtrail.interop.decoding.episodic import named_columns
from backtrail.interop.decoding.images import decode_image
from backtrail.interop.decoding.trees import Shapes, stack, to_column
from backtrail.spec import LogError, ReadOptions
from backtrail.storage import LogFile
from backtrail.tables.format import Content, Format

_WHAT = "a LeRobot data set"
_INFO = "meta/info.json"
_MAX_INFO_BYTES = 2**24
_KEYS = {"episode_index", "frame_index", "index"}
_BOOKKEEPING = {*_KEYS, "timestamp", "task_index"}
_FLAGS = {"terminated": "next.done", "truncated": "next.truncated"}
_ROWS_WITH_IMAGES = 32


def _choose(files: list[LogFile]) -> list[LogFile]:
    """Of each data set, keep only the frames."""
    for manifest in [f for f in files if f.full_path.match(_INFO)]:
        if b'"codebase_version"' not in manifest.head():
            continue
        root = manifest.full_path.parents[1]
        own = {file for file in files if file.full_path.is_relative_to(root)}
        frames = {
            f for f in own if f.full_path.is_relative_to(root / "data") and f.suffix == ".parquet"
        }
        if not frames:
            raise LogError(
                f"{manifest.name}: this describes {_WHAT}. Give the folder with its data."
            )
        for file in frames:
            file.manifest = manifest
        _check_complete(manifest, frames)
        files = [file for file in files if file in frames or file not in own]
    return files


def _check_complete(manifest: LogFile, frames: set[LogFile]) -> None:
    found = 0
    for file in frames:
        with parquet_files.opened(file) as parquet:
            found += parquet.metadata.num_rows
    with parsing(manifest.name, "LeRobot's metadata"):
        stated = int(_info(manifest).get("total_frames") or 0)
    if found < stated:
        raise LogError(
            f"{manifest.name}: the data set should have {stated:,} frames, but {found:,} are there. "
            "Fetch it again, or give its data folder to read what is there."
        )


def _info(manifest: LogFile | None) -> dict[str, Any]:
    return dict(json.loads(manifest.head(_MAX_INFO_BYTES))) if manifest else {}


def _detect(file: LogFile) -> bool:
    return parquet_files.column_names(file) >= _KEYS


def _read(file: LogFile, options: ReadOptions) -> Content:
    def tables() -> Iterator[pa.Table]:
        with parquet_files.opened(file) as parquet:
            episodes = parquet.read(["episode_index"])[0].to_numpy()
            is_last = np.append(episodes[1:] != episodes[:-1], True)
            start = 0
            for batch in _frames(parquet, file, names):
                columns = {name: _decoded(batch[name], name, content.shapes) for name in names}
                # Some data sets flag the frame before the last one too.
                for flag in columns.keys() & _FLAGS.values():
                    flagged = np.asarray(columns[flag].to_pylist(), bool).reshape(len(batch))
                    columns[flag] = pa.array(flagged & is_last[start : start + len(batch)])
                start += len(batch)
                yield pa.table(columns)

    manifest = file.manifest or file.beside(_INFO, levels_up=2)
    with parsing(manifest.name if manifest else file.name, "LeRobot's metadata"):
        info = _info(manifest)
        videos = [key for key, part in info.get("features", {}).items() if part["dtype"] == "video"]
        several_tasks = int(info.get("total_tasks") or 1) > 1
    with parquet_files.opened(file) as parquet:
        present = parquet.schema_arrow.names
        images = [field.name for field in parquet.schema_arrow if _is_image(field)]
    roles = _roles(present, several_tasks)
    named = named_columns(options)
    features = () if options.features else roles["features"]
    # Images cost much to decode, and a column such as `action.gripper` would join `action`.
    optional = {*images, *(name for name in present if _group(name) == "action")}
    used = {*features, *roles["action"], *named}
    names = [n for n in present if n not in optional or n in used or n.startswith(options.features)]
    content = Content(batches=tables(), roles=roles | {"episode_per_file": True})
    if videos:
        content.warnings.append(
            f"Videos are not read, so these are no features: {', '.join(videos)}."
        )
    if roles.get("reward") == "none" and not options.reward:
        content.warnings.append(
            "There is no next.reward, so these logs can only be cloned. Name another column with --reward."
        )
    return content


def _group(name: str) -> str:
    return name.partition(".")[0]


def _roles(names: list[str], several_tasks: bool) -> dict[str, Any]:
    actions = [name for name in names if _group(name) in ("action", "actions")]
    whole_action = [name for name in actions if name == _group(name)]
    outcomes = [name for name in names if _group(name) in ("next", "reward", "done", "success")]
    features = [name for name in names if _group(name) == "observation"] or [
        name for name in names if name not in (*_BOOKKEEPING, *actions, *outcomes)
    ]
    roles: dict[str, Any] = {
        "episode": ("episode_index",),
        "time": "frame_index",
        "action": tuple(whole_action or actions),
        "features": tuple(features),
    }
    if several_tasks and "task_index" in names:
        roles |= {"features": (*features, "task_index"), "categories": ("task_index",)}
    if "reward" not in names:
        roles["reward"] = "none"
    following = _FLAGS | {"reward": "next.reward"}
    return roles | {role: name for role, name in following.items() if name in names}


def _frames(parquet: Any, file: LogFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    """Images grow manyfold as they are decoded, so they come a few at a time."""
    for batch in parquet_files.row_batches(parquet, file, names):
        size = _ROWS_WITH_IMAGES if any(map(_is_image, batch.columns)) else len(batch)
        yield from (batch.slice(start, size) for start in range(0, len(batch), size))


def _is_image(column: pa.Array | pa.Field) -> bool:
    return pa.types.is_struct(column.type) and "bytes" in column.type.names


def _decoded(column: pa.Array, name: str, shapes: Shapes) -> pa.Array:
    if not _is_image(column):
        return column
    images = [decode_image(content) for content in column.field("bytes").to_pylist()]
    return to_column(stack(images), name, shapes)


FORMAT = Format(name="lerobot", detect=_detect, read=_read, choose=_choose)
