"""Excel workbooks. Cells become text, so that they mean what they would in a CSV file."""

import re
import warnings as python_warnings
import zipfile
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from backtrail.spec import BacktrailError, LogError, ReadOptions, spell, suggest
from backtrail.spec.limits import check_expansion
from backtrail.storage import LogFile
from backtrail.tables.format import Content, Format
from backtrail.tables.grid import column_names, find_header, header_only, tidy_rows
from backtrail.tables.options import TableOptions


def _detect(file: LogFile) -> bool:
    if file.head(4) == b"\xd0\xcf\x11\xe0":
        raise LogError(
            f"{file.name} is an old .xls workbook, or one with a password. Save it as .xlsx or CSV."
        )
    return file.head(4) == b"PK\x03\x04"


def _read(file: LogFile, options: ReadOptions) -> Content:
    settings, warnings = TableOptions.of(options), list[str]()
    rows = _rows(file, settings.sheet, options.action or ("action",), warnings)
    return Content(batches=_tables(file.name, rows, settings, warnings), warnings=warnings)


def _rows(
    file: LogFile, wanted: str | int | None, action: Sequence[str], warnings: list[str]
) -> Iterator[list[str]]:
    import openpyxl

    try:
        with zipfile.ZipFile(file.local()) as archive, file.local().open("rb") as stream:
            unpacked = sum(member.file_size for member in archive.infolist())
            check_expansion(file.name, unpacked, file.local().stat().st_size)
            with python_warnings.catch_warnings(action="ignore"):  # About styles, which we ignore.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheet = _sheet(file.name, book, wanted, action, warnings)
            sheet.reset_dimensions()
            rows = ([_text(cell) for cell in row] for row in sheet.iter_rows())
            yield from _unmerged(rows, archive.read(sheet._worksheet_path))
    except BacktrailError:
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise.
        raise LogError(f"{file.name} is not a readable workbook: {error}") from None


def _unmerged(rows: Iterator[list[str]], xml: bytes) -> Iterator[list[str]]:
    """A cell that is merged with those below it stands for each of them."""
    from openpyxl.utils import range_boundaries

    starts: dict[int, list[tuple[int, int]]] = {}
    for cells in re.findall(rb'mergeCell ref="(\w+:\w+)"', xml):
        left, top, _, bottom = range_boundaries(cells.decode())
        starts.setdefault(top, []).append((left - 1, bottom))
    del xml
    merged: dict[int, tuple[str, int]] = {}
    for number, row in enumerate(rows, 1):
        merged |= {x: (row[x], end) for x, end in starts.get(number, ()) if x < len(row)}
        for place, (text, end) in merged.items():
            if number <= end:
                row += [""] * (place + 1 - len(row))
                row[place] = text
        yield row


def _sheet(
    name: str, book: Any, wanted: str | int | None, action: Sequence[str], warnings: list[str]
) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted is not None:
        by_number = {str(number): sheet for number, sheet in enumerate(sheets.values(), 1)}
        if str(wanted) not in by_number | sheets:
            hint = suggest(str(wanted), sheets, "sheets")
            raise LogError(f"{name} has no sheet {wanted!r}. {hint}")
        return (by_number | sheets)[str(wanted)]
    visible = [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"]
    fit = {sheet: _likeness_to_a_log(sheet, action[0]) for sheet in visible}
    tables = sorted(filter(fit.get, visible), key=fit.__getitem__, reverse=True) or visible
    if len(tables) > 1:
        warnings.append(
            f"{name}: read only the sheet {tables[0].title!r}, not "
            f"{', '.join(repr(sheet.title) for sheet in tables[1:])}. "
            "Choose with --read-option sheet=NAME."
        )
    return tables[0]


def _likeness_to_a_log(sheet: Any, action: str) -> int:
    """0 without a table. A log has numbers, which notes seldom do, and a column for the action."""
    sheet.reset_dimensions()
    cells = (
        [x for x in row if x is not None] for row in sheet.iter_rows(max_row=100, values_only=True)
    )
    if len(rows := [row for row in cells if len(row) > 1]) < 2:
        return 0
    header = {str(cell).strip().casefold() for cell in max(rows, key=len)}
    has_numbers = any(isinstance(cell, int | float) for row in rows for cell in row)
    return 1 + has_numbers + 2 * (action.casefold() in header)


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


def _tables(
    name: str, rows: Iterator[list[str]], settings: TableOptions, warnings: list[str]
) -> Iterator[pa.Table]:
    first = list(islice(rows, 100 + (settings.skip_rows or 0)))
    width = max((i + 1 for row in first for i, cell in enumerate(row) if cell), default=0)
    first = [(row + [""] * width)[:width] for row in first]
    at = find_header(name, first, settings, warnings)
    if not first[at + 1 :]:
        return header_only(name, first[at:])
    batches = _batches(name, chain(first[at + 1 :], rows), column_names(name, first[at]), warnings)
    return tidy_rows(name, batches, settings, warnings)


def _batches(
    name: str, rows: Iterator[list[str]], names: list[str], warnings: list[str]
) -> Iterator[pa.RecordBatch]:
    width = len(names)
    while block := list(islice(rows, 20_000)):
        if stray := next((cell for row in block for cell in row[width:] if cell), None):
            raise LogError(
                f"{name}: {stray[:40]!r} stands to the right of the table's last column."
            )
        columns = zip(*((row + [""] * width)[:width] for row in block), strict=True)
        cells = [pa.array([cell or None for cell in column], pa.string()) for column in columns]
        warnings += [
            f"{name}: column {title!r} has real dates only up to a month's 12th, and text for the "
            "rest. Excel has probably swapped day and month in those: import it again as text."
            for title, column in zip(names, cells, strict=True)
            if _is_half_swapped(column)
        ]
        yield pa.RecordBatch.from_arrays(cells, names)


def _is_half_swapped(cells: pa.Array) -> bool:
    early, late, text = (
        pc.any(pc.match_substring_regex(cells, pattern)).as_py()
        for pattern in (
            r"^\d{4}-\d\d-(0|1[0-2])",
            r"^\d{4}-\d\d-(1[3-9]|[23])",
            r"^\d\d?[-/.]\d\d?[-/.]\d\d",
        )
    )
    return bool(early and text and not late)


FORMAT = Format(name="xlsx", detect=_detect, read=_read)
