"""Making sure that workers see the same files as the driver."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from backtrail.cluster.tasks import plain_errors
from backtrail.logs import Logs
from backtrail.spec import BacktrailError, OptionError

SCRATCH_VARIABLE = "BACKTRAIL_SCRATCH"
_ADVICE = "Use a folder that every node mounts at the same path"


def working_nodes() -> dict[str, str]:
    """The address of each node that can run work, by its id."""
    return {
        node["NodeID"]: node["NodeManagerAddress"]
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    }


def check_readable(paths: Sequence[Path]) -> None:
    if found := _first_unseen([path.absolute() for path in paths]):
        raise OptionError(f"The node {found[0]} cannot see {found[1]}. {_ADVICE}, or a bucket.")


def check_logs(logs: Logs) -> None:
    """Logs on disk reach workers as paths, so each node tries to read some."""

    def failure() -> str | None:
        try:
            logs.block(0)
        except (BacktrailError, OSError) as error:
            return str(error)
        return None

    if not logs.in_memory and logs.rows and (found := _first_complaint(failure)):
        raise OptionError(f"The node {found[0]} cannot read the logs. {found[1]} {_ADVICE}.")


def check_shared(folder: Path) -> None:
    """A folder of the same name on another node is not enough, so each looks for a fresh file."""
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.is_dir())
    with tempfile.NamedTemporaryFile(prefix=".backtrail-", dir=existing) as marker:
        if found := _first_unseen([Path(marker.name)]):
            raise OptionError(f"The node {found[0]} cannot see {folder}. {_ADVICE}.")


def shared_folder() -> Path:
    """Where temporary stores and checkpoints can go."""
    if given := os.environ.get(SCRATCH_VARIABLE):
        check_shared(Path(given))
        Path(given).mkdir(parents=True, exist_ok=True)
        return Path(given).absolute()
    for folder in (Path(tempfile.gettempdir()), Path.cwd()):
        try:
            check_shared(folder)
        except (OptionError, PermissionError):
            continue
        return folder
    raise OptionError(
        f"The cluster's nodes cannot all see {Path.cwd()}, and need a folder for temporary files. "
        f"{_ADVICE}: run from there, or name it in {SCRATCH_VARIABLE}."
    )


def _first_unseen(paths: list[Path]) -> tuple[str, Any] | None:
    # Defined here so that it travels by value, and a node need not import anything to answer.
    def missing() -> Path | None:
        return next((path for path in paths if not os.access(path, os.R_OK)), None)

    return _first_complaint(missing)


def _first_complaint(look: Callable[[], Any]) -> tuple[str, Any] | None:
    """The address of the first other node on which `look` returns something, and what."""
    here = ray.get_runtime_context().get_node_id()
    others = {node: address for node, address in working_nodes().items() if node != here}
    task = ray.remote(num_cpus=0)(look)
    placed = [NodeAffinitySchedulingStrategy(node, soft=False) for node in others]
    with plain_errors():
        answers = ray.get([task.options(scheduling_strategy=on).remote() for on in placed])
    complaints = zip(others.values(), answers, strict=True)
    return next(((address, answer) for address, answer in complaints if answer), None)
