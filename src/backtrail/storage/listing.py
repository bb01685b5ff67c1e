"""From paths, folders, globs and URLs to the files that they name, in a stable order."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyarrow import fs

from backtrail.spec import LogError, suggest
from backtrail.storage.compression import zip_members
from backtrail.storage.location import AnyPath, Location
from backtrail.storage.locations import (
    StorageOptions,
    storage_errors,
)
from backtrail.storage.log_file import LogFile
from backtrail.storage.transfer import TRANSFERS_AT_ONCE

Sources = AnyPath | LogFile | Iterable[AnyPath | LogFile]

_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(
    r"""\..* | _[^=]* | ~\$.*                                  # hidden, Spark's markers, Excel's locks
    | .*\.(crc|tmp|partial|part|inprogress|crdownload|_COPYING_)  # checksums and unfinished copies
    | .*_\$folder\$ | (README|LICEN[CS]E|NOTICE)([.-].*)? | Thumbs\.db | desktop\.ini""",
    re.VERBOSE | re.DOTALL,
)
_PARTITION = re.compile(r"([^=]+)=(.*)")


def natural_order(path: str) -> tuple[list[list[str | int]], str]:
    """A sort key under which `part-2` comes before `part-10`."""
    # Splitting on a group puts the runs of digits at the odd positions.
    folders = [re.split(r"([0-9]{1,100})", part) for part in path.split("/")]
    return [[int(run) if i % 2 else run for i, run in enumerate(runs)] for runs in folders], path


def find_files(
    sources: Sources, storage_options: StorageOptions = None, filesystem: Any = None
) -> list[LogFile]:
    """The files that the sources name, without opening any.

    Sources keep their order, and each one's files are in natural order. Folders are searched at
    every depth, less hidden, unfinished and marker files. A file named twice is listed once.
    """
    found: dict[tuple[str, str, str | None], LogFile] = {}
    for source in (
        [sources] if isinstance(sources, str | os.PathLike | Location | LogFile) else sources
    ):
        if isinstance(source, LogFile):
            files = [source]
        else:
            files = _find(Location(source, storage_options, filesystem))
        for file in files:
            found.setdefault((file.filesystem.type_name, file.path, file.member), file)
    return list(found.values())


def list_files(
    sources: Sources, storage_options: StorageOptions = None, filesystem: Any = None
) -> list[LogFile]:
    """As `find_files`, but ready to read: remote files fetched, zip archives taken as folders."""
    files = find_files(sources, storage_options, filesystem)
    if remote := [file for file in files if not isinstance(file.filesystem, fs.LocalFileSystem)]:
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            list(pool.map(LogFile.stored, remote))
    return [member for file in files for member in _members(file)]


def distinct(files: Iterable[LogFile]) -> tuple[list[LogFile], list[str]]:
    """The files less empty ones and second deliveries, and warnings that name those."""
    kept, empty, repeated = [], [], []
    alike: dict[object, list[LogFile]] = defaultdict(list)
    for file in files:
        head = file.head()
        if not head.removeprefix(b"\xef\xbb\xbf").strip() and len(head) < 2**10:
            empty.append(file.name)
            continue
        # Only files that start alike are read to the end. Partitions are part of the content.
        earlier = alike[hashlib.sha256(head).digest(), file.place, *file.partitions.items()]
        if twin := next((other for other in earlier if other.digest() == file.digest()), None):
            repeated.append(f"{file.name} (the same as {twin.name})")
        else:
            earlier.append(file)
            kept.append(file)
    warnings = [
        f"{what}: {', '.join(names[:5])}{f' and {len(names) - 5:,} more' if names[5:] else ''}."
        for what, names in (
            ("Skipped as empty", empty),
            ("Delivered twice, counted once", repeated),
        )
        if names
    ]
    return kept, warnings


def _find(source: Location) -> list[LogFile]:
    shown, filesystem, path = str(source), source.filesystem, source.path
    if not shown:
        raise LogError("The path of the logs is empty.")
    with storage_errors(shown, "list"):
        # A name that exists is taken as it stands, whatever characters it has.
        info = filesystem.get_file_info(path)
        root, infos = path, [info]
        if info.type == fs.FileType.NotFound and _WILDCARD.search(shown):
            root, infos = _glob(filesystem, path, shown)
        elif info.type == fs.FileType.NotFound:
            raise LogError(f"{shown}: no such file or folder.{_near_miss(filesystem, path)}")
        elif info.type == fs.FileType.Unknown:
            raise LogError(
                f"{shown} is a pipe or a device. Logs are read twice, so save it to a file."
            )
        files = {file.path: file for info in infos for file in _files_in(filesystem, info)}
    if not files:
        raise LogError(f"{shown}: no log files {'here' if root == path else 'match this'}.")
    shown_root = shown.rstrip("/").removesuffix(path[len(root) :].lstrip("/")).rstrip("/")
    return [
        LogFile(
            name=_name(shown_root, inner.removeprefix(root)),
            filesystem=filesystem,
            path=inner,
            size=files[inner].size or 0,
            modified=files[inner].mtime_ns,
            partitions=_partitions(root, inner),
        )
        for inner in sorted(files, key=natural_order)
    ]


def _name(root: str, below: str) -> str:
    return root + below if root else below.lstrip("/")


def _glob(filesystem: fs.FileSystem, path: str, shown: str) -> tuple[str, list[fs.FileInfo]]:
    """The folder above the first wildcard, and what matches."""
    parts = path.split("/")
    # Counted from the end, since the working folder's own name may look like a pattern.
    typed = shown.rstrip("/").split("/")
    depth = len(typed) - next(i for i, part in enumerate(typed) if _WILDCARD.search(part))
    root = "/".join(parts[:-depth])
    top = fs.FileInfo(root or ("/" if path.startswith("/") else ""), fs.FileType.Directory)
    patterns = parts[-depth:]
    if not isinstance(filesystem, fs.LocalFileSystem):
        # An object store may have no folders to walk through, and one listing costs less anyway.
        below = {
            info.path.removeprefix(root).lstrip("/"): info for info in _files_in(filesystem, top)
        }
        return root, [info for name, info in below.items() if _matches(name.split("/"), patterns)]
    matches = [top]
    for pattern in patterns:
        folders = [info for info in matches if info.type == fs.FileType.Directory]
        found = [
            info for folder in folders for info in _visible(filesystem, folder, pattern == "**")
        ]
        if pattern == "**":
            matches = folders + found
        else:
            matches = [info for info in found if fnmatchcase(info.base_name, pattern)]
    return root, matches


def _matches(parts: list[str], patterns: list[str]) -> bool:
    """Whether a file, or a folder above it, fits a pattern."""
    if not patterns or not parts:
        return not patterns
    if patterns[0] == "**":
        return _matches(parts, patterns[1:]) or _matches(parts[1:], patterns)
    return fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])


def _files_in(filesystem: fs.FileSystem, info: fs.FileInfo) -> list[fs.FileInfo]:
    if info.type != fs.FileType.Directory:
        return [info]
    return [found for found in _visible(filesystem, info, True) if found.type == fs.FileType.File]


def _visible(filesystem: fs.FileSystem, folder: fs.FileInfo, deep: bool) -> Iterator[fs.FileInfo]:
    selector = fs.FileSelector(folder.path, recursive=deep, allow_not_found=True)
    for info in filesystem.get_file_info(selector):
        if _is_data(info.path.removeprefix(folder.path)):
            yield info


def _is_data(relative: str) -> bool:
    parts = [part for part in relative.split("/") if part != "."]
    return not any(_NOT_DATA.fullmatch(part) for part in parts)


def _partitions(root: str, path: str) -> dict[str, str | None]:
    """The `name=value` folders below the root, and those that lead directly to it."""
    folders = path.split("/")[:-1]
    start = min(len(root.split("/")), len(folders))
    while start and _PARTITION.fullmatch(folders[start - 1]):
        start -= 1
    return {
        unquote(pair[1]): None if pair[2] == "__HIVE_DEFAULT_PARTITION__" else unquote(pair[2])
        for pair in map(_PARTITION.fullmatch, folders[start:])
        if pair
    }


def _members(file: LogFile) -> list[LogFile]:
    if file.member is not None:
        return [file]
    with storage_errors(file.name, "read"), file.stored().open("rb") as stream:
        is_zip = stream.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    infos = zip_members(file.stored(), file.name) if is_zip else None
    if infos is None:
        return [file]
    sizes = {info.filename: info.file_size for info in infos if _is_data(info.filename)}
    if not sizes:
        raise LogError(f"{file.name}: this zip archive holds no log files.")
    members = [file.inside(name, sizes[name]) for name in sorted(sizes, key=natural_order)]
    for member in members:
        member.partitions = file.partitions | _partitions("", f"/{member.member}")
    return members


def _near_miss(filesystem: fs.FileSystem, path: str) -> str:
    folder = Path(path).parent
    if not isinstance(filesystem, fs.LocalFileSystem) or not folder.is_dir():
        return ""
    hint = suggest(Path(path).name, sorted(os.listdir(folder)))
    return f" {hint.partition('? ')[0]}?" if hint.startswith("Did you mean") else ""
