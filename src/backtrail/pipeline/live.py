"""Which policy is live: one small file, replaced in one step, that names a run."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from backtrail.pipeline.layout import (
    CONFIG,
    RUNS,
    policy_folder,
    read_record,
    write_record,
)


@dataclass(frozen=True)
class Promotions:
    stack: tuple[int, ...] = ()
    """Runs whose policies went live and were not rolled back, the live one last."""
    ever: tuple[int, ...] = ()
    """Those that were rolled back too."""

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


def read_promotions(project: Path) -> Promotions:
    record = read_record(project / RUNS / "live.json") or {}
    return Promotions(tuple(record.get("stack", ())), tuple(record.get("ever", ())))


@contextlib.contextmanager
def holding_switch(project: Path) -> Iterator[Promotions]:
    """Keep others from switching or pruning. It is not the lock of `run`, so a rollback never waits long."""
    from filelock import FileLock

    with FileLock(project / RUNS / "live.lock"):
        yield read_promotions(project)


def switch(project: Path, promotions: Promotions) -> None:
    write_record(project / RUNS / "live.json", asdict(promotions))
    refresh_link(project)


def refresh_link(project: Path) -> None:
    """Point `PROJECT/current` at the live policy, for scripts that want one fixed path."""
    live, link = read_promotions(project).live, project / "current"
    if link.exists() and not link.is_symlink():
        return
    if live is None:
        link.unlink(missing_ok=True)
        return
    target, draft = policy_folder(Path(), live), project / RUNS / ".current"
    if link.is_symlink() and link.readlink() == target:
        return
    draft.unlink(missing_ok=True)
    try:
        draft.symlink_to(target, target_is_directory=True)
    except OSError:  # Some file systems have no links, and a stale one would be worse than none.
        link.unlink(missing_ok=True)
    else:
        os.replace(draft, link)
