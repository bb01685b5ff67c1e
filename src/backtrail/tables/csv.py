"""Delimited text, as databases export it and as people save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from backtrail.spec import LogError, ReadOptions
from backtrail.spec.limits import MAX_ROW_BYTES
from backtrail.storage import LogFile
from backtrail.tables.encodings import find_encoding, head_text, undecodable
from backtrail.tables.format import Content, Format
from backtrail.tables.grid import (
    column_names,
    find_header,
    header_only,
    note_titles,
    tidy_rows,
)
from backtrail.tables.options import TableOptions

_DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a]")
_BLOCK = 2**21


def _detect(file: LogFile) -> bool:
    text = head_text(file)
    return len(_NOT_TEXT.findall(text)) <= 2 + len(text) // 50


def _read(file: LogFile, options: ReadOptions) -> Content:
    settings = TableOptions.of(options)
    warnings: list[str] = []
    encoding = settings.encoding or find_encoding(file, warnings)
    batches = _batches(file, encoding, settings, warnings)
    return Content(batches=tidy_rows(file.name, batches, settings, warnings), warnings=warnings)


def _batches(
    file: LogFile, encoding: str, settings: TableOptions, warnings: list[str]
) -> Iterator[pa.RecordBatch]:
    try:
        lines = _first_lines(file, encoding, 200 + (settings.skip_rows or 0))
        stated = _SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
        if stated:
            lines[0] = "\n"
        delimiter = settings.delimiter or (stated[1] if stated else _guess_delimiter(lines))
        rows, ends = _split(lines, delimiter, settings.quote)
        at = find_header(rows, settings)
        if settings.skip_rows is None:
            note_titles(file.name, rows[:at], warnings)
        if not (body := [row for row in rows[at + 1 :] if any(map(str.strip, row))]):
            yield from header_only(file.name, rows[at : at + 1])
            return
        names = column_names(file.name, _fitted(rows[at], body))
        block = max(_BLOCK, 8 * max(map(len, lines)))
        yield from _parse(file, encoding, names, ends[at], delimiter, settings.quote, block)
    except UnicodeError:
        raise undecodable(file, encoding) from None


def _first_lines(file: LogFile, encoding: str, count: int) -> list[str]:
    lines: list[str] = []
    size = 0
    with file.local().open(encoding=encoding, newline="") as stream:
        for line in islice(iter(lambda: stream.readline(MAX_ROW_BYTES), ""), count):
            if len(line) == MAX_ROW_BYTES:
                raise _too_long(file, MAX_ROW_BYTES)
            lines.append(line if lines else line.lstrip("\ufeff"))
            if (size := size + len(line)) > _BLOCK and len(lines) > 8:
                break
    return lines


def _split(lines: list[str], delimiter: str, quote: str) -> tuple[list[list[str]], list[int]]:
    """Rows of cells, and the line on which each ends."""
    # Only the number of cells matters in long lines, and Python's reader refuses long cells.
    long_cell = re.compile(
        f"([^{re.escape(delimiter + quote)}]{{500}})[^{re.escape(delimiter + quote)}\r\n]+"
    )
    quoted = re.compile(f"{re.escape(quote)}[^{re.escape(quote)}]{{5000,}}{re.escape(quote)}")
    short = (long_cell.sub(r"\1", quoted.sub("x", x)) if len(x) > 10**5 else x for x in lines)
    reader = csv.reader(short, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    rows, ends = [], []
    try:
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error:
        pass  # The parser proper says what is wrong, and where.
    return rows, ends


def _guess_delimiter(lines: list[str]) -> str:
    """The one that cuts the most lines into the same number of cells, the header included."""

    def score(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(row) for row in _split(lines, delimiter, '"')[0] if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    return max(_DELIMITERS, key=score)


def _fitted(header: list[str], body: list[list[str]]) -> list[str]:
    """A separator may close the header but not the rows, or the other way round."""
    width = Counter(map(len, body)).most_common(1)[0][0]
    if len(header) == width - 1 and not any(row[-1].strip() for row in body):
        return [*header, ""]
    return header[:width] if not any(map(str.strip, header[width:])) else header


def _parse(
    file: LogFile,
    encoding: str,
    names: list[str],
    skip: int,
    delimiter: str,
    quote: str,
    block: int,
) -> Iterator[pa.RecordBatch]:
    from pyarrow import csv as arrow_csv

    ragged: list[str] = []

    def on_ragged_row(row: Any) -> str:
        if row.text.strip(f"{delimiter}` \t\0\x1a"):
            ragged.append(
                f"{file.name}, row {max(row.number - skip, 1):,}: {row.actual_columns} cells, where "
                f"the header has {len(names)}: {row.text[:60]!r}. The file is cut off, a quote is "
                "missing, or it needs --read-option delimiter=CHARACTER or skip_rows=N."
            )
        return "error" if ragged else "skip"

    last = None
    try:
        with pa.OSFile(str(file.local())) as stream:
            for batch in arrow_csv.open_csv(
                stream,
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=block,
                    skip_rows=skip,
                    column_names=names,
                    encoding=encoding,
                ),
                arrow_csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char=quote,
                    newlines_in_values=True,
                    invalid_row_handler=on_ragged_row,
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ):
                last = batch.column(-1)[-1].as_py() if batch.num_rows else last
                yield batch
    except pa.ArrowInvalid as error:
        if ragged:
            raise LogError(ragged[0]) from None
        if "UTF8" in str(error):
            raise undecodable(file, encoding) from None
        raise (_too_long(file, block) if "straddl" in str(error) else error) from None
    if last and "\n" in last and _count(file, encoding, quote) % 2:
        raise LogError(f"{file.name}: the quote before {last[:30]!r} is never closed.")


def _count(file: LogFile, encoding: str, character: str) -> int:
    with io.TextIOWrapper(file.open(), encoding) as stream:
        return sum(text.count(character) for text in iter(lambda: stream.read(_BLOCK), ""))


def _too_long(file: LogFile, size: int) -> LogError:
    return LogError(
        f"{file.name}: a row is longer than the limit of {size:,} bytes. A quote may be left open. "
        "Rows this large belong in Parquet."
    )


FORMAT = Format(name="csv", detect=_detect, read=_read)
