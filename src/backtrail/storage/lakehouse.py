"""Delta, Iceberg and Hudi tables, whose Parquet files keep rows that were deleted or replaced."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from pyarrow import fs

from backtrail.spec import LogError

DELTA_COMMIT = re.compile(r"(.*)/_delta_log/\d{20}\.[^/]*(json|parquet)")

# A Delta table may keep Iceberg's metadata as well, so Delta comes last and wins.
_MARKERS = {
    "an Iceberg": re.compile(r"(.*?)/metadata/v?\d[^/]*\.metadata\.json(\.gz)?"),
    "a Hudi": re.compile(r"(.*?)/\.hoodie(/.*)?"),
    "a Delta": re.compile(r"(.*?)/_delta_log(/.*)?"),
}


def with_tables(
    files: dict[str, fs.FileInfo],
    covered: list[fs.FileInfo],
    system: fs.FileSystem,
    searched: str,
    name_of: Callable[[str], str],
) -> dict[str, fs.FileInfo]:
    """The files by path, with each Delta table's replaced by its latest commit.

    `covered` is all that a source names, hidden files too, and has the whole of the folder
    `searched`. Other kinds of table are refused, and so is a part of any table.
    """
    commits = {
        found[1]: info
        for info in sorted(covered, key=lambda info: info.path)
        if (found := DELTA_COMMIT.fullmatch(info.path))
    }
    inside = tuple(f"{table}/" for table in commits)
    plain = {path: info for path, info in files.items() if not path.startswith(inside)}
    markers = [info.path for info in covered] + _markers_above(plain, system, searched)
    for table, kind in _tables(markers).items():
        if table not in commits:
            raise _refusal(name_of(table), kind)
    return plain | commits


def refuse_archived(members: Iterable[str], archive: str) -> None:
    for kind in _tables(f"/{member}" for member in members).values():
        raise LogError(f"{archive} holds {kind} table, which cannot be read there. Unpack it.")


def _tables(paths: Iterable[str]) -> dict[str, str]:
    """The kind of each table that these paths show, by its folder."""
    paths = list(paths)
    return {
        found[1]: kind
        for kind, marker in _MARKERS.items()
        for found in map(marker.fullmatch, paths)
        if found
    }


def _markers_above(paths: Iterable[str], system: fs.FileSystem, searched: str) -> list[str]:
    """What would show that a Parquet file lies in a table, from the folders not yet searched."""
    folders = set()
    for path in paths:
        if path.endswith(".parquet"):
            folders |= {path[: slash.start()] for slash in re.finditer("(?<=.)/", path)}
    markers = []
    for folder in sorted(folders):
        is_partition = "=" in folder.rpartition("/")[2]
        if is_partition or (searched and f"{folder}/".startswith(f"{searched}/")):
            continue
        with suppress(OSError):  # One may be allowed to read a folder, and not those above it.
            logs = system.get_file_info([f"{folder}/_delta_log", f"{folder}/.hoodie"])
            markers += [info.path for info in logs if info.type == fs.FileType.Directory]
            metadata = fs.FileSelector(f"{folder}/metadata", allow_not_found=True)
            markers += [info.path for info in system.get_file_info(metadata)]
    return markers


def _refusal(table: str, kind: str) -> LogError:
    way_out = (
        "Give the table's own folder, with its _delta_log whole."
        if kind == "a Delta"
        else "Read it through a database with --query, hand read() its rows as an Arrow table, "
        "or export it to plain Parquet."
    )
    return LogError(
        f"{table} is {kind} table. Its Parquet files keep rows that were deleted or replaced, so "
        f"they are not read by themselves. {way_out}"
    )
