"""Which policy is live: one small file, replaced in one step, that names a run."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from backtrail.pipeline.layout import (
    CONFIG,
    RUNS,
    ProjectError,
    Record,
    policy_folder,
    read_record,
    write_record,
)
from backtrail.spec import PolicyError

if TYPE_CHECKING:
    from backtrail.policy import Policy

_RECORD, _LINK = "live.json", "current"


@dataclass(frozen=True)
class Promotions:
    stack: tuple[int, ...] = ()
    """Runs whose policies went live and were not rolled back, the live one last."""
    ever: tuple[int, ...] = ()
    """Those that were rolled back too."""

    @classmethod
    def of(cls, record: Record) -> "Promotions":
        return cls(tuple(record.get("stack", ())), tuple(record.get("ever", ())))

    @property
    def live(self) -> int | None:
        return self.stack[-1] if self.stack else None

    def adding(self, run: int) -> "Promotions":
        return Promotions((*self.stack, run), tuple(sorted({*self.ever, run})))


def is_project(path: str | os.PathLike[str]) -> bool:
    return (Path(path) / CONFIG).is_file()


def decision_log(project: str | os.PathLike[str]) -> Path:
    """Where a server that follows this project logs its decisions."""
    return Path(project) / "decisions"


def live_policy(project: str | os.PathLike[str]) -> Path | None:
    """The live policy's folder, which never changes once written. None until a promotion."""
    live = read_promotions(Path(project)).live
    return None if live is None else policy_folder(Path(project).resolve(), live)


def whole_policy(project: Path, run: int) -> "Policy | None":
    """None if it was pruned or is damaged."""
    from backtrail.policy import load

    try:
        return load(policy_folder(project, run))
    except PolicyError:
        return None


def read_promotions(project: Path) -> Promotions:
    path = project / RUNS / _RECORD
    record = read_record(path)
    if record is None and path.exists():
        raise ProjectError(
            f"{path} is damaged, so it is not known which policy is live. Delete it, and choose "
            "one with `backtrail promote --run N`."
        )
    if record and "next" in record:
        proposed = Promotions.of(record["next"])
        if _link_target(project) == _target(proposed):
            return proposed
    return Promotions.of(record or {})


@contextlib.contextmanager
def holding_switch(project: Path) -> Iterator[Promotions]:
    """Keep others from switching or pruning. It is not the lock of `run`, so a rollback never waits long."""
    from filelock import FileLock

    with FileLock(project / RUNS / "live.lock"):
        yield read_promotions(project)


def switch(project: Path, promotions: Promotions) -> None:
    """Change the record and the link `current` as one, wherever a kill or a failure comes.

    The record first names both states, and the link says which of them holds.
    """
    path = project / RUNS / _RECORD
    write_record(path, asdict(read_promotions(project)) | {"next": asdict(promotions)})
    point_link(project, promotions)
    try:
        write_record(path, asdict(promotions))
    except OSError:
        if read_promotions(project) != promotions:
            raise


def point_link(project: Path, promotions: Promotions) -> None:
    """Point `PROJECT/current` at the live policy, for scripts that want one fixed path."""
    link, draft, target = project / _LINK, project / RUNS / ".current", _target(promotions)
    if _link_target(project) == target or (link.exists() and not link.is_symlink()):
        return
    if target is None:
        link.unlink()
        return
    draft.unlink(missing_ok=True)
    try:
        draft.symlink_to(target, target_is_directory=True)
    except OSError:  # Some file systems have no links.
        if link.is_symlink():
            raise
    else:
        os.replace(draft, link)


def _target(promotions: Promotions) -> Path | None:
    return None if promotions.live is None else policy_folder(Path(), promotions.live)


def _link_target(project: Path) -> Path | None:
    link = project / _LINK
    return link.readlink() if link.is_symlink() else None
