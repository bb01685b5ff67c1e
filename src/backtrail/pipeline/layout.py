"""Where a project keeps what, and how its small records are read and written."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backtrail.spec import BacktrailError, check_version
from backtrail.spec.plain import plain
from backtrail.storage.atomic import write_atomically

FORMAT_VERSION = 1
CONFIG = "backtrail.toml"
RUNS = "runs"
"""Everything that runs produce lies in this folder, so moving it aside starts a project afresh."""


class ProjectError(BacktrailError):
    """A project folder that cannot be used in this way."""


def run_folder(project: Path, run: int) -> Path:
    return project / RUNS / f"{run:06d}"


def policy_folder(project: Path, run: int) -> Path:
    return run_folder(project, run) / "train" / "policy"


def work_folder(project: Path, run: int) -> Path:
    """Checkpoints and scratch files, which last until the run is finished."""
    return run_folder(project, run) / ".work"


def read_record(path: Path) -> dict[str, Any] | None:
    """What `write_record` stored, or None if there is no such file."""
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ProjectError(f"{path} is damaged ({error}). Restore it from a backup.") from None
    version = record.pop("format_version", None) if isinstance(record, dict) else None
    check_version(version, FORMAT_VERSION, str(path), ProjectError)
    return dict(record)


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    stored = plain({"format_version": FORMAT_VERSION, **record})
    write_atomically(path, json.dumps(stored, indent=1) + "\n")
