"""Files wherever they are kept: finding, opening, fetching and storing them."""

from typing import Any

from backtrail.storage.clouds import StorageOptions
from backtrail.storage.listing import distinct, find_files, list_files, natural_order
from backtrail.storage.location import AnyPath, Location
from backtrail.storage.log_file import LogFile
from backtrail.storage.urls import without_password


# The functions below go once their callers use `Location`.
def redact(path: AnyPath) -> str:
    return str(Location(path))


def local_path(path: AnyPath, filesystem: Any = None) -> Any:
    return Location(path, None, filesystem).local


def resolve(path: AnyPath, storage_options: Any = None, filesystem: Any = None) -> Any:
    location = Location(path, storage_options, filesystem)
    return location.filesystem, location.path


def exists(path: AnyPath, storage_options: Any = None, filesystem: Any = None) -> bool:
    return Location(path, storage_options, filesystem).exists()


def entries(path: AnyPath, storage_options: Any = None, filesystem: Any = None) -> list[str] | None:
    return Location(path, storage_options, filesystem).entries()


def downloaded(path: AnyPath, storage_options: Any = None, filesystem: Any = None) -> Any:
    return Location(path, storage_options, filesystem).downloaded()


def uploading(
    path: AnyPath, storage_options: Any = None, filesystem: Any = None, *, last: str | None = None
) -> Any:
    return Location(path, storage_options, filesystem).uploading(last)


__all__ = [
    "AnyPath",
    "Location",
    "LogFile",
    "StorageOptions",
    "distinct",
    "downloaded",
    "entries",
    "exists",
    "find_files",
    "list_files",
    "local_path",
    "natural_order",
    "redact",
    "resolve",
    "uploading",
    "without_password",
]
