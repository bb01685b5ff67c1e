"""From paths, folders, globs and URLs to the files that they name, in a stable order."""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import dropwhile
from typing import Any
from urllib.parse import unquote

from pyarrow import fs

from backtrail.spec import LogError, suggest
from backtrail.storage import lakehouse
from backtrail.storage.clouds import StorageOptions
from backtrail.storage.compression import zip_members
from backtrail.storage.location import AnyPath, Location
from backtrail.storage.log_file import LogFile
from backtrail.storage.transfer import TRANSFERS_AT_ONCE, join, storage_errors

Sources = AnyPath | LogFile | Iterable[AnyPath | LogFile]

_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(
    r"""\..* | _[^=]* | ~\$.*                                  # hidden, Spark's markers, Excel's locks
    | .*\.(crc|tmp|partial|part|inprogress|crdownload|_COPYING_)  # checksums and unfinished copies
    | .*_\$folder\$ | (README|LICEN[CS]E|NOTICE)([.-].*)? | Thumbs\.db | desktop\.ini""",
    re.VERBOSE | re.DOTALL,
)
_VIDEO = ".mp4"
"""Robot data sets have many of these, which are large and are never read."""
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
    A Delta table is one file: its latest commit, under the name of its folder.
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
    wanted = [file for file in files if file.suffix != _VIDEO]
    if remote := [file for file in wanted if not isinstance(file.filesystem, fs.LocalFileSystem)]:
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
    if not str(source):
        raise LogError("The path of the logs is empty.")
    system, info = source.filesystem, source.info()
    if info.type == fs.FileType.Unknown:
        raise LogError(
            f"{source} is a pipe or a device. Logs are read twice, so save it to a file."
        )
    # A name that exists is taken as it stands, whatever characters it has.
    pattern = _pattern(str(source)) if info.type == fs.FileType.NotFound else ""
    if info.type == fs.FileType.NotFound and not pattern:
        raise LogError(f"{source}: no such file or folder.{_near_miss(source)}")
    root = source.path.removesuffix(pattern).rstrip("/")
    shown_root = str(source).rstrip("/").removesuffix(pattern).rstrip("/")

    def name_of(path: str) -> str:
        if not path.startswith(root):
            return path
        below = path.removeprefix(root)
        return shown_root + below if shown_root or not root else below.lstrip("/")

    with source.errors("list"):
        covered = _glob(system, root, pattern) if pattern else _with_contents(system, info)
    files = {x.path: x for x in covered if x.is_file and _is_data(x.path.removeprefix(root))}
    files = lakehouse.with_tables(files, covered, system, "" if pattern else root, name_of)
    if not files:
        raise LogError(f"{source}: no log files {'match this' if pattern else 'here'}.")
    return [
        LogFile(
            name=name_of(path),
            url=source.with_credentials(name_of(path)),
            filesystem=system,
            path=files[path].path,
            size=files[path].size or 0,
            modified=files[path].mtime_ns,
            partitions=_partitions(root, path),
        )
        for path in sorted(files, key=natural_order)
    ]


def _pattern(typed: str) -> str:
    """The end of a path, from the first name that has a wildcard."""
    names = typed.rstrip("/").split("/")
    return "/".join(dropwhile(lambda name: not _WILDCARD.search(name), names))


def _glob(system: fs.FileSystem, root: str, pattern: str) -> list[fs.FileInfo]:
    """What fits the pattern below the root, and all that lies in the folders that fit."""
    if isinstance(system, fs.LocalFileSystem):
        names = glob.glob(pattern, root_dir=f"{root}/", recursive=True)
        infos = system.get_file_info([f"{root}/{name}" for name in names])
        return [found for info in infos for found in _with_contents(system, info)]
    from fsspec.utils import glob_translate

    # An object store may have no folders to walk through, and one listing costs less anyway.
    pattern = re.sub(r"(?<=[^/*])\*+|\*+(?=[^/*])", "*", pattern)  # ** within a name is *.
    fits = re.compile(f"{glob_translate(pattern)}|{glob_translate(join(pattern, '**'))}")
    everything = _with_contents(system, fs.FileInfo(root, fs.FileType.Directory))
    return [x for x in everything if fits.match(x.path.removeprefix(root).lstrip("/"))]


def _with_contents(system: fs.FileSystem, info: fs.FileInfo) -> list[fs.FileInfo]:
    if info.type != fs.FileType.Directory:
        return [info]
    selector = fs.FileSelector(info.path, recursive=True, allow_not_found=True)
    return [info, *system.get_file_info(selector)]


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
    if file.member is not None or file.suffix == _VIDEO:
        return [file]
    with storage_errors(file.name, "read"), file.stored().open("rb") as stream:
        is_zip = stream.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    infos = zip_members(file.stored(), file.name) if is_zip else None
    if infos is None:
        return [file]
    lakehouse.refuse_archived([info.filename for info in infos], file.name)
    sizes = {info.filename: info.file_size for info in infos if _is_data(info.filename)}
    if not sizes:
        raise LogError(f"{file.name}: this zip archive holds no log files.")
    members = [file.inside(name, sizes[name]) for name in sorted(sizes, key=natural_order)]
    for member in members:
        member.partitions = file.partitions | _partitions("", f"/{member.member}")
    return members


def _near_miss(missing: Location) -> str:
    if missing.local is None or not missing.local.parent.is_dir():
        return ""
    hint = suggest(missing.name, sorted(os.listdir(missing.local.parent)))
    return f" {hint.partition('? ')[0]}?" if hint.startswith("Did you mean") else ""
