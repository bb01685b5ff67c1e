"""A path or URL, together with what it takes to reach it."""

import copy
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from backtrail.spec import LogError, OptionError
from backtrail.storage import clouds, transfer
from backtrail.storage.atomic import atomic_path
from backtrail.storage.clouds import StorageOptions
from backtrail.storage.transfer import storage_errors
from backtrail.storage.urls import LOCAL_SCHEMES, Url


class Location:
    """A file or folder on any file system. As text it holds no credentials, so it may be shown.

    `options` are those of a cloud service, and `filesystem` is a PyArrow or fsspec object that
    stands in for the URL's scheme. A `path` that is a `Location` already keeps its own.
    Nothing is contacted until it is needed.
    """

    def __init__(self, path: "AnyPath", options: StorageOptions = None, filesystem: Any = None):
        if isinstance(path, Location):
            vars(self).update(vars(path))
            return
        self._text = os.fspath(path)
        self.url = Url.parse(self._text)
        self._options, self._filesystem = options, filesystem
        self._below = ""

    def __str__(self) -> str:
        return transfer.join(str(self.url or self._text), self._below)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> "Location":
        child = copy.copy(self)
        child._below = transfer.join(self._below, name)
        child._root = self._root  # One connection serves a whole folder.
        return child

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_root"}

    @cached_property
    def _root(self) -> tuple[fs.FileSystem, str]:
        if self._local_root is not None:
            return fs.LocalFileSystem(), self._local_root.absolute().as_posix()
        if self._filesystem is None and self.url is not None:
            with self.errors("reach"):
                return clouds.connect(self.url, self._options)
        return _adopt(self._filesystem, str(self.url or self._text))

    @property
    def _local_root(self) -> Path | None:
        if self._filesystem is not None and not isinstance(self._filesystem, fs.LocalFileSystem):
            return None
        if self.url is None:
            return Path(os.path.expanduser(self._text))
        scheme, address = self.url.scheme.lower(), self.url.address
        if scheme == "file":
            address = unquote(address.removeprefix("localhost"))
        return Path(address) if scheme in LOCAL_SCHEMES else None

    @property
    def filesystem(self) -> fs.FileSystem:
        return self._root[0]

    @property
    def path(self) -> str:
        """The path within `filesystem`."""
        return transfer.join(self._root[1], self._below)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return PurePosixPath(str(self)).name

    @property
    def local(self) -> Path | None:
        """The path on this machine, or None if it is somewhere else."""
        return None if self._local_root is None else self._local_root / self._below

    def with_credentials(self, name: str) -> str:
        """The URL of another file in the same bucket, with the login and the query of this one."""
        other = Url.parse(name)
        if self.url is None or other is None:
            return name
        return replace(self.url, address=other.address).in_full()

    def errors(self, verb: str) -> AbstractContextManager[None]:
        """Turn a file system's failure into a `LogError` that names this place."""
        return storage_errors(str(self), verb)

    def info(self) -> fs.FileInfo:
        with self.errors("reach"):
            return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def entries(self) -> list[str] | None:
        """Every file below, by relative path: none if there is no folder, and None for a file."""
        if self.is_file():
            return None
        with self.errors("list"):
            return transfer.files_below(self.filesystem, self.path)

    def open(self) -> pa.NativeFile:
        """The bytes as stored, for random access."""
        with self.errors("read"):
            return transfer.open_file(self.filesystem, self.path)

    @contextmanager
    def downloaded(self) -> Iterator[Path]:
        """The file or folder on this machine: itself if it is local, else a copy for the block."""
        if self.local is not None:
            yield self.local
            return
        names = self.entries()
        if names == []:
            raise LogError(f"{self}: no such file or folder.")
        with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
            target = Path(scratch) / (self.name or "root")
            transfer.fetch_all(self.filesystem, self.path, names or [""], target, str(self))
            yield target

    @contextmanager
    def uploading(self, last: str | None = None) -> Iterator[Path]:
        """Give a local path at which to build a file or folder, then put that in this place.

        Whatever was here is replaced, so the caller first checks that it may be. Locally the
        change is atomic. Elsewhere everything is sent under a hidden name and only then moved into
        place, file by file, ending with the one named `last`; a failed transfer leaves the old
        content as it was.
        """
        if self.local is not None:
            with atomic_path(self.local) as draft:
                yield draft
            return
        if self.filesystem.type_name in transfer.OBJECT_STORES and "/" not in self.path:
            raise LogError(f"{self} is a whole bucket. Name a file or folder in it.")
        with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
            draft = Path(scratch) / self.name
            yield draft
            with self.errors("write"):
                transfer.publish(draft, self.filesystem, self.path, last)


AnyPath = str | os.PathLike[str] | Location


def _adopt(filesystem: Any, path: str) -> tuple[fs.FileSystem, str]:
    if isinstance(filesystem, fs.FileSystem):
        return filesystem, path.split("://", 1)[-1].rstrip("/")
    if not hasattr(filesystem, "_strip_protocol"):
        raise OptionError(
            f"filesystem must be a PyArrow or fsspec file system, not {type(filesystem).__name__}."
        )
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), filesystem._strip_protocol(path)
