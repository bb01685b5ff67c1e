"""Where a project keeps what, and how its small records are read and written."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backtrail.spec import BacktrailError, check_version
from backtrail.spec.plain import plain
from backtrail.storage.atomic import write_atomically

FORMAT_VERSION = 2
CONFIG = "backtrail.toml"
RUNS = "runs"
"""Everything that runs produce lies in this folder, so moving it aside starts a project afresh."""
CLONE = 0
"""Stands for the logger's clone wherever a run's number names a policy."""

Record = dict[str, Any]


class ProjectError(BacktrailError):
    """A project folder that cannot be used in this way."""


def name_of_run(run: int | None) -> str:
    if run is None:
        return "the logging policy"
    return (
        "the model of the original logging policy" if run == CLONE else f"the policy of run {run}"
    )


def run_folder(project: Path, run: int) -> Path:
    return project / RUNS / f"{run:06d}"


def policy_folder(project: Path, run: int) -> Path:
    return (
        project / RUNS / "clone" if run == CLONE else run_folder(project, run) / "train" / "policy"
    )


def work_folder(project: Path, run: int) -> Path:
    """Checkpoints and scratch files, which last until the run is finished."""
    return run_folder(project, run) / ".work"


def read_record(path: Path) -> Record | None:
    """What `write_record` stored. None if it is missing or damaged, so that it is made again."""
    try:
        record = json.loads(path.read_bytes())
        version = record.pop("format_version")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
    check_version(version, FORMAT_VERSION, str(path), ProjectError)
    return dict(record)


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    stored = plain({"format_version": FORMAT_VERSION, **record})
    write_atomically(path, json.dumps(stored, indent=1) + "\n")
