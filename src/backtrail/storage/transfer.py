"""Files and folders to and from any file system, so that callers only ever see local paths."""

import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from pyarrow import fs

from backtrail.spec import LogError
from backtrail.storage.atomic import atomic_path
from backtrail.storage.locations import (
    Location,
    StorageOptions,
    local_path,
    redact,
    resolve,
    storage_errors,
)

TRANSFERS_AT_ONCE = 8

_CHUNK = 2**24
_ATTEMPTS = 3
_OBJECT_STORES = ("s3", "gcs", "abfs")
_LARGEST_COPY = 5 * 10**9
"""S3 cannot move a larger object."""


def exists(path: Location, storage_options: StorageOptions = None, filesystem: Any = None) -> bool:
    system, inner = resolve(path, storage_options, filesystem)
    with storage_errors(redact(path), "reach"):
        return bool(system.get_file_info(inner).type != fs.FileType.NotFound)


def entries(
    path: Location, storage_options: StorageOptions = None, filesystem: Any = None
) -> list[str] | None:
    """Every file in a folder, by relative path: none if there is no folder, and None for a file."""
    system, inner = resolve(path, storage_options, filesystem)
    with storage_errors(redact(path), "list"):
        return None if system.get_file_info(inner).is_file else _files_below(system, inner)


def fetch(filesystem: fs.FileSystem, path: str, target: Path, name: str) -> None:
    """Copy one file to this machine. After a dropped connection, carry on from where it dropped."""
    with storage_errors(name, "download"), target.open("wb") as copy:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                with filesystem.open_input_file(path) as source:
                    size = source.size()
                    while (done := copy.tell()) < size:
                        source.seek(done)
                        if not copy.write(source.read(min(_CHUNK, size - done))):
                            raise OSError(f"it stops after {done:,} of {size:,} bytes.")
                return
            except OSError as error:
                if attempt == _ATTEMPTS or isinstance(error, FileNotFoundError | PermissionError):
                    raise
                time.sleep(0.1 * attempt)


@contextmanager
def downloaded(
    path: Location, storage_options: StorageOptions = None, filesystem: Any = None
) -> Iterator[Path]:
    """A file or folder on this machine: itself if it is local, else a copy for the block."""
    if (local := local_path(path, filesystem)) is not None:
        yield local
        return
    system, inner = resolve(path, storage_options, filesystem)
    shown = redact(path)
    with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
        copy = Path(scratch) / (PurePosixPath(inner).name or "root")

        def fetch_one(relative: str) -> None:
            if ".." in relative.split("/"):
                raise LogError(f"{shown}: the name {relative!r} leads out of the folder.")
            (copy / relative).parent.mkdir(parents=True, exist_ok=True)
            source, name = _join(inner, relative), _join(shown, relative)
            fetch(system, source, copy / relative, name)

        with storage_errors(shown, "list"):
            names = [""] if system.get_file_info(inner).is_file else _files_below(system, inner)
        if not names:
            raise LogError(f"{shown}: no such file or folder.")
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            list(pool.map(fetch_one, names))
        yield copy


@contextmanager
def uploading(
    path: Location,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
    *,
    last: str | None = None,
) -> Iterator[Path]:
    """Give a local path at which to build a file or folder, then put that in the place of `path`.

    Whatever was there is replaced, so the caller first checks that it may be. Locally the change
    is atomic. Elsewhere everything is sent under a hidden name and only then moved into place, file
    by file, ending with the one named `last`; a failed transfer leaves the old content as it was.
    """
    shown = redact(path)
    if (local := local_path(path, filesystem)) is not None:
        with atomic_path(local) as draft:
            yield draft
        return
    system, inner = resolve(path, storage_options, filesystem)
    if system.type_name in _OBJECT_STORES and "/" not in inner:
        raise LogError(f"{shown} is a whole bucket. Name a file or folder in it.")
    with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
        draft = Path(scratch) / PurePosixPath(inner).name
        yield draft
        with storage_errors(shown, "write"):
            _publish(draft, system, inner, last)


def _publish(draft: Path, system: fs.FileSystem, target: str, last: str | None) -> None:
    files = [file for file in draft.rglob("*") if file.is_file()]
    names = sorted(file.relative_to(draft).as_posix() for file in files) if draft.is_dir() else [""]
    staging = str(PurePosixPath(target).with_name(f".{uuid.uuid4().hex[:12]}.partial"))
    stale = set(_files_below(system, target)) - set(names) if draft.is_dir() else set()
    staged = {
        name: f"{staging}/{position}"
        for position, name in enumerate(names)
        if (draft / name).stat().st_size < _LARGEST_COPY
    }

    def stage(name: str) -> None:
        _send(draft / name, system, staged[name])

    def place(name: str) -> None:
        if name in staged:
            _move(system, staged[name], _join(target, name))
        else:
            _send(draft / name, system, _join(target, name))

    try:
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            list(pool.map(stage, staged))
            list(pool.map(place, [name for name in names if name != last]))
            list(pool.map(system.delete_file, [_join(target, name) for name in stale]))
        if last in names:
            place(str(last))
    finally:
        with suppress(OSError):
            system.delete_dir(staging)


def _send(source: Path, system: fs.FileSystem, target: str) -> None:
    _make_parent(system, target)
    with source.open("rb") as content, system.open_output_stream(target, compression=None) as sink:
        shutil.copyfileobj(content, sink, _CHUNK)


def _move(system: fs.FileSystem, source: str, target: str) -> None:
    _make_parent(system, target)
    if system.type_name in _OBJECT_STORES:
        # They have no rename, and the staging folder is deleted as a whole afterwards.
        system.copy_file(source, target)
    else:
        system.move(source, target)


def _make_parent(system: fs.FileSystem, path: str) -> None:
    parent = path.rpartition("/")[0]
    if parent and system.type_name not in _OBJECT_STORES:
        system.create_dir(parent)


def _files_below(system: fs.FileSystem, folder: str) -> list[str]:
    infos = system.get_file_info(fs.FileSelector(folder, recursive=True, allow_not_found=True))
    return sorted(info.path.removeprefix(folder).lstrip("/") for info in infos if info.is_file)


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if name else folder
