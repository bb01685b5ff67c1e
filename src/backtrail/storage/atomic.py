"""Writes that a kill or a full disk cannot leave half done."""

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def atomic_path(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a hidden sibling path at which to build a file or folder, then move it onto `target`.

    Whatever was at `target` is replaced, so the caller first checks that it may be.
    """
    final = Path(target).resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.with_name(f".{final.name[:80]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        for path in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            _flush(path)
        if draft.is_dir() and final.is_dir():
            _exchange(draft, final)
        else:
            os.replace(draft, final)
        _flush(final.parent)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def write_atomically(target: str | os.PathLike[str], content: str | bytes) -> None:
    with atomic_path(target) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def _flush(path: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(draft: Path, final: Path) -> None:
    """Swap two folders: in one step on Linux, and elsewhere with the old one never deleted first."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename and rename(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(final), _RENAME_EXCHANGE) == 0:
        return
    aside = draft.with_suffix(".previous")
    final.rename(aside)
    try:
        draft.rename(final)
    except OSError:
        aside.rename(final)
        raise
    aside.rename(draft)
