"""Opening an episode store, which needs no sorting: only its files' footers are read."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.episodes import ActionTable, Episodes, extend_actions, with_actions
from backtrail.logs.store.layout import (
    ACTION_TABLE,
    HEADER,
    TOTALS,
    Header,
    from_table,
    needed_columns,
)
from backtrail.spec import Actions, BacktrailError, ContinuousActions, LogError, LogSpec
from backtrail.storage import LogFile
from backtrail.tables.details import unpack_action_table
from backtrail.tables.parquet import is_parquet, open_parquet

_ALWAYS_OPTIONAL = (
    "next/",
    "next_allowed",
    "__next_allowed",
    "__has_next",
    "trainable",
    "__is_start",
)


@dataclass
class _Part:
    file: LogFile
    header: Header
    block_rows: list[int]
    totals: dict[str, Any] = field(default_factory=dict)


class Store:
    """The files of one store. Those of a recording may differ in labels and bounds, which merge."""

    def __init__(self, files: Sequence[LogFile], keep_alive: object = None) -> None:
        self._keep_alive = keep_alive
        headers: dict[bytes, Header] = {}
        self._parts = [_open(file, headers) for file in files]
        distinct = list(headers.values())
        self.header = distinct[0]
        self.is_one = all(_alike(self.header, other) for other in distinct)
        """False if the files are of several stores, or differ in their columns."""
        self.spec = reduce(_merged, (x.spec for x in distinct)) if self.is_one else self.header.spec
        table = stored_action_table(files[0])
        self.action_table = table and table.describing(getattr(self.spec.actions, "labels", ()))
        self.has_next = any(header.has_next for header in distinct)
        self._blocks = [(part, i) for part in self._parts for i in range(len(part.block_rows))]
        self.block_rows = [rows for part in self._parts for rows in part.block_rows]
        self.episodes = sum(int(part.totals["episodes"]) for part in self._parts)
        self.nbytes = sum(int(part.totals["nbytes"]) for part in self._parts)
        self.agents = tuple(sorted({x for part in self._parts for x in part.totals["agents"]}))

    def __getstate__(self) -> dict[str, Any]:
        # A copy in another process borrows the files, and must not delete them.
        return self.__dict__ | {"_keep_alive": None}

    @property
    def warnings(self) -> list[str]:
        if len(self._parts) >= (self.header.parts or 0):
            return []
        return [
            f"Only {len(self._parts):,} of the store's {self.header.parts:,} files were found, so "
            "episodes are missing."
        ]

    def block(self, index: int) -> Episodes:
        part, group = self._blocks[index]
        try:
            with open_parquet(part.file) as parquet:
                table = parquet.read_row_group(
                    group, needed_columns(part.header), use_threads=False
                )
            episodes = from_table(table, part.header, self.spec.features)
            if (
                episodes.spec.actions.kind == "discrete"
                and not 0
                <= episodes.action.min()
                <= episodes.action.max()
                < episodes.spec.actions.size
            ):
                raise ValueError("an action is not among its labels")
        except (BacktrailError, MemoryError):
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
            raise LogError(f"{part.file.name} is cut off or damaged: {error}") from None
        episodes = with_actions(episodes, self.spec.actions)
        return episodes.replace(spec=self.spec, action_table=self.action_table)


def stored_header(file: LogFile) -> bytes | None:
    """The header of a store's file. A copy that another tool has rewritten has none of its totals."""
    if not is_parquet(file):
        return None
    with open_parquet(file) as parquet:
        stored = parquet.metadata.metadata or {}
    return stored.get(HEADER) if TOTALS in stored else None


def stored_action_table(file: LogFile) -> ActionTable | None:
    with open_parquet(file) as parquet:
        packed = (parquet.metadata.metadata or {}).get(ACTION_TABLE)
    try:
        return unpack_action_table(packed) if packed else None
    except pa.ArrowInvalid as error:
        raise LogError(f"{file.name} is damaged: {error}.") from None


def _open(file: LogFile, headers: dict[bytes, Header]) -> _Part:
    with open_parquet(file) as parquet:
        footer = parquet.metadata
        stored = footer.metadata or {}
        if HEADER not in stored:
            raise LogError(f"{file.name} is not part of an episode store.")
        if stored[HEADER] not in headers:
            headers[stored[HEADER]] = Header.load(stored[HEADER], file.name)
        try:
            totals = json.loads(stored[TOTALS])
            totals = {x: int(totals[x]) for x in ("episodes", "nbytes")} | {
                "agents": [*map(str, totals["agents"])]
            }
        except (LookupError, ValueError, TypeError):
            raise LogError(f"{file.name}: the store's description is damaged.") from None
        rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
    return _Part(file, headers[stored[HEADER]], rows, totals)


def _alike(first: Header, second: Header) -> bool:
    def outline(header: Header) -> tuple[Any, ...]:
        slots = {slot for slot in header.columns if not slot.startswith(_ALWAYS_OPTIONAL)}
        features = [(f.name, f.kind, f.shape) for f in header.spec.features]
        actions = header.spec.actions
        size = None if actions.kind == "discrete" else actions.size
        return header.id, header.minimise, slots, features, actions.kind, size

    return outline(first) == outline(second)


def _merged(first: LogSpec, second: LogSpec) -> LogSpec:
    features = tuple(
        ours.model_copy(
            update={"categories": (*dict.fromkeys(ours.categories + theirs.categories),)}
        )
        for ours, theirs in zip(first.features, second.features, strict=True)
    )
    return LogSpec(features=features, actions=_merged_actions(first.actions, second.actions))


def _merged_actions(first: Actions, second: Actions) -> Any:
    if first.kind == "composite" and second.kind == "composite":
        return first.model_copy(
            update={"spaces": (*map(_merged_actions, first.spaces, second.spaces),)}
        )
    if isinstance(first, ContinuousActions) and isinstance(second, ContinuousActions):
        low, high = np.minimum(first.low, second.low), np.maximum(first.high, second.high)
        return first.model_copy(update={"low": (*low.tolist(),), "high": (*high.tolist(),)})
    return extend_actions(first, second)
