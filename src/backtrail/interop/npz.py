"""NumPy's `.npz` archives: each array is a column, with a row for each decision."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.interop.decoding.damage import Unreadable, parsing
from backtrail.spec import ReadOptions
from backtrail.storage import LogFile
from backtrail.tables.arrays import from_ndarray
from backtrail.tables.format import Content, Format

_HEADER_SIZE = 2**10
_ACTIONS = ("action", "actions")


def _detect(file: LogFile) -> bool:
    """A zip archive starts with the name of its first member."""
    head = file.head(_HEADER_SIZE)
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\x03\x04") and name.endswith(b".npy")


def _read(file: LogFile, options: ReadOptions) -> Content:
    def tables() -> Iterator[pa.Table]:
        with parsing(file.name, "an .npz archive"):
            arrays, unread = _arrays(file)
            columns = _columns(arrays, options, content)
            table = pa.table({name: from_ndarray(values) for name, values in columns.items()})
        if left_out := [*unread, *(name for name in arrays if name not in columns)]:
            content.warnings.append(
                f"{file.name}: left out, since they are no arrays of numbers or text with a row for "
                f"each decision: {', '.join(left_out)}."
            )
        yield table

    content = Content(batches=tables())
    return content


def _arrays(file: LogFile) -> tuple[dict[str, Any], list[str]]:
    """Those that load, and the names of those that are pickled, which could run code."""
    arrays: dict[str, Any] = {}
    pickled = []
    with np.load(file.local(), allow_pickle=False) as archive:
        for name in archive.files:
            try:
                values = archive[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                pickled.append(name)
                continue
            native = str if values.dtype.kind == "S" else values.dtype.newbyteorder("=")
            values = values.astype(native, copy=False)
            fields = values.dtype.names or ()
            arrays |= {field: values[field] for field in fields} or {name: values}
    return arrays, pickled


def _columns(arrays: dict[str, Any], options: ReadOptions, content: Content) -> dict[str, Any]:
    lengths = {name: len(values) for name, values in arrays.items() if values.ndim}
    if not lengths:
        raise Unreadable("it holds no arrays of numbers or text. Pickled objects are not read.")
    of_actions = [lengths[name] for name in (*options.action, *_ACTIONS) if name in lengths]
    rows = Counter(of_actions or lengths.values()).most_common(1)[0][0]
    columns = {}
    for name, length in lengths.items():
        if length == rows:
            columns[name] = arrays[name]
        elif length == rows + 1 and name.startswith(("obs", "state", *options.features)):
            # One episode, with its final observation.
            columns |= {name: arrays[name][:-1], f"next_{name}": arrays[name][1:]}
            columns["episode"] = np.zeros(rows, int)
        elif length > rows and name not in options.ignore:
            raise Unreadable(f"{name!r} has {length:,} rows, but there are {rows:,} decisions.")
    if "episode_starts" in columns:  # Stable-Baselines marks first steps, and no last ones.
        columns["episode"] = np.cumsum(columns["episode_starts"].reshape(rows) != 0)
        content.roles = {"ignore": ("episode_starts",)}
    if "episode" in columns and "episode" not in arrays:
        content.roles = {**content.roles, "episode": ("episode",), "episode_per_file": True}
    return columns


FORMAT = Format(name="npz", detect=_detect, read=_read)
