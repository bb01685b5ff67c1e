"""Logs as a Minari data set in HDF5."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.interop.minari import LABELS_VERSION
from backtrail.interop.writing import (
    Tally,
    WritableLogs,
    action_parts,
    blocks,
    complete_steps,
    observations_at,
    step_losses,
    tally_block,
    whole_numbers,
)
from backtrail.spec import ContinuousActions, DiscreteActions, Feature, LogError, spell

METADATA = "data/metadata.json"
LAYOUT = r"data/(main_data\.hdf5|metadata\.json)"

_MAIN_DATA = "data/main_data.hdf5"
_MINARI_VERSION = "0.5.4"


class _Array(NamedTuple):
    """One array of an observation or action."""

    path: tuple[str, ...]
    """Its keys within nested Dict spaces."""
    values: Column
    space: dict[str, Any]
    labels: list[Any] | None = None
    """What the values stand for, where they are positions."""


def write(source: WritableLogs, folder: Path, name: str) -> list[str]:
    import h5py

    tally = Tally()
    (folder / "data").mkdir()
    # With the order tracked, HDF5 indexes large groups properly.
    with h5py.File(folder / _MAIN_DATA, "w", track_order=True) as root:
        for episodes in blocks(source):
            tally.update(tally_block(episodes))
            observations, actions = _observations(episodes), _actions(episodes)
            _write_episodes(root, episodes, observations, actions, tally)
    notes = step_losses(tally, "Minari")
    labels = {
        ".".join((top, *part.path)): part.labels
        for top, parts in (("obs", observations), ("action", actions))
        for part in parts
        if part.labels is not None
    }
    identifier = re.sub(r"[^-\w]", "_", name)
    metadata = {
        "dataset_id": identifier if re.search(r"-v\d+$", identifier) else f"{identifier}-v0",
        "minari_version": _MINARI_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": tally["episodes"],
        "total_steps": tally["steps"],
        "dataset_size": round((folder / _MAIN_DATA).stat().st_size / 10**6, 1),  # In megabytes.
        "observation_space": json.dumps(_space(observations)),
        "action_space": json.dumps(_space(actions)),
        "backtrail": {"version": LABELS_VERSION, "labels": labels},
    }
    (folder / METADATA).write_text(json.dumps(metadata))
    if tally["gaps"]:
        notes.append(
            f"Episodes were split at {tally['gaps']:,} gaps, since Minari cannot hold a gap."
        )
    if labels:
        notes.append(
            f"Minari holds numbers, not labels: those of {', '.join(labels)} are positions in the "
            'lists under "backtrail" in metadata.json.'
        )
    return notes


def _write_episodes(
    root: Any, episodes: Episodes, observations: list[_Array], actions: list[_Array], tally: Tally
) -> None:
    steps = complete_steps(episodes, tally)
    goes_on = np.diff(episodes.episode_of_row[steps.rows], append=-1) == 0
    gaps = goes_on & (steps.following != steps.rows + 1)
    tally["gaps"] += int(gaps.sum())
    start = 0
    for stop in (np.flatnonzero(~goes_on | gaps) + 1).tolist():
        rows = steps.rows[start:stop]
        seen = np.append(rows, steps.following[stop - 1])
        group = root.create_group(f"episode_{tally['episodes']}")
        group.attrs.update(id=tally["episodes"], total_steps=len(rows))
        for part in observations:
            group["/".join(("observations", *part.path))] = observations_at(part.values, seen)
        for part in actions:
            group["/".join(("actions", *part.path))] = part.values[rows]
        group["rewards"] = episodes.reward[rows]
        group["terminations"] = steps.terminated[start:stop]
        group["truncations"] = steps.truncated[start:stop]
        group.create_group("infos")
        tally["episodes"] += 1
        start = stop


def _observations(episodes: Episodes) -> list[_Array]:
    features, columns = episodes.spec.features, episodes.observations()
    if not features:
        raise LogError("These logs have no features, and Minari needs an observation.")
    paths = _paths([feature.name for feature in features], "obs")
    return [_feature(f, columns[f.name], path) for f, path in zip(features, paths, strict=True)]


def _paths(names: list[str], top: str) -> list[tuple[str, ...]]:
    """Dotted names as nested keys, or as plain keys where one name leads to another."""
    if names == [top]:
        return [()]
    if all(name.startswith(f"{top}.") for name in names):
        names = [name.removeprefix(f"{top}.") for name in names]
    # A slash would nest in HDF5 but not in the space.
    names = [
        name.replace("%", "%25").replace("/", "%2F") if "/" in name else name for name in names
    ]
    paths = [tuple(name.split(".")) for name in names]
    folders = {path[:depth] for path in paths for depth in range(1, len(path))}
    if folders & set(paths) or any("" in path for path in paths):
        return [(name,) for name in names]
    return paths


def _feature(feature: Feature, values: Column, path: tuple[str, ...]) -> _Array:
    if feature.kind == "category":
        # Position -1 is a missing value, which any block may hold.
        space = _discrete(len(feature.categories) + 1, start=-1)
        return _Array(path, values.astype(np.int64), space, list(feature.categories))
    values = values.reshape(len(values), *feature.shape)
    low, high = {"image": (0, 255), "boolean": (0, 1)}.get(feature.kind, (-np.inf, np.inf))
    return _Array(path, values, _box(values, low, high))


def _actions(episodes: Episodes) -> list[_Array]:
    parts = action_parts(episodes.spec.actions, episodes.action, "action")
    paths = _paths([name for name, _, _ in parts], "action")
    return [
        _action(space, values, path) for (_, space, values), path in zip(parts, paths, strict=True)
    ]


def _action(
    space: DiscreteActions | ContinuousActions, values: Column, path: tuple[str, ...]
) -> _Array:
    if space.kind == "continuous":
        low, high = (np.reshape(bound, values.shape[1:]) for bound in (space.low, space.high))
        return _Array(path, values, _box(values, low, high))
    ids = whole_numbers(space)
    if ids is not None and ids.ndim == 2:
        sizes = (ids.max(axis=0) + 1).tolist()
        described = {
            "type": "MultiDiscrete",
            "dtype": "int64",
            "nvec": sizes,
            "start": [0] * len(sizes),
        }
        return _Array(path, ids[values], described)
    if ids is not None and np.ptp(ids) + 1 == len(ids):
        return _Array(path, ids[values], _discrete(len(ids), start=int(ids.min())))
    labels = [spell(label) if isinstance(label, tuple) else label for label in space.labels]
    return _Array(path, values, _discrete(space.size, start=0), labels)


def _discrete(count: int, start: int) -> dict[str, Any]:
    return {"type": "Discrete", "dtype": "int64", "start": start, "n": count}


def _box(values: Column, low: Any, high: Any) -> dict[str, Any]:
    shape = values.shape[1:]
    bounds = {
        end: np.broadcast_to(bound, shape).astype(values.dtype).tolist()
        for end, bound in (("low", low), ("high", high))
    }
    return {"type": "Box", "dtype": values.dtype.name, "shape": shape, **bounds}


def _space(parts: list[_Array], depth: int = 0) -> dict[str, Any]:
    if len(parts[0].path) == depth:
        return parts[0].space
    keys = dict.fromkeys(part.path[depth] for part in parts)
    subspaces = {
        key: _space([part for part in parts if part.path[depth] == key], depth + 1) for key in keys
    }
    return {"type": "Dict", "subspaces": subspaces}
