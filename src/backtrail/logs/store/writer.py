"""Writing episode stores: all at once, or one finished file after another."""

import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.episodes import Episodes, EpisodeSource
from backtrail.episodes.blocks import BLOCK_BYTES, block_edges, episode_range, nbytes
from backtrail.logs.store.allowed import set_slots
from backtrail.logs.store.layout import (
    ACTION_TABLE,
    HEADER,
    TOTALS,
    Header,
    to_table,
)
from backtrail.logs.store.reader import Store, stored_header
from backtrail.spec import BacktrailError, LogError, OptionError, ReadOptions, suggest
from backtrail.storage import AnyPath, Location, StorageOptions, find_files
from backtrail.tables.details import pack_action_table

_PART = re.compile(r"part-(\d+)(-\w+)?\.parquet")
_BLOCKS_PER_PART = 16
_COMPRESSIONS = ("none", "snappy", "zstd", "gzip", "lz4", "brotli")


def in_blocks(episodes: Episodes, block_bytes: int = BLOCK_BYTES) -> Iterator[Episodes]:
    edges = block_edges(episodes, block_bytes).tolist()
    return (episode_range(episodes, start, stop) for start, stop in pairwise(edges))


def write_part(
    path: Path,
    blocks: Iterable[Episodes],
    header: Header,
    first_row: int = 0,
    compression: str | None = "snappy",
    temporary: bool = False,
) -> int:
    """One local file, with a row group for each block. Returns the number of episodes.

    No file is made if there are none. `first_row` counts the store's rows before this file.
    Only a `temporary` file holds the unused columns, since what users ignore may be private.
    """
    totals: Counter[str] = Counter()
    agents: set[str] = set()
    with ExitStack() as stack:
        writer = None
        for block in filter(len, blocks):
            kept = block if temporary else block.replace(unused={})
            table, header = to_table(kept, header, first_row + totals["rows"])
            if writer is None:
                writer = stack.enter_context(_open(path, table.schema, header, compression))
                if block.action_table:
                    packed = pack_action_table(block.action_table)
                    writer.add_key_value_metadata({ACTION_TABLE: packed})
            writer.write_table(table.cast(writer.schema), row_group_size=table.num_rows)
            totals.update(rows=block.rows, episodes=len(block), nbytes=nbytes(kept))
            agents.update(() if block.agent is None else np.unique(block.agent).tolist())
        if writer is not None:
            writer.add_key_value_metadata(
                {TOTALS: json.dumps({**totals, "agents": sorted(agents)})}
            )
    return totals["episodes"]


def _open(path: Path, schema: pa.Schema, header: Header, compression: str | None) -> Any:
    import pyarrow.parquet as pq

    members = [set_slots(role)[1] for role in ("allowed", "next_allowed")]
    return pq.ParquetWriter(
        path,
        schema.with_metadata({HEADER: header.dump()}),
        compression=compression or "none",
        # Looking for repeats among floats and hashes costs much and finds none.
        use_dictionary=[x.name for x in schema if x.type in (pa.string(), pa.int32())],
        column_encoding={
            f"{x}.list.element": "DELTA_BINARY_PACKED" for x in members if x in schema.names
        },
        write_statistics=[name for name in ("episode", "key", "time") if name in schema.names],
        write_page_checksum=True,
        write_batch_size=2**14,
    )


def write_store(path: AnyPath, source: EpisodeSource, header: Header) -> None:
    """A folder of files, or one file if the path ends in `.parquet`. It appears whole or not at all."""
    location, count = Location(path), len(source.block_rows)
    if not count:
        raise LogError(f"There are no rows to write to {location}.")
    check_writable(location)
    with location.errors("write"), location.uploading() as draft:
        if str(location).lower().endswith(".parquet"):
            write_part(draft, map(source.block, range(count)), header.replace(parts=1))
            return
        draft.mkdir()
        starts = range(0, count, _BLOCKS_PER_PART)
        header = header.replace(parts=len(starts))

        def write(start: int) -> None:
            blocks = map(source.block, range(start, min(start + _BLOCKS_PER_PART, count)))
            name = f"part-{start // _BLOCKS_PER_PART:05}.parquet"
            write_part(draft / name, blocks, header, sum(source.block_rows[:start]))
            # The disk takes this file now, while others are encoded, instead of all at the end.
            with (draft / name).open("r+b") as written:
                os.fsync(written.fileno())

        with ThreadPoolExecutor(min(pa.cpu_count() + 1, 4)) as pool:
            list(pool.map(write, starts))


def check_writable(path: AnyPath) -> None:
    """A store may replace nothing but an earlier store."""
    location = Location(path)
    names = location.entries()
    if names == []:
        return
    try:
        is_ours = all(map(_PART.fullmatch, names or ())) and all(
            map(stored_header, find_files(location)[:1])
        )
    except BacktrailError:
        is_ours = False
    if not is_ours:
        raise OptionError(
            f"{location} exists and is not an episode store. Choose another path, or delete it."
        )


class StoreWriter:
    """Adds files to a folder. Each is finished and opens by itself, so a kill loses none of them."""

    def __init__(
        self,
        path: AnyPath,
        options: ReadOptions | None = None,
        compression: str | None = "snappy",
        storage_options: StorageOptions = None,
        filesystem: Any = None,
    ) -> None:
        if (compression or "none") not in _COMPRESSIONS:
            hint = suggest(str(compression), _COMPRESSIONS)
            raise OptionError(f"There is no compression {compression!r}. {hint}")
        self.location = Location(path, storage_options, filesystem)
        self._options, self._compression = options or ReadOptions.parse({}), compression
        self._id, self._part, self._rows = uuid.uuid4().hex, 0, 0
        names = self.location.entries()
        # A kill may have left a hidden draft behind.
        parts = [_PART.fullmatch(name) for name in names or () if not name.startswith(".")]
        if names is None or not all(parts):
            raise OptionError(
                f"{self.location} exists and is not a folder of episodes. Choose another path."
            )
        if parts:
            self._continue(max(int(part[1]) for part in parts if part))

    def _continue(self, last_part: int) -> None:
        store = Store(find_files(self.location))
        self._id, self._part, self._rows = store.header.id, last_part + 1, sum(store.block_rows)

    def append(self, episodes: Episodes) -> None:
        """Write whole episodes as the next file."""
        if not len(episodes):
            return
        header = Header(id=self._id, spec=episodes.spec, options=self._options)
        # The random ending keeps two writers in one folder from taking the same name.
        target = self.location / f"part-{self._part:05}-{uuid.uuid4().hex[:8]}.parquet"
        episodes = episodes.replace(source=None, source_names=())
        with target.errors("write"), target.uploading() as draft:
            write_part(draft, in_blocks(episodes), header, self._rows, self._compression)
        self._part += 1
        self._rows += episodes.rows
