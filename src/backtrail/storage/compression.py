"""Compressed files, known by their first bytes, as streams that cannot grow without bound."""

import io
import lzma
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa

from backtrail.spec import LogError
from backtrail.spec.limits import check_expansion

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip")

_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\x00": "xz",
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
}
# zipfile reports encryption and unknown methods as RuntimeError, and bad offsets as ValueError.
_DAMAGE = (
    OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, ValueError,
    KeyError,
)  # fmt: skip


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_CODECS))


def zip_members(path: Path, name: str) -> list[zipfile.ZipInfo] | None:
    """The files in a zip archive. None for a workbook or an .npz, which is one file to its reader."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except _DAMAGE as error:
        raise _damaged(name, error) from None
    check_expansion(name, sum(member.file_size for member in members), path.stat().st_size)
    names = [member.filename for member in members]
    if "[Content_Types].xml" in names or (names and all(name.endswith(".npy") for name in names)):
        return None
    return [member for member in members if not member.filename.endswith("/")]


def open_unpacked(path: Path, member: str | None, name: str) -> io.BufferedReader:
    """The content of a file or of a member of a zip archive, decompressed if need be."""
    with ExitStack() as opened:
        raw = opened.enter_context(path.open("rb"))
        stream: Any = raw
        try:
            if member is not None:
                archive = opened.enter_context(zipfile.ZipFile(raw))
                stream = opened.enter_context(archive.open(member))
            head = stream.peek(16)
            for magic, codec in _CODECS.items():
                if head.startswith(magic):
                    stream = opened.enter_context(_decompressor(stream, codec))
        except _DAMAGE as error:
            raise _damaged(name, error) from None
        if stream is raw:
            opened.pop_all()
            return cast(io.BufferedReader, raw)
        return io.BufferedReader(_Unpacking(stream, raw, name, opened.pop_all()), 2**16)


def _decompressor(packed: IO[bytes], codec: str) -> Any:
    if codec == "zstd":  # fsspec would need another package for it.
        return pa.CompressedInputStream(packed, codec)
    from fsspec.compression import compr

    return compr[codec](packed, mode="rb")


class _Unpacking(io.RawIOBase):
    """Reads a decompressor, and reports its failures and its excesses under the file's name."""

    def __init__(self, stream: IO[bytes], raw: IO[bytes], name: str, opened: ExitStack) -> None:
        self._stream, self._raw, self._name, self._opened = stream, raw, name, opened
        self._produced = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(min(len(buffer), 2**24))
        except _DAMAGE as error:
            raise _damaged(self._name, error) from None
        self._produced += len(data)
        check_expansion(self._name, self._produced, self._raw.tell())
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._opened.close()
        super().close()


def _damaged(name: str, error: Exception) -> LogError:
    return LogError(f"{name}: the compressed data is cut off or damaged ({error}). Fetch it again.")
