"""Minari data sets: `metadata.json` beside one HDF5 file, or above an Arrow or Parquet file per episode.

An episode of T steps has T + 1 observations, and the last is the final one.
"""

import json
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.interop.decoding import episodic, hdf5, parquet_files, trees
from backtrail.interop.decoding.damage import Unreadable, parsing
from backtrail.spec import LogError, ReadOptions, check_version
from backtrail.storage import LogFile
from backtrail.tables.format import Content, Format
from backtrail.tables.parquet import is_parquet

LABELS_VERSION = 1

_WHAT = "a Minari data set"
_METADATA = "metadata.json"
_MAIN_DATA = "main_data.hdf5"
_EPISODE_FILE = re.compile(r"([0-9]+)/part-[0-9]+\.(arrow|parquet)")
_EPISODE_GROUP = re.compile(r"episode_([0-9]+)")
_MAX_METADATA_BYTES = 2**27
_STEP_ARRAYS = ("actions", "rewards", "terminations", "truncations")


@dataclass(frozen=True)
class _Metadata:
    episodes: int | None = None
    observation_space: Any = None
    action_space: Any = None
    labels: Mapping[str, list[Any]] = field(default_factory=dict)
    """What the numbers of each Discrete part stand for, in data sets that backtrail wrote."""


def _episode_number(file: LogFile) -> int | None:
    found = _EPISODE_FILE.fullmatch("/".join(file.full_path.parts[-2:]))
    return int(found[1]) if found else None


def _choose(files: list[LogFile]) -> list[LogFile]:
    """Drop the files of metadata, and hand each data file the one that describes it."""
    described = {f.full_path.parent: f for f in files if f.full_path.name == _METADATA}
    with_hdf5 = {f.full_path.parent for f in files if f.full_path.name == _MAIN_DATA}
    manifests = {
        at: file for at, file in described.items() if at in with_hdf5 or _is_manifest(file)
    }
    if not manifests:
        return files
    chosen = []
    for file in files:
        path, number = file.full_path, _episode_number(file)
        if path.name == _MAIN_DATA:
            file.manifest = manifests.get(path.parent)
        elif number is not None and path.parent.parent in manifests:
            file.manifest, file.place = manifests[path.parent.parent], str(number)
        is_described = path.parent in manifests or path.parent.parent in manifests
        if path.name != "namespace_metadata.json" and not (path.name == _METADATA and is_described):
            chosen.append(file)
    found = Counter(file.manifest for file in chosen)
    by_episode = {file.manifest for file in chosen if _episode_number(file) is not None}
    for manifest in manifests.values():
        if not found[manifest]:
            raise LogError(
                f"{manifest.name}: this describes {_WHAT}. Give the folder with its data."
            )
        if manifest in by_episode:
            _check_count(manifest.name, found[manifest], _metadata(manifest))
    return chosen


def _is_manifest(file: LogFile) -> bool:
    return any(
        key in file.head() for key in (b'"total_episodes"', b'"minari_version"', b'"env_spec"')
    )


def _manifest(file: LogFile) -> LogFile | None:
    if file.manifest is None:
        found = file.beside(_METADATA, levels_up=0 if _episode_number(file) is None else 1)
        file.manifest = found if found and _is_manifest(found) else None
    return file.manifest


def _detect(file: LogFile) -> bool:
    if _episode_number(file) is not None:
        return _manifest(file) is not None
    if not hdf5.is_hdf5(file):
        return False
    with hdf5.opened(file, "HDF5") as root:
        return any(_EPISODE_GROUP.fullmatch(str(name)) for name in root)


def _metadata(manifest: LogFile | None) -> _Metadata:
    if manifest is None:
        return _Metadata()
    with parsing(manifest.name, "Minari's metadata"):
        return _parse_metadata(manifest.head(_MAX_METADATA_BYTES))


@lru_cache(maxsize=1)
def _parse_metadata(text: bytes) -> _Metadata:
    from backtrail.interop.decoding.spaces import build_space

    # Without stored spaces Minari builds the environment, which runs code. We go by the data.
    stored = json.loads(text)
    observations, actions = (
        build_space(json.loads(stored[key])) if stored.get(key) else None
        for key in ("observation_space", "action_space")
    )
    ours = stored.get("backtrail", {"version": 1, "labels": {}})
    check_version(ours["version"], LABELS_VERSION, "The backtrail entry of metadata.json", LogError)
    return _Metadata(int(stored.get("total_episodes") or 0), observations, actions, ours["labels"])


def _check_count(name: str, found: int, metadata: _Metadata) -> None:
    if metadata.episodes and found < metadata.episodes:
        raise LogError(
            f"{name}: the data set should have {metadata.episodes:,} episodes, but {found:,} are "
            "there. Fetch it again, or correct total_episodes in metadata.json."
        )


