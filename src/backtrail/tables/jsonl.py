"""JSON Lines with one object per decision, or one JSON array of such objects."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.spec import LogError, ReadOptions
from backtrail.spec.limits import MAX_NESTING
from backtrail.storage import LogFile
from backtrail.tables.arrays import from_records
from backtrail.tables.encodings import find_encoding, head_text, text_blocks
from backtrail.tables.format import Content, Format
from backtrail.tables.options import TableOptions

_GAP = r"(?:[\s,]|(?:```|#|//)[^\n]*+)*+"
"""Between objects there may be comments, and the fence of a block of code."""
_START = re.compile(_GAP + r'(\[\s*)?\{\s*["}]')
_STRING = r'"(?:[^"\\\n]++|\\.)*+"'


def parse_objects(text: bytes) -> pa.Table | None:
    """Lines of JSON objects as a table, or None where Arrow's quick parser cannot take them."""
    from pyarrow import json as arrow_json

    if _depth(text) > MAX_NESTING:
        return None
    reading = arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    try:
        table = arrow_json.read_json(pa.BufferReader(text), reading)
        as_text = pa.schema(map(_without_times, table.schema))
        if as_text != table.schema:
            parsing = arrow_json.ParseOptions(explicit_schema=as_text)
            table = arrow_json.read_json(pa.BufferReader(text), reading, parsing)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    return table


def _without_times(field: pa.Field) -> pa.Field:
    """Arrow turns text that looks like a time into one, which loses its spelling and its zone."""
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct(map(_without_times, field.type)))
    if pa.types.is_list(field.type):
        return field.with_type(pa.list_(_without_times(field.type.value_field)))
    return field.with_type(pa.string()) if pa.types.is_timestamp(field.type) else field


def _depth(text: bytes) -> int:
    """At least how deep brackets nest: those within strings count too."""
    folded = np.frombuffer(text, np.uint8) | 0x20  # Square brackets become curly ones.
    brackets = folded[(folded == ord("{")) | (folded == ord("}"))]
    return int(np.cumsum(np.where(brackets == ord("{"), 1, -1)).max(initial=0))


def _read(file: LogFile, options: ReadOptions) -> Content:
    warnings: list[str] = []
    encoding = TableOptions.of(options).encoding or find_encoding(file, warnings)
    return Content(batches=_batches(file, encoding), warnings=warnings)


def _batches(file: LogFile, encoding: str) -> Iterator[pa.Table]:
    line, blocks = 1, text_blocks(file, encoding)
    is_array = head_text(file).lstrip().startswith("[")
    for block in ["".join(text_blocks(file, encoding, longest=-1))] if is_array else blocks:
        text = unicodedata.normalize("NFC", block)
        table = None if is_array else parse_objects(text.encode())
        yield _parse_slowly(file, text, line) if table is None else table
        line += text.count("\n")


def _parse_slowly(file: LogFile, text: str, line: int) -> pa.Table:
    """Python's parser takes columns of mixed types, and says where a fault is."""
    if _depth(re.sub(_STRING, "", text).encode()) > MAX_NESTING:
        raise LogError(f"{file.name}: values are nested more than {MAX_NESTING} levels deep.")
    if re.search(r",\s*[]}]", text):  # People leave a comma after the last item.
        text = re.sub(rf"({_STRING})|,(?=\s*[]}}])", r"\1", text)
    decoder, gap = json.JSONDecoder(strict=False), re.compile(_GAP)
    records: list[Any] = []
    at = 0
    try:
        while (space := gap.match(text, at)) and space.end() < len(text):
            at = space.end()
            value, end = decoder.raw_decode(text, at)
            found = value if isinstance(value, list) else [value]
            if not all(isinstance(record, dict) for record in found):
                raise ValueError("each row must be an object, in curly brackets")
            records += found
            at = end
    except (ValueError, RecursionError) as error:
        line += text.count("\n", 0, at if text[at] == "{" else getattr(error, "pos", at))
        raise LogError(
            f"{file.name}, line {line:,}: not valid JSON ({getattr(error, 'msg', error)}). "
            "The file is damaged or cut off."
        ) from None
    try:
        return from_records(records)
    except LogError as error:
        raise LogError(f"{file.name}: {error}") from None


FORMAT = Format(name="jsonl", detect=lambda file: bool(_START.match(head_text(file))), read=_read)
