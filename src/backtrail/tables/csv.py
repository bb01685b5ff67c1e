"""Delimited text, as databases export it and as people save it."""

import csv
import io
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from backtrail.spec import LogError, ReadOptions
from backtrail.storage import LogFile
from backtrail.tables.arrays import SEMICOLONS, UNTYPED
from backtrail.tables.encodings import find_encoding, head_text, text_blocks
from backtrail.tables.format import Content, Format
from backtrail.tables.grid import column_names, find_header, header_only, tidy_rows
from backtrail.tables.options import TableOptions

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_UNDERLINE = re.compile(r"(?=.*---)[-=+|:,;\s]+")
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a]")


def _detect(file: LogFile) -> bool:
    text = head_text(file)
    return len(_NOT_TEXT.findall(text)) <= 2 + len(text) // 50


def _read(file: LogFile, options: ReadOptions) -> Content:
    warnings: list[str] = []
    return Content(batches=_tables(file, TableOptions.of(options), warnings), warnings=warnings)


def _tables(file: LogFile, settings: TableOptions, warnings: list[str]) -> Iterator[pa.Table]:
    encoding = settings.encoding or find_encoding(file, warnings)
    every_line = chain.from_iterable(
        io.StringIO(x, newline="") for x in text_blocks(file, encoding)
    )
    lines = list(islice(every_line, 120 + (settings.skip_rows or 0)))
    if stated := _SEPARATOR_LINE.fullmatch("".join(lines[:1])):
        lines[0] = "\n"
    delimiter = settings.delimiter or (stated[1] if stated else _guess_delimiter(lines))
    longest, escaped = 0, list[str]()
    for block in text_blocks(file, encoding):
        longest = max(longest, len(block))
        if '\\"' in block and len(escaped) < 100:
            escaped += [line for line in block.splitlines() if '\\"' in line][:100]
    rewrite = _single_spaces if delimiter == " " else None
    if _escapes_with_backslashes(escaped, delimiter):
        rewrite = _doubled_quotes
    rows, ends = _split([*map(rewrite or str, lines)], delimiter, settings.quote)
    at = find_header(file.name, rows, settings, warnings)
    if at + 1 < len(rows) and _UNDERLINE.fullmatch("".join(rows[at + 1])):
        del rows[at + 1], ends[at]
    if not (body := [row for row in rows[at + 1 :] if any(map(str.strip, row))]):
        yield from header_only(file.name, rows[at : at + 1])
        return
    names = column_names(file.name, _fitted(rows[at], body, delimiter))
    # Arrow needs each row in one block, and a character may take four bytes.
    block_size = 2**21 + 4 * max(longest - 2**21, 0)
    dialect = settings.replace(delimiter=delimiter, encoding="utf-8" if rewrite else encoding)
    with _rewritten(file, encoding, rewrite) as path:
        batches = _parse(file.name, path, dialect, names, ends[at], block_size)
        metadata = SEMICOLONS if delimiter == ";" else UNTYPED
        yield from tidy_rows(file.name, batches, settings, warnings, metadata)


def _split(lines: list[str], delimiter: str, quote: str = '"') -> tuple[list[list[str]], list[int]]:
    """Rows of cells, and the line on which each ends."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    numbered = [(row, reader.line_num) for row in reader]
    return [row for row, _ in numbered], [end for _, end in numbered]


def _guess_delimiter(lines: list[str]) -> str:
    """The one that cuts the most lines into the same number of cells, the header included."""

    def score(delimiter: str) -> tuple[int, bool, int]:
        widths = Counter(len(row) for row in _split(lines, delimiter)[0] if len(row) > 1)
        # Commas also stand in names and numbers, so they lose a tie.
        return max(
            ((n, delimiter != ",", width) for width, n in widths.items()), default=(0, False, 0)
        )

    best = max(",;\t|", key=score)
    spaced = [len(row) for row in _split([*map(_single_spaces, lines)], " ")[0] if row]
    # Spaces are everywhere, so they count only if they cut every line alike and nothing else does.
    header = spaced[0] if spaced else 0
    is_even = header > 1 and set(spaced[1:]) in (set(), {header}, {header + 1})
    return " " if is_even and best not in lines[0] and score(best)[0] < len(spaced) else best


def _escapes_with_backslashes(lines: list[str], delimiter: str) -> bool:
    """Spark writes a quote within a cell as \\", and most programs as "". Which fits more lines?"""

    def well_formed(escape: str) -> int:
        cell = rf'(?:"(?:{escape})*+"|[^"{re.escape(delimiter)}]*+)'
        row = re.compile(rf"{cell}(?:{re.escape(delimiter)}{cell})*+")
        return sum(bool(row.fullmatch(line)) for line in lines)

    return well_formed(r'[^"\\]|\\.') > well_formed(r'[^"]|""')