def _read(file: LogFile, options: ReadOptions) -> Content:
    from backtrail.interop.decoding import spaces

    metadata = _metadata(_manifest(file))
    wants_infos = "infos" in episodic.named_columns(options)
    roles = dict(episodic.ROLES)
    if metadata.observation_space is not None:
        roles["categories"] = spaces.category_names(metadata.observation_space)

    def episodes() -> Iterator[episodic.StoredEpisode]:
        read_episodes = _hdf5_episodes if hdf5.is_hdf5(file) else _table_episode
        for number, arrays in read_episodes(file, metadata, wants_infos):
            with parsing(f"{file.name}, episode_{number}", _WHAT):
                episode = _episode(number, arrays, metadata)
                space = content.action_space
                if space is not None and not spaces.holds(space, episode.steps["action"]):
                    content.action_space = None
                    content.warnings.append(
                        f"{file.name}: episode_{number} has actions outside the data set's action "
                        "space, so the logged actions define the space instead."
                    )
            if 0 < episode.rows == trees.count_rows(episode.observations):
                incomplete.append(f"episode_{number}")
            yield _labelled(episode, metadata.labels) if metadata.labels else episode

    def tables() -> Iterator[pa.Table]:
        with parsing(file.name, _WHAT):
            yield from episodic.tabulate(episodes(), content.shapes)
        if incomplete:
            more = f" and {len(incomplete) - 10:,} more" if incomplete[10:] else ""
            content.warnings.append(
                f"{file.name}: no final observation in {', '.join(incomplete[:10])}{more}. Minari "
                "stores one observation more than actions; without it, a cut-off last step has no target."
            )

    incomplete: list[str] = []
    content = Content(batches=tables(), roles=roles)
    is_numbered = any(name.partition(".")[0] == "action" for name in metadata.labels)
    if (
        metadata.action_space is not None
        and spaces.can_declare(metadata.action_space)
        and not is_numbered
    ):
        content.action_space = metadata.action_space
    return content


def _array_names(present: Container[str], wants_infos: bool) -> list[str]:
    names = ["observations", *_STEP_ARRAYS]
    return [*names, "infos"] if wants_infos and "infos" in present else names


def _hdf5_episodes(
    file: LogFile, metadata: _Metadata, wants_infos: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    with hdf5.opened(file, _WHAT) as root:
        numbers = sorted(int(m[1]) for name in root if (m := _EPISODE_GROUP.fullmatch(name)))
        _check_count(file.name, len(numbers), metadata)
        for number in numbers:
            group = hdf5.child(root, f"episode_{number}", file)
            names = _array_names(group, wants_infos)
            found = {name: hdf5.arrays(group, name, file) for name in names}
            yield number, trees.map_leaves(hdf5.load, found)


def _table_episode(
    file: LogFile, metadata: _Metadata, wants_infos: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    if is_parquet(file):
        with parquet_files.opened(file) as parquet:
            table = parquet.read(use_threads=False)
    else:
        table = pa.ipc.open_file(pa.py_buffer(file.local().read_bytes())).read_all()
    table.validate(full=True)
    names = _array_names(table.schema.names, wants_infos)
    arrays = {name: trees.from_column(table[name].combine_chunks()) for name in names}
    # The last row pads the steps to the length of the observations, so it never has a flag.
    if not (arrays["terminations"][-1] or arrays["truncations"][-1]):
        for name in _STEP_ARRAYS:
            arrays[name] = trees.map_leaves(lambda leaf: leaf[:-1], arrays[name])
    yield _episode_number(file) or 0, arrays


def _episode(number: int, arrays: dict[str, Any], metadata: _Metadata) -> episodic.StoredEpisode:
    from backtrail.interop.decoding.spaces import shaped

    rewards, terminations, truncations = (arrays[name].reshape(-1) for name in _STEP_ARRAYS[1:])
    rows = len(rewards)
    seen, taken = (trees.count_rows(arrays[name]) for name in ("observations", "actions"))
    if seen not in (rows, rows + 1) or {taken, len(terminations), len(truncations)} != {rows}:
        raise Unreadable(
            f"it has {seen:,} observations, {taken:,} actions, {rows:,} rewards and "
            f"{len(terminations):,} and {len(truncations):,} end flags. Minari stores one of each "
            "per step, and one observation more."
        )
    steps = {"action": shaped(arrays["actions"], metadata.action_space), "reward": rewards}
    if arrays.get("infos"):
        steps["infos"] = trees.map_leaves(lambda leaf: leaf[:rows], arrays["infos"])
    return episodic.StoredEpisode(
        key=number,
        observations=shaped(arrays["observations"], metadata.observation_space),
        steps=steps,
        terminated=bool(np.any(terminations[-1:])),
        truncated=bool(np.any(truncations[-1:])),
    )


def _labelled(
    episode: episodic.StoredEpisode, labels: Mapping[str, list[Any]]
) -> episodic.StoredEpisode:
    def restore(tree: trees.Tree, name: str) -> trees.Tree:
        if isinstance(tree, dict):
            return {key: restore(part, f"{name}.{key}") for key, part in tree.items()}
        # Position -1 is a missing value.
        return np.array([*labels[name], None], object)[tree] if name in labels else tree

    return replace(
        episode,
        observations=restore(episode.observations, "obs"),
        steps={name: restore(tree, name) for name, tree in episode.steps.items()},
    )


FORMAT = Format(name="minari", detect=_detect, read=_read, choose=_choose)
