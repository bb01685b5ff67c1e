"""D4RL's flat HDF5: one array per column, and episodes that end at `terminals` or `timeouts`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from backtrail.interop.decoding import episodic, hdf5
from backtrail.interop.decoding.flat_arrays import episode_numbers, slice_rows
from backtrail.spec import ReadOptions
from backtrail.storage import LogFile
from backtrail.tables.format import Content, Format


def _detect(file: LogFile) -> bool:
    # Tried after the other HDF5 formats, so its error says what an unknown layout lacks.
    return hdf5.is_hdf5(file)


def _read(file: LogFile, options: ReadOptions) -> Content:
    def tables() -> Iterator[pa.Table]:
        with hdf5.opened(file, "a D4RL data set") as root:
            yield from slice_rows(_columns(root, file, options, content), content.shapes)

    roles = episodic.ROLES | {"log_propensity": "action_log_probs"}
    content = Content(batches=tables(), roles=roles)
    return content


def _columns(root: Any, file: LogFile, options: ReadOptions, content: Content) -> dict[str, Any]:
    observations = hdf5.arrays(root, "observations", file)
    actions = hdf5.child(root, "actions", file)
    rows = len(actions)
    terminals = hdf5.per_row(hdf5.child(root, "terminals", file), rows) != 0
    if "timeouts" in root:
        timeouts = hdf5.per_row(hdf5.child(root, "timeouts", file), rows) != 0
    elif options.time_limit:
        timeouts = _every(options.time_limit, terminals)
    else:
        timeouts = np.zeros(rows, bool)
        content.warnings.append(
            f"{file.name} has no `timeouts`, so episodes that ran out of time run into the next. "
            "If the environment had a step limit, give it as --time-limit."
        )
    columns = {
        "episode": episode_numbers(terminals | timeouts),
        "obs": observations,
        "action": actions,
        "reward": hdf5.per_row(hdf5.child(root, "rewards", file), rows),
        "terminated": terminals,
        "truncated": timeouts,
    }
    if "next_observations" in root:
        columns["next_obs"] = hdf5.arrays(root, "next_observations", file)
    if "infos" in root and "action_log_probs" in (infos := hdf5.child(root, "infos", file)):
        columns["action_log_probs"] = hdf5.per_row(
            hdf5.child(infos, "action_log_probs", file), rows
        )
    for name in sorted((episodic.named_columns(options) & set(root)) - set(columns)):
        columns[name] = hdf5.arrays(root, name, file)
    return columns


def _every(limit: int, terminals: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Flag each `limit`-th step, counting afresh after a terminal one."""
    starts = np.concatenate([[0], np.flatnonzero(terminals) + 1])
    steps = np.arange(1, len(terminals) + 1) - starts[episode_numbers(terminals)]
    return np.asarray(steps % limit == 0)


FORMAT = Format(name="d4rl", detect=_detect, read=_read)
