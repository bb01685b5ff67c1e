"""A made-up log in RLlib's Parquet columns, which both libraries read as it is."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EPISODE_ROWS = 100
FILE_ROWS = 100_000


def write_log(folder: Path, rows: int, scattered: bool = False) -> Path:
    """Four features and two actions. `scattered` deals each episode's rows across the files."""
    folder.mkdir(parents=True)
    files = max(2, rows // FILE_ROWS)
    for number in range(files):
        low, high = rows * number // files, rows * (number + 1) // files
        row = np.arange(number, rows, files) if scattered else np.arange(low, high)
        episode, step = np.divmod(row, EPISODE_ROWS)
        observation = _observation(episode, step)
        columns = {
            "eps_id": episode,
            "t": step,
            "obs": _lists(observation),
            "actions": (observation[:, 2] > 0).astype(np.int64),
            "rewards": np.ones(len(row), np.float32),
            "new_obs": _lists(_observation(episode, step + 1)),
            "terminateds": step == EPISODE_ROWS - 1,
            "truncateds": np.zeros(len(row), bool),
        }
        pq.write_table(pa.table(columns), folder / f"part-{number:05}.parquet")
    return folder


def _observation(episode: np.ndarray, step: np.ndarray) -> np.ndarray:
    return np.sin(np.outer(episode * 7.3 + step * 0.1, [1.0, 1.7, 2.3, 3.1])).astype(np.float32)


def _lists(values: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, values.size + 1, 4), values.ravel())
