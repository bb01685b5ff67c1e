"""Which encoding a text file has."""

import codecs

from backtrail.spec import LogError
from backtrail.storage import LogFile

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, by the byte-order mark or by a zero in every other byte."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for encoding, half in (("utf-16-le", head[1:200:2]), ("utf-16-be", head[:200:2])):
        if len(half) > 1 and half.count(0) > 0.7 * len(half) > head[:200].count(0) - half.count(0):
            return encoding
    return None


def head_text(file: LogFile, size: int = 4096) -> str:
    """The start of a file, good enough to tell its format by."""
    head = file.head(size)
    return head.decode(wide_encoding(head) or "utf-8", "replace").lstrip("\ufeff")


def find_encoding(file: LogFile, warnings: list[str]) -> str:
    """The whole file is checked, since the first accent may come on its last line."""
    if wide := wide_encoding(file.head(200)):
        return wide
    decoder, accents, line = codecs.getincrementaldecoder("utf-8")(), False, 1
    with file.local().open("rb") as stream:
        while chunk := stream.read(2**20):
            try:
                accents |= not decoder.decode(chunk).isascii()
            except UnicodeDecodeError as error:
                before = error.object[: error.start]
                if accents or not before.isascii():
                    raise undecodable(file, "utf-8", line + before.count(b"\n")) from None
                warnings.append(
                    f"{file.name} is not UTF-8, so it was read as Windows-1252. "
                    "If that is wrong, give --read-option encoding=NAME."
                )
                return "cp1252"
            line += chunk.count(b"\n")
    return "utf-8"


def undecodable(file: LogFile, encoding: str, line: int | None = None) -> LogError:
    where = f", line {line:,}" if line else ""
    return LogError(
        f"{file.name}{where}: this is not valid {encoding} text. The file is damaged, or has "
        "another encoding: give --read-option encoding=NAME, such as cp1251 or shift_jis."
    )
