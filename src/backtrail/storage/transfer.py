"""Files and folders to and from any file system, so that callers only ever see local paths."""

import errno
import shutil
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

import pyarrow as pa
from pyarrow import fs

from backtrail.spec import BacktrailError, LogError, RunError
from backtrail.storage.clouds import secrets_seen
from backtrail.storage.urls import scrubbed

TRANSFERS_AT_ONCE = 8

_CHUNK = 2**24
_ATTEMPTS = 3
OBJECT_STORES = ("s3", "gcs", "abfs")
_LARGEST_COPY = 5 * 10**9
"""S3 cannot move a larger object."""


@contextmanager
def storage_errors(name: str, verb: str) -> Iterator[None]:
    """Turn a file system's failure into an error that names the file and no credential."""
    try:
        yield
    except BacktrailError:
        raise
    except FileNotFoundError:
        raise LogError(f"{name}: no such file or folder.") from None
    except (OSError, pa.ArrowException) as error:
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        kind = RunError if is_full else LogError
        raise kind(f"{name}: cannot {verb} it: {scrubbed(error, secrets_seen)}") from None


def open_file(system: fs.FileSystem, path: str) -> pa.NativeFile:
    if not _may_transcode(system):
        return system.open_input_file(path)
    with system.open_input_stream(path, compression=None) as source:
        return pa.BufferReader(source.read())


def fetch(system: fs.FileSystem, path: str, target: Path, name: str) -> None:
    """Copy one file to this machine, trying again after a dropped connection."""
    with storage_errors(name, "download"), target.open("wb") as copy:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                _copy_rest(system, path, copy)
                return
            except OSError as error:
                if attempt == _ATTEMPTS or isinstance(error, FileNotFoundError | PermissionError):
                    raise
                time.sleep(0.1 * attempt)


def _may_transcode(system: fs.FileSystem) -> bool:
    """Google serves an object with `Content-Encoding: gzip` unpacked: past its size, and whole."""
    return bool(system.type_name == "gcs")


def _copy_rest(system: fs.FileSystem, path: str, copy: IO[bytes]) -> None:
    if _may_transcode(system):
        copy.seek(0)
        with system.open_input_stream(path, compression=None) as source:
            shutil.copyfileobj(source, copy, _CHUNK)
        return
    with system.open_input_file(path) as source:
        size = source.size()
        while (done := copy.tell()) < size:
            source.seek(done)
            if not copy.write(source.read(min(_CHUNK, size - done))):
                raise OSError(f"it stops after {done:,} of {size:,} bytes.")


def fetch_all(
    system: fs.FileSystem, folder: str, names: list[str], target: Path, shown: str
) -> None:
    """Copy the named files of a folder to this machine."""

    def fetch_one(name: str) -> None:
        if ".." in name.split("/"):
            raise LogError(f"{shown}: the name {name!r} leads out of the folder.")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        fetch(system, join(folder, name), target / name, join(shown, name))

    with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
        list(pool.map(fetch_one, names))


def publish(draft: Path, system: fs.FileSystem, target: str, last: str | None) -> None:
    files = [file for file in draft.rglob("*") if file.is_file()]
    names = sorted(file.relative_to(draft).as_posix() for file in files) if draft.is_dir() else [""]
    staging = str(PurePosixPath(target).with_name(f".{uuid.uuid4().hex[:12]}.partial"))
    stale = set(files_below(system, target)) - set(names) if draft.is_dir() else set()
    staged = {
        name: f"{staging}/{position}"
        for position, name in enumerate(names)
        if (draft / name).stat().st_size < _LARGEST_COPY
    }

    def stage(name: str) -> None:
        _send(draft / name, system, staged[name])

    def place(name: str) -> None:
        if name in staged:
            _move(system, staged[name], join(target, name))
        else:
            _send(draft / name, system, join(target, name))

    try:
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            list(pool.map(stage, staged))
            list(pool.map(place, [name for name in names if name != last]))
            list(pool.map(system.delete_file, [join(target, name) for name in stale]))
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
    if system.type_name in OBJECT_STORES:
        # They have no rename, and the staging folder is deleted as a whole afterwards.
        system.copy_file(source, target)
    else:
        system.move(source, target)


def _make_parent(system: fs.FileSystem, path: str) -> None:
    parent = path.rpartition("/")[0]
    if parent and system.type_name not in OBJECT_STORES:
        system.create_dir(parent)


def files_below(system: fs.FileSystem, folder: str) -> list[str]:
    infos = system.get_file_info(fs.FileSelector(folder, recursive=True, allow_not_found=True))
    return sorted(info.path.removeprefix(folder).lstrip("/") for info in infos if info.is_file)


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if folder and name else folder or name
