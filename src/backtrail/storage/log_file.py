"""One file of a log, the same to a reader wherever it lies and however it is compressed."""

import hashlib
import io
import os
import shutil
import tempfile
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from pyarrow import fs

from backtrail.spec import LogError
from backtrail.storage import compression
from backtrail.storage.lakehouse import DELTA_COMMIT
from backtrail.storage.location import AnyPath, Location
from backtrail.storage.transfer import fetch, storage_errors

HEAD_SIZE = 2**16


class _TemporaryFile:
    """A temporary file that lasts as long as something refers to it."""

    def __init__(self, suffix: str) -> None:
        descriptor, name = tempfile.mkstemp(prefix="backtrail-", suffix=suffix)
        os.close(descriptor)
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)


@dataclass(kw_only=True, eq=False)
class LogFile:
    """A file, or a member of a zip archive. Its methods give the decompressed content."""

    name: str
    """For messages. It holds no credentials."""
    url: str = field(default="", repr=False)
    """For finding it again: the name, with the login and the query of the URL that led to it."""
    filesystem: fs.FileSystem = field(repr=False)
    path: str
    size: int
    """In bytes, as stored."""
    modified: int | None = None
    """In nanoseconds since 1970, where the file system knows."""
    member: str | None = None
    partitions: dict[str, str | None] = field(default_factory=dict)
    """Columns that the path holds, as in `day=2026-03-02/part-0.parquet`."""
    manifest: "LogFile | None" = field(default=None, repr=False)
    """The file that describes this one, where a format's `choose` has found it in the listing."""
    place: str = ""
    """Set by a format whose files may well be alike: they count once only if this is the same."""
    _cache: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def at(cls, path: AnyPath) -> "LogFile":
        location = Location(path)
        if not (info := location.info()).is_file:
            raise LogError(f"{location}: no such file.")
        return cls(
            name=str(location), filesystem=location.filesystem, path=info.path, size=info.size
        )

    def __getstate__(self) -> dict[str, Any]:
        # Another process may be on another machine, where our temporary copies are not.
        return self.__dict__ | {"_cache": {}}

    @property
    def full_path(self) -> PurePosixPath:
        """The path, with a zip archive taken as a folder."""
        return PurePosixPath(f"{self.path}/{self.member}" if self.member else self.path)

    @property
    def is_delta_table(self) -> bool:
        """Such a file is the table's latest commit, under the name of the table's folder."""
        return bool(DELTA_COMMIT.fullmatch(self.path))

    @property
    def suffix(self) -> str:
        """In lower case, and without that of the compression: `.csv` for `a.csv.gz`."""
        name = PurePosixPath(self.full_path.name.lower())
        return name.with_suffix("").suffix if name.suffix in compression.SUFFIXES else name.suffix

    def open(self) -> io.BufferedReader:
        """A binary stream of the content. Use `local` where a reader needs to seek."""
        with storage_errors(self.name, "read"):
            return compression.open_unpacked(self.stored(), self.member, self.name)

    def head(self, size: int = HEAD_SIZE) -> bytes:
        """The first bytes of the content."""
        if self._cache.get("head_size", 0) < size:
            with self.open() as stream:
                self._cache.update(head=stream.read(size), head_size=size)
        return bytes(self._cache["head"][:size])

    def stored(self) -> Path:
        """The bytes as stored, on this machine. A remote file is fetched once."""
        if isinstance(self.filesystem, fs.LocalFileSystem):
            return Path(self.path)
        if "stored" not in self._cache:
            scratch = _TemporaryFile(self._safe_suffix())
            fetch(self.filesystem, self.path, scratch.path, self.name)
            self._cache["stored"] = scratch
        return Path(self._cache["stored"].path)

    def local(self) -> Path:
        """The content as a plain file on this machine. A copy lasts as long as this object."""
        if "plain" not in self._cache:
            with storage_errors(self.name, "read"), self.stored().open("rb") as stream:
                if self.member is None and not compression.is_compressed(stream.read(16)):
                    return self.stored()
            scratch = _TemporaryFile(self._safe_suffix())
            with (
                storage_errors(self.name, "unpack"),
                self.open() as source,
                scratch.path.open("wb") as target,
            ):
                shutil.copyfileobj(source, target, 2**20)
            self._cache["plain"] = scratch
        return Path(self._cache["plain"].path)

    def release(self) -> None:
        """Let go of temporary copies. They are made again if they are needed."""
        for key in ("plain", "stored", "head", "head_size"):
            self._cache.pop(key, None)

    def digest(self) -> str:
        """The SHA-256 of the content, in hex."""
        if "digest" not in self._cache:
            with self.open() as stream:
                self._cache["digest"] = hashlib.file_digest(stream, "sha256").hexdigest()
        return str(self._cache["digest"])

    def inside(self, member: str, size: int) -> "LogFile":
        """A member of this zip archive."""
        shared = {key: value for key, value in self._cache.items() if key == "stored"}
        return replace(self, name=f"{self.name}/{member}", member=member, size=size, _cache=shared)

    def beside(self, name: str, levels_up: int = 0) -> "LogFile | None":
        """The file of that name in this one's folder, or in a folder above it, if there is one."""
        if self.member is not None or levels_up >= len(self.full_path.parents):
            return None
        path = str(self.full_path.parents[levels_up] / name)
        shown = "/".join([*self.name.split("/")[: -1 - levels_up], name])
        with storage_errors(shown, "reach"):
            info = self.filesystem.get_file_info(path)
        if not info.is_file:
            return None
        return LogFile(name=shown, filesystem=self.filesystem, path=path, size=info.size)

    def _safe_suffix(self) -> str:
        return self.suffix if self.suffix[1:].isalnum() and len(self.suffix) < 12 else ""
