"""The one checkpoint of a run: a safetensors file, with JSON in its metadata, replaced atomically."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from backtrail.episodes import Column
from backtrail.spec import PolicyError, check_version, warn
from backtrail.spec.plain import plain
from backtrail.storage.atomic import write_atomically

CHECKPOINT_VERSION = 2
CHECKPOINT = "checkpoint.safetensors"

Snapshot = tuple[dict[str, Any], dict[str, Column]]
"""Plain JSON, and arrays by name."""


def write_checkpoint(
    workspace: Path, info: Mapping[str, Any], arrays: Mapping[str, Column]
) -> None:
    text = json.dumps({"version": CHECKPOINT_VERSION, **plain(info)})
    whole = {name: np.array(array, order="C") for name, array in arrays.items()}
    write_atomically(workspace / CHECKPOINT, save(whole, metadata={"backtrail": text}))


def read_checkpoint(workspace: Path) -> Snapshot | None:
    path = workspace / CHECKPOINT
    if not path.exists():
        return None
    try:
        with safe_open(path, "numpy") as file:
            info = dict(json.loads(file.metadata()["backtrail"]))
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise PolicyError(f"{path} is damaged ({error}). Train again without --resume.") from None
    check_version(info.get("version"), CHECKPOINT_VERSION, str(path))
    return info, arrays


def check_same_run(saved: Mapping[str, Any], now: Mapping[str, Any], where: object) -> None:
    """Resuming is exact only with the logs and options that the run began with."""
    now = json.loads(json.dumps(plain(now)))
    for name, value in sorted(saved.items(), key=lambda entry: entry[0] == "logs"):
        if name == "learning_rate" and now.get(name) != value:
            warn(f"The learning rate changes from {value:g} to {now[name]:g}.")
        elif now.get(name) != value:
            change = "other logs" if name == "logs" else f"{name} {value!r}, not {now.get(name)!r}"
            raise PolicyError(
                f"The run in {where} was started with {change}. Resume it as it was started, "
                "or leave out --resume to start again."
            )
