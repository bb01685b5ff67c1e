"""Files as text."""

from collections.abc import Iterator
from functools import lru_cache
from math import inf

from backtrail.spec import LogError
from backtrail.spec.limits import MAX_ROW_BYTES
from backtrail.storage import LogFile

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
_SAMPLE_BYTES = 2**14


def head_text(file: LogFile) -> str:
    """The start of a file, good enough to tell its format by."""
    head = _whole_characters(file.head(), 0)
    return head.decode(_encoding_of(head) or "ascii", "replace").lstrip("\ufeff")


def text_blocks(file: LogFile, encoding: str, longest: int = MAX_ROW_BYTES) -> Iterator[str]:
    """Whole lines, a few megabytes at a time."""
    try:
        with file.local().open(encoding=encoding, newline="") as stream:
            size = 2**21
            while text := stream.read(size):
                if len(rest := stream.readline(longest)) == longest:
                    raise LogError(
                        f"{file.name}: a line is longer than the limit of {longest:,} bytes. "
                        "Rows this large belong in Parquet."
                    )
                yield text.lstrip("\ufeff") + rest
                # Each block costs something for every column, so wide tables get large ones.
                size = max(size, min(512 * len(rest), 2**24))
    except UnicodeError:
        raise _undecodable(file, encoding) from None


def find_encoding(file: LogFile, warnings: list[str]) -> str:
    """By the first stretch that is not plain ASCII, which may be the file's last line."""
    sample = _whole_characters(file.head(), 0)
    with file.local().open("rb") as stream:
        blocks = iter(lambda: stream.read(2**20), b"")
        if sample.isascii() and (block := next((x for x in blocks if not x.isascii()), None)):
            sample += _whole_characters(block + stream.read(_SAMPLE_BYTES), len(block))
    if (encoding := _encoding_of(sample)) is None:
        raise _undecodable(file, "UTF-8, UTF-16 or Windows-1252")
    if encoding == "cp1252":
        warnings.append(
            f"{file.name} is not UTF-8, so it was read as Windows-1252. "
            "If that is wrong, give --read-option encoding=NAME."
        )
    return encoding


def _whole_characters(data: bytes, at_least: int) -> bytes:
    """The start of `data`, up to a place where no encoding is in the middle of a character."""
    ends = range(at_least or _SAMPLE_BYTES, len(data), 4)
    return data[: next((end for end in ends if data[end - 2 : end].isascii()), None)]


@lru_cache(maxsize=1)
def _encoding_of(sample: bytes) -> str | None:
    from charset_normalizer import from_bytes

    # The library ranks by how much like prose the text is. A table is none, but it has lines.
    found = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False)
    texts = {match.encoding: str(match).rstrip("\0") for match in found}
    lined = [x for x in _ENCODINGS if x in texts and ("\n" in texts[x] or b"\n" not in sample)]
    return min(lined, key=lambda encoding: "\0" in texts[encoding], default=None)


def _undecodable(file: LogFile, encoding: str) -> LogError:
    return LogError(
        f"{file.name}: this is not valid {encoding.replace('_', '-')} text. The file is damaged, or "
        "has another encoding: give --read-option encoding=NAME, such as cp1251 or shift_jis."
    )
