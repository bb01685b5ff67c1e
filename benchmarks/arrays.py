"""Hands a log to d3rlpy as plain arrays, so that both sides learn from the same rows."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import backtrail as bt
from benchmarks.harness import run_peer


def save_arrays(logs: bt.Logs, path: Path) -> None:
    episodes = logs.load()
    columns = [column.reshape(episodes.rows, -1) for column in episodes.features.values()]
    last = np.zeros(episodes.rows, bool)
    last[episodes.last_rows] = True
    discrete = episodes.spec.actions.kind == "discrete"
    np.savez(
        path,
        observations=np.concatenate(columns, axis=1, dtype=np.float32),
        actions=episodes.action.astype(np.int64 if discrete else np.float32),
        rewards=episodes.reward.astype(np.float32),
        terminals=episodes.terminated,
        timeouts=last & ~episodes.terminated,
    )


def train_d3rlpy(logs: bt.Logs, **job: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        save_arrays(logs, path := Path(folder) / "arrays.npz")
        return run_peer("d3rlpy", "d3rlpy_train.py", json.dumps({"arrays": str(path), **job}))
