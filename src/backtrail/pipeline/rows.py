"""The project's copy of its logs: raw rows by period, so that each delivery is read only once.

A part is a Parquet file of the rows that one source holds for one period. Parts never change, and
count only once the catalogue lists them.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from backtrail.episodes import Column
from backtrail.episodes.hashing import Hashes, hash_text, mix
from backtrail.logs import read
from backtrail.pipeline.history import discard
from backtrail.pipeline.layout import RUNS, read_record, write_record
from backtrail.spec import LogError, ReadOptions
from backtrail.storage.atomic import write_atomically
from backtrail.tables.arrays import hash_values, spelled, to_numpy, whole
from backtrail.tables.format import KEY_HASH

PERIOD, KEY, WHEN = "backtrail_period", "backtrail_key", "__when"
"""Columns added to each row: its period, a hash of its episode key and agent, and its time."""

_CATALOGUE = "catalogue.json"

Marking = Callable[[pa.Table, ReadOptions], pa.Table]
Part = dict[str, Any]
"""`period`, `file` (below the folder of rows), `rows` and `source`."""


class RowStore:
    def __init__(self, project: Path, reading: Any, marked: Marking) -> None:
        """`reading` is what decides a row's period and key. If it has changed, all is read again.

        `marked` gives one period's new rows as they are to be stored.
        """
        self._marked = marked
        self.folder = rows_folder(project)
        stored = read_record(self.folder / _CATALOGUE) or {}
        stored = stored if stored.get("reading") == reading else {}
        self.reading, self.is_new = reading, not stored
        self.files: dict[str, list[Any]] = stored.get("files", {})
        """Each source file's size, time of change and digest, when it was last read."""
        self.roles: dict[str, Any] = stored.get("roles", {})
        """The format and episode key of the latest delivery."""
        self.served_roles: dict[str, Any] = stored.get("served_roles", {})
        self._parts = {(part["period"], part["source"]): part for part in stored.get("parts", ())}
        self._saved = self._record() if stored else None

    def parts(self, first: int, last: int) -> list[Part]:
        return [self._parts[key] for key in sorted(self._parts) if first <= key[0] <= last]

    def drop_damaged(self, first: int, last: int) -> list[Part]:
        """Forget these periods' damaged parts, and that their sources were ever read."""
        damaged = [
            part for part in self.parts(first, last) if not _is_whole(self.folder / part["file"])
        ]
        for part in damaged:
            del self._parts[part["period"], part["source"]]
            self.files.pop(source_of(part), None)
            _delete(self.folder / part["file"])
        return damaged

    def forget(self, source: str, oldest: int) -> None:
        """Unlist a source's rows from period `oldest` on."""
        for key, part in list(self._parts.items()):
            if part["period"] >= oldest and source_of(part) == source:
                del self._parts[key]

    def add(
        self,
        source: str,
        table: pa.Table,
        times: Column,
        periods: Column,
        roles: ReadOptions,
        oldest: int,
    ) -> Iterator[str]:
        """Store a file's rows from period `oldest` on, and say what the user should know.

        Rows that it delivered earlier yield to new ones of the same key and time, which covers a
        file that grows, is corrected, or is overwritten by the next export.
        """
        for period, rows in _by_period(source, table, times, periods, roles):
            if period < oldest:
                continue
            if (replaced := self._supersede(source, period, rows)) > rows.num_rows:
                yield (
                    f"{source} has changed: {rows.num_rows:,} rows replace the {replaced:,} that it "
                    f"had for the same times in period {period}."
                )
            self._write(period, source, self._marked(rows, roles))

    def put(
        self, source: str, table: pa.Table, times: Column, periods: Column, roles: ReadOptions
    ) -> None:
        """Store rows in place of all that this source gave for their periods."""
        for period, rows in _by_period(source, table, times, periods, roles):
            self._write(period, source, self._marked(rows, roles))

    def _supersede(self, source: str, period: int, new: pa.Table) -> int:
        """Keep those of a source's earlier rows that `new` does not stand for. Counts the others."""
        replaced, places = 0, _places(new)
        for part in self.parts(period, period):
            if source_of(part) == source:
                old = pq.read_table(self.folder / part["file"])
                kept = old.filter(~np.isin(_places(old), places))
                replaced += old.num_rows - kept.num_rows
                del self._parts[period, part["source"]]
                if kept.num_rows:
                    self._write(period, f"{source}\n{part['file']}", kept)
        return replaced

    def _write(self, period: int, source: str, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(table.combine_chunks(), sink)
        content = sink.getvalue().to_pybytes()
        file = f"{period}/{_digest(content)}.parquet"
        if not _is_whole(self.folder / file):
            write_atomically(self.folder / file, content)
        self.list_part({"period": period, "file": file, "rows": table.num_rows, "source": source})

    def list_part(self, part: Part) -> None:
        self._parts[part["period"], part["source"]] = part

    def save(self) -> None:
        if (record := self._record()) != self._saved:
            write_record(self.folder / _CATALOGUE, record)
            self._saved = record

    def _record(self) -> dict[str, Any]:
        return {
            "reading": self.reading,
            "roles": self.roles,
            "served_roles": self.served_roles,
            "files": dict(self.files),
            "parts": [self._parts[key] for key in sorted(self._parts)],
        }

    def tidy(self, oldest: int | None) -> None:
        """Delete the periods before `oldest`, and parts that were superseded or never listed."""
        if self._saved is None:  # The parts are another config's, which the user may yet restore.
            return
        if oldest is not None:
            self._parts = {key: part for key, part in self._parts.items() if key[0] >= oldest}
            self.save()
        listed = {self.folder / part["file"] for part in self._parts.values()}
        for path in set(self.folder.glob("*/*")) - listed:
            _delete(path)
        for folder in set(self.folder.glob("*/")) - {path.parent for path in listed}:
            folder.rmdir()


def rows_folder(project: Path) -> Path:
    return project / RUNS / "rows"


def source_of(part: Part) -> str:
    """Rows that a source's later delivery did not replace have a second line in their name."""
    return str(part["source"].partition("\n")[0])


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _is_whole(path: Path) -> bool:
    """A file is named by its digest. A folder is a store of played episodes."""
    try:
        return (
            bool(read(path).load().rows)
            if path.is_dir()
            else _digest(path.read_bytes()) == path.stem
        )
    except (FileNotFoundError, LogError):
        return False


def _delete(path: Path) -> None:
    if path.is_dir():
        discard(path)
    else:
        path.unlink(missing_ok=True)


def _by_period(
    source: str, table: pa.Table, times: Column, periods: Column, roles: ReadOptions
) -> Iterator[tuple[int, pa.Table]]:
    when = times.astype("M8[us]").view(np.int64)
    keyed = [name for name in roles.episode if name in table.column_names]
    agent = [roles.agent] if roles.agent in table.column_names else []
    keys = _hash_columns(table, [*keyed, *agent] if keyed else [])
    added = {PERIOD: periods, KEY: keys.view(np.int64), WHEN: when}
    if not keyed and KEY_HASH not in table.column_names:
        # A row must stay on its side of the split when its file grows or is sorted anew.
        added[KEY_HASH] = mix(mix(when, hash_text([source])), _occurrence(when))
    for name, values in added.items():
        table = table.append_column(name, pa.array(values))
    order = np.argsort(periods, kind="stable")
    found, starts = np.unique(periods[order], return_index=True)
    for period, rows in zip(found.tolist(), np.split(order, starts[1:]), strict=False):
        yield period, table.take(rows)


def _hash_columns(table: pa.Table, names: Sequence[Any]) -> Hashes:
    hashes = np.zeros(table.num_rows, np.uint64)
    for name in names:
        hashes = mix(hash_values(spelled(whole(table[name]))), hashes)
    return hashes


def _occurrence(values: Column) -> Column:
    """How many equal values come before each one."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def _places(table: pa.Table) -> Hashes:
    return mix(to_numpy(table[KEY]), to_numpy(table[WHEN]))