def _doubled_quotes(line: str) -> str:
    if '"' not in line:
        return line
    return re.sub(r'\\(["\\])', lambda found: found[1].replace('"', '""'), line)


def _single_spaces(line: str) -> str:
    return " ".join(re.findall(r'(?:"[^"]*+"|\S)++', line)) + "\n"


@contextmanager
def _rewritten(
    file: LogFile, encoding: str, rewrite: Callable[[str], str] | None
) -> Iterator[Path]:
    """The file, or a copy of it in a dialect that Arrow knows."""
    if rewrite is None:
        yield file.local()
        return
    with tempfile.TemporaryDirectory(prefix="backtrail-") as folder:
        with (path := Path(folder, "rows.csv")).open("w", encoding="utf-8", newline="") as copy:
            for block in text_blocks(file, encoding):
                copy.writelines(map(rewrite, io.StringIO(block, newline="")))
        yield path


def _fitted(header: list[str], body: list[list[str]], delimiter: str) -> list[str]:
    """A separator may close the header but not the rows, or the other way round."""
    width = Counter(map(len, body)).most_common(1)[0][0]
    if len(header) == width - 1 and not any(row[-1].strip() for row in body):
        return [*header, ""]
    # R names no column for its row names. With commas, a decimal comma would look the same.
    if len(header) == width - 1 and delimiter != "," and 1 < len(body) == len({x[0] for x in body}):
        return ["", *header]
    return header[:width] if not any(map(str.strip, header[width:])) else header


def _parse(
    name: str, path: Path, dialect: TableOptions, names: list[str], skip: int, block_size: int
) -> Iterator[pa.RecordBatch]:
    from pyarrow import csv as arrow_csv

    ragged: list[str] = []
    is_closing = False

    def on_ragged_row(row: Any) -> str:
        # A database's client closes with a rule or a remark such as (36 rows), and maybe more.
        nonlocal is_closing
        text = row.text.strip(f"{dialect.delimiter}` \t\0\x1a")
        is_closing |= bool(_UNDERLINE.fullmatch(text) or re.fullmatch(r"\(.*\)", text))
        if text and not (is_closing and row.actual_columns == 1):
            ragged.append(
                f"{name}, row {max(row.number - skip, 1):,}: {row.actual_columns} cells, where "
                f"the header has {len(names)}: {row.text[:60]!r}. The file is cut off, a quote is "
                "missing, the row is a note, or it needs --read-option delimiter=CHARACTER or skip_rows=N."
            )
        return "error" if ragged else "skip"

    encoding = str(dialect.encoding)
    reading = arrow_csv.ReadOptions(
        use_threads=False,
        block_size=block_size,
        skip_rows=skip,
        column_names=names,
        encoding=encoding,
    )
    parsing = arrow_csv.ParseOptions(
        delimiter=dialect.delimiter,
        quote_char=dialect.quote,
        newlines_in_values=True,
        invalid_row_handler=on_ragged_row,
    )
    as_text = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
    )
    last = None
    try:
        with pa.OSFile(str(path)) as stream:
            for batch in arrow_csv.open_csv(stream, reading, parsing, as_text):
                last = batch.column(-1)[-1].as_py() if batch.num_rows else last
                yield batch
    except pa.ArrowInvalid as error:
        if "straddl" in str(error):
            ragged.append(
                f"{name}: a row is over {block_size:,} bytes long. A quote may be left open."
            )
        raise (LogError(ragged[0]) if ragged else error) from None
    if last and "\n" in last:
        quotes = sum(x.count(dialect.quote) for x in text_blocks(LogFile.at(path), encoding))
        if quotes % 2:
            raise LogError(f"{name}: the quote before {last[:30]!r} is never closed.")


FORMAT = Format(name="csv", detect=_detect, read=_read)
