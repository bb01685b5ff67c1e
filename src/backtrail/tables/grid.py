"""What CSV files and spreadsheets share: a grid of text, with a header somewhere near its top."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.spec import LogError
from backtrail.tables.arrays import UNTYPED, by_distinct, text_bytes, untyped_field, whole
from backtrail.tables.escaping import unescape
from backtrail.tables.numbers import is_marker, read_numbers
from backtrail.tables.options import TableOptions
from backtrail.tables.totals import total_rows

_PADDING = " \u00a0\u202f\ufeff\0"
_REPORT_BYTES = 2**25
"""Totals are looked for in tables up to this size, which are held whole for it."""


def find_header(
    name: str, rows: Sequence[Sequence[str]], options: TableOptions, warnings: list[str]
) -> int:
    """The first row that is about as full as any: titles and notes above it have few cells."""
    if options.skip_rows is not None:
        return options.skip_rows
    filled = [sum(1 for cell in row if cell.strip()) for row in rows[:100]]
    # A saved frame's index has values but no name.
    named = [n + (n > 1 and not row[0].strip()) for n, row in zip(filled, rows, strict=False)]
    usual = Counter(len(row) for row, n in zip(rows, filled, strict=False) if n > 1).most_common(1)
    fullest = min(max(filled, default=0), usual[0][0] if usual else 1)
    at = next((i for i, n in enumerate(named) if n and n >= 0.75 * fullest), len(rows))
    if titles := [cell for row in rows[:at] for cell in row if cell.strip()]:
        warnings.append(
            f"{name}: passed over the text above the header ({titles[0][:40]!r}). "
            "If that is wrong, give --read-option skip_rows=N."
        )
    return at


def column_names(name: str, header: Sequence[str]) -> list[str]:
    cells = _tidy(pa.array([cell.strip() for cell in header], pa.string())).to_pylist()
    names = [cell or f"Unnamed: {place}" for place, cell in enumerate(cells)]
    for repeated, count in Counter(names).most_common(1):
        if count > 1:
            raise LogError(
                f"{name}: {count} columns are named {repeated!r}. Rename one, or give "
                "--read-option skip_rows=N if that row is not the header."
            )
    return names


def header_only(name: str, header: Sequence[Sequence[str]]) -> Iterator[pa.Table]:
    """A table without rows. A file's only line may be no header at all, which is no error here."""
    for row in header:
        with suppress(LogError):
            names = column_names(name, row)
            yield pa.schema(map(untyped_field, names)).empty_table()


def tidy_rows(
    name: str,
    batches: Iterable[pa.RecordBatch],
    options: TableOptions,
    warnings: list[str],
    metadata: dict[bytes, bytes] = UNTYPED,
) -> Iterator[pa.Table]:
    """Trim cells, and leave out blank rows, repeats of the header and rows of totals."""
    held, size = list[pa.Table](), 0
    for batch in batches:
        schema = pa.schema(field.with_metadata(metadata) for field in batch.schema)
        table = _data_rows(pa.Table.from_arrays([*map(_tidy, batch.columns)], schema=schema))
        if not size and _starts_with_units(table):
            warnings.append(f"{name}: passed over the row of units below the header.")
            table = table.slice(1)
        if (size := size + table.nbytes) > _REPORT_BYTES and table.num_rows:
            yield from held
            held = []
        held.append(table)
    if not held:
        return
    table = pa.concat_tables(held)
    if not options.keep_totals and (totals := total_rows(table, is_whole=size <= _REPORT_BYTES)):
        label = next(filter(None, table.slice(totals[0], 1).to_pylist()[0].values()))
        warnings.append(
            f"{name}: left out {len(totals):,} row{'s' * (len(totals) > 1)} of totals, such as "
            f"{label[:40]!r}. If that is wrong, give --read-option keep_totals=true."
        )
        table = table.take(np.delete(np.arange(table.num_rows), totals))
    yield table


def _starts_with_units(table: pa.Table) -> bool:
    """Whether the first row has words above several columns of numbers, and no digit at all."""
    first = {column[0].as_py() for column in table.columns} if table.num_rows else set()
    if first == {None, "-"}:
        return True
    if any(re.search(r"\d", cell or "") for cell in first):
        return False
    tops = [whole(column.slice(0, 6)) for column in table.columns]
    units = [x[:1] for x in tops if len(x) > 3 and _are_bare_numbers(x[1:])]
    return sum(is_marker(unit)[0].as_py() is False for unit in units) > 1


def _are_bare_numbers(text: pa.Array) -> bool:
    found = read_numbers(text)
    return bool(np.isfinite(found.read(".")).all()) and not found.units()


def _data_rows(table: pa.Table) -> pa.Table:
    if all(column.null_count for column in table.columns):
        table = table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
    header = None
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not name.startswith("Unnamed: "):
            same = pc.equal(column, name).fill_null(False)
            header = same if header is None else pc.and_(header, same)
            if not pc.any(header).as_py():
                return table
    return table if header is None or table.num_columns < 2 else table.filter(pc.invert(header))


def _tidy(text: pa.Array) -> pa.Array:
    data, _ = text_bytes(text)
    if data.max(initial=0) >= 0x80:
        text = pc.utf8_trim(by_distinct(text, _composed), _PADDING)
    elif data.min(initial=0xFF) <= ord("'"):
        text = pc.ascii_trim(text, " \0")
    else:
        return text
    return unescape(pc.if_else(pc.equal(text, ""), None, text))


def _composed(distinct: pa.Array) -> pa.Array:
    """macOS stores an accent apart from its letter, which must not make another category."""
    return pa.array([unicodedata.normalize("NFC", x) for x in distinct.to_pylist()], pa.string())
