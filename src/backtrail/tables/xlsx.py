"""Excel workbooks. Cells become text, so that they mean what they would in a CSV file."""

import warnings as python_warnings
import zipfile
from collections.abc import Iterator
from datetime import date
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from backtrail.spec import BacktrailError, LogError, ReadOptions, spell, suggest
from backtrail.spec.limits import check_expansion
from backtrail.storage import LogFile
from backtrail.tables.format import Content, Format
from backtrail.tables.grid import (
    column_names,
    find_header,
    header_only,
    note_titles,
    tidy_rows,
)
from backtrail.tables.options import TableOptions


def _detect(file: LogFile) -> bool:
    if file.head(4) == b"\xd0\xcf\x11\xe0":
        raise LogError(
            f"{file.name} is an old .xls workbook, or one with a password. Save it as .xlsx or CSV."
        )
    return file.head(4) == b"PK\x03\x04"


def _read(file: LogFile, options: ReadOptions) -> Content:
    settings = TableOptions.of(options)
    warnings: list[str] = []
    batches = _batches(file.name, _rows(file, settings, warnings), settings, warnings)
    return Content(batches=tidy_rows(file.name, batches, settings, warnings), warnings=warnings)


def _rows(file: LogFile, settings: TableOptions, warnings: list[str]) -> Iterator[list[str]]:
    import openpyxl

    try:
        with zipfile.ZipFile(file.local()) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        check_expansion(file.name, unpacked, file.local().stat().st_size)
        with file.local().open("rb") as stream:
            with python_warnings.catch_warnings(action="ignore"):  # About styles, which we ignore.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheet = _sheet(file.name, book, settings.sheet, warnings)
            sheet.reset_dimensions()
            for row in sheet.iter_rows():
                yield [_text(cell) for cell in row]
    except BacktrailError:
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise.
        raise LogError(f"{file.name} is not a readable workbook: {error}") from None


def _sheet(name: str, book: Any, wanted: str | int | None, warnings: list[str]) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted is not None:
        by_number = {str(number): sheet for number, sheet in enumerate(sheets.values(), 1)}
        if str(wanted) not in by_number | sheets:
            hint = suggest(str(wanted), sheets, "sheets")
            raise LogError(f"{name} has no sheet {wanted!r}. {hint}")
        return (by_number | sheets)[str(wanted)]
    visible = [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"]
    tables = [sheet for sheet in visible if _holds_table(sheet)] or visible
    if len(tables) > 1:
        warnings.append(
            f"{name}: read only the sheet {tables[0].title!r}, not "
            f"{', '.join(repr(sheet.title) for sheet in tables[1:])}. "
            "Choose with --read-option sheet=NAME."
        )
    return tables[0]


def _holds_table(sheet: Any) -> bool:
    sheet.reset_dimensions()
    rows = sheet.iter_rows(max_row=100, values_only=True)
    return sum(sum(cell is not None for cell in row) > 1 for row in rows) > 1


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, int) and len(digits := cell.number_format) > 1 and not digits.strip("0"):
        return str(value).zfill(len(digits))  # The sheet shows 007, so that is what was meant.
    if isinstance(value, float):
        # Past 15 digits Excel has rounded the number, which the exponent keeps plain to see.
        text = spell(value) if abs(value) < 1e15 else f"{value:.16e}"
        # A fourth decimal keeps 1.250 from reading as a thousand beside cells with decimal commas.
        return f"{text}0" if text[-4:-3] == "." else text
    return "" if value is None else spell(value)


def _batches(
    name: str, rows: Iterator[list[str]], settings: TableOptions, warnings: list[str]
) -> Iterator[pa.RecordBatch]:
    first = list(islice(rows, 100 + (settings.skip_rows or 0)))
    width = max((i + 1 for row in first for i, cell in enumerate(row) if cell), default=0)
    first = [(row + [""] * width)[:width] for row in first]
    at = find_header(first, settings)
    if at >= len(first):
        return
    if settings.skip_rows is None:
        note_titles(name, first[:at], warnings)
    names = column_names(name, first[at])
    if not first[at + 1 :]:
        yield from header_only(name, [names])
    rows = chain(first[at + 1 :], rows)
    while block := list(islice(rows, 20_000)):
        if stray := next((cell for row in block for cell in row[width:] if cell), None):
            raise LogError(
                f"{name}: {stray[:40]!r} stands to the right of the table's last column."
            )
        columns = zip(*((row + [""] * width)[:width] for row in block), strict=True)
        cells = [pa.array([cell or None for cell in column], pa.string()) for column in columns]
        yield pa.RecordBatch.from_arrays(cells, names)


FORMAT = Format(name="xlsx", detect=_detect, read=_read)
