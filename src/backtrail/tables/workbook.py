"""Flat batches to an xlsx workbook of one sheet."""

import io
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from backtrail.spec import OptionError

_MAX_ROWS = 1_048_575
_MAX_COLUMNS = 16_384
_MAX_TEXT = 32_767
_MAX_EXACT = 10**15
"""A spreadsheet keeps fifteen digits, so longer whole numbers are written as text."""
_NOT_XML = r"[\x00-\x08\x0b\x0c\x0e-\x1f]"


def write_workbook(batches: Iterable[pa.RecordBatch], sink: Any, name: str) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("decisions")
    rows, content = 0, io.BytesIO()
    try:
        for position, batch in enumerate(batches):
            if rows + batch.num_rows > _MAX_ROWS or batch.num_columns > _MAX_COLUMNS:
                raise OptionError(
                    f"{name}: a sheet holds at most {_MAX_ROWS:,} rows of {_MAX_COLUMNS:,} columns. "
                    "Write CSV or Parquet instead."
                )
            names = batch.schema.names
            if not position:
                sheet.append(_cells(sheet, pa.array(names, pa.large_string()), f"{name}: header"))
            columns = [
                _cells(sheet, column, f"{name}: column {title!r}", rows)
                for title, column in zip(names, batch.columns, strict=True)
            ]
            for row in zip(*columns, strict=True):
                sheet.append(row)
            rows += batch.num_rows
    finally:
        # Saving is also how openpyxl removes its temporary file.
        book.save(content)
    sink.write(content.getbuffer())


def _cells(sheet: Any, column: pa.Array, where: str, rows_before: int = 0) -> list[Any]:
    def typed(text: str, kind: str) -> Any:
        # Left to itself, openpyxl takes "=..." for a formula and rounds numbers to 16 digits.
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = kind
        return cell

    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us"), safe=False)
    elif pa.types.is_large_string(column.type):
        too_long = pc.greater(pc.utf8_length(column), _MAX_TEXT)
        row = pc.index(pc.or_(too_long, pc.match_substring_regex(column, _NOT_XML)), True).as_py()
        if row >= 0:
            raise OptionError(
                f"{where}, row {rows_before + row + 1}: xlsx cannot hold control characters, or more "
                f"than {_MAX_TEXT:,} characters in a cell. Write CSV or Parquet instead."
            )
        return [text and typed(text, "s") for text in column.to_pylist()]
    elif pa.types.is_floating(column.type):
        texts = column.cast(pa.string()).to_pylist()
        return [text and typed(text, "s" if text.endswith("inf") else "n") for text in texts]
    values: list[Any] = column.to_pylist()
    if pa.types.is_integer(column.type):
        return [str(value) if value and abs(value) >= _MAX_EXACT else value for value in values]
    return values
