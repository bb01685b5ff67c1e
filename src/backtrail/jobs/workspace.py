"""`OUT.training`: the folder of checkpoints and events, which outlives only an unfinished run."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from backtrail.spec import PolicyError, warn
from backtrail.storage import Location

_MARKER, _SET_ASIDE = ".backtrail-training", ".earlier"


def has_checkpoint(folder: Path) -> bool:
    return any(_SET_ASIDE not in path.parts for path in folder.rglob("*.safetensors"))


@contextmanager
def workspace_for(out: Location, resume: bool) -> Iterator[Path]:
    """Without `resume` it starts empty, but an earlier checkpoint comes back if this run makes none."""
    folder = _claim(out)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise PolicyError(f"Another run is training {out}. Wait, or change --out.") from None
    with lock:
        aside = folder / _SET_ASIDE
        _restore(folder)
        if not resume and has_checkpoint(folder):
            warn(f"Starting afresh, although {folder} has a checkpoint that --resume would use.")
            aside.mkdir()
            for entry in _contents(folder):
                entry.rename(aside / entry.name)
        try:
            yield folder
        except BaseException:
            _restore(folder)
            if not has_checkpoint(folder):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)


def _claim(out: Location) -> Path:
    if (local := out.local) is None:
        local = Path(f"backtrail-{hashlib.sha256(str(out).encode()).hexdigest()[:16]}")
    folder = Path(f"{local.resolve()}.training")
    in_use = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
    if in_use and not (folder / _MARKER).exists():
        raise PolicyError(
            f"{folder} is needed for checkpoints, but holds other files. Move it, or change --out."
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    return folder


def _contents(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not entry.name.startswith(".")]


def _restore(folder: Path) -> None:
    """With no checkpoint of its own, a run leaves nothing, and what it set aside returns."""
    if not has_checkpoint(folder):
        for entry in _contents(folder):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        for entry in folder.glob(f"{_SET_ASIDE}/*"):
            entry.rename(folder / entry.name)
    shutil.rmtree(folder / _SET_ASIDE, ignore_errors=True)
