"""d3rlpy's HDF5 files: a set of arrays per episode in version 2, flat arrays in version 1."""

from collections.abc import Iterator
from itertools import count, pairwise, takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.interop.decoding import episodic, hdf5, trees
from backtrail.interop.decoding.damage import Unreadable
from backtrail.interop.decoding.flat_arrays import episode_numbers, slice_rows
from backtrail.spec import ReadOptions
from backtrail.storage import LogFile
from backtrail.tables.format import Content, Format


def _detect(file: LogFile) -> bool:
    return hdf5.has_any(file, "num_episodes", "episode_terminals", "discrete_action")


def _read(file: LogFile, options: ReadOptions) -> Content:
    def tables() -> Iterator[pa.Table]:
        with hdf5.opened(file, "a d3rlpy data set") as root:
            if "num_episodes" in root:
                yield from episodic.tabulate(_version_2(root, file, content), content.shapes)
            else:
                yield from _version_1(root, file, content)

    content = Content(batches=tables(), roles=episodic.ROLES)
    return content


def _version_2(root: Any, file: LogFile, content: Content) -> Iterator[episodic.StoredEpisode]:
    episodes = range(int(hdf5.child(root, "num_episodes", file)[()]))
    # No field says so, but d3rlpy takes one whole number per step for an id, even as a float.
    is_discrete = all(_are_ids(hdf5.child(root, f"actions_{index}", file)) for index in episodes)
    if is_discrete:
        content.roles = {**content.roles, "action_kind": "discrete"}
    for index in episodes:
        name = f"observations_{index}"
        parts = list(takewhile(root.__contains__, (f"{name}_{part}" for part in count())))
        arrays = tuple(hdf5.child(root, part, file)[()] for part in parts or [name])
        observations = arrays if parts else arrays[0]
        actions = hdf5.child(root, f"actions_{index}", file)[()]
        rewards = hdf5.per_row(hdf5.child(root, f"rewards_{index}", file), len(actions))
        if trees.count_rows(observations) != len(actions):
            raise Unreadable(f"episode {index} does not have one observation per action.")
        terminated = bool(hdf5.child(root, f"terminated_{index}", file)[()])
        yield episodic.StoredEpisode(
            key=index,
            observations=observations,
            steps={"action": _ids(actions) if is_discrete else actions, "reward": rewards},
            terminated=terminated,
            truncated=not terminated,
        )


def _are_ids(actions: Any) -> bool:
    if actions.shape[1:] not in ((), (1,)):
        return False
    values = actions[()]
    return bool(((values >= 0) & (values < 2**31) & (values == values.round())).all())


def _ids(actions: Any) -> Any:
    return actions.reshape(len(actions)).astype(np.int64)


def _version_1(root: Any, file: LogFile, content: Content) -> Iterator[pa.Table]:
    observations = hdf5.child(root, "observations", file)
    actions = hdf5.child(root, "actions", file)[()]
    rows = len(actions)
    rewards = hdf5.per_row(hdf5.child(root, "rewards", file), rows)
    terminals = hdf5.per_row(hdf5.child(root, "terminals", file), rows) != 0
    # `terminals` can be set before an episode's last row too, so it does not mark the ends.
    ends = terminals
    if "episode_terminals" in root:
        ends = hdf5.per_row(hdf5.child(root, "episode_terminals", file), rows) != 0
    if "discrete_action" in root:
        is_discrete = bool(hdf5.child(root, "discrete_action", file)[()])
        kind = "discrete" if is_discrete else "continuous"
        content.roles = {**content.roles, "action_kind": kind}
        actions = _ids(actions) if is_discrete else actions
    columns = {
        "episode": episode_numbers(ends),
        "obs": observations,
        "action": actions,
        "reward": rewards,
        "terminated": ends & terminals,
        "truncated": ends & ~terminals,
    }
    if "version" in root:
        yield from slice_rows(columns, content.shapes)
    else:
        content.warnings.append(
            "Written by d3rlpy 1.0.0 or earlier, which kept each reward one row after its action: "
            "rewards were moved back, and each episode's last row is its final observation."
        )
        yield from episodic.tabulate(_shifted(columns), content.shapes)


def _shifted(columns: dict[str, Any]) -> Iterator[episodic.StoredEpisode]:
    rows = trees.count_rows(columns)
    edges = [*np.flatnonzero(np.diff(columns["episode"], prepend=-1)), rows]
    for index, (start, stop) in enumerate(pairwise(edges)):
        yield episodic.StoredEpisode(
            key=index,
            observations=columns["obs"][start:stop],
            steps={
                "action": columns["action"][start : stop - 1],
                "reward": columns["reward"][start + 1 : stop],
            },
            terminated=columns["terminated"][stop - 1],
            truncated=columns["truncated"][stop - 1],
        )


FORMAT = Format(name="d3rlpy", detect=_detect, read=_read)
