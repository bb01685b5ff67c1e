"""RLlib's old-stack JSON: one SampleBatch or MultiAgentBatch per line.

A line is not an episode. It may hold several, and an episode may go on in later lines and files.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from backtrail.interop.decoding import rllib, trees
from backtrail.interop.decoding.damage import Unreadable, parsing
from backtrail.interop.decoding.episodic import named_columns
from backtrail.interop.decoding.packed import inflate, is_packed, unpickle_all
from backtrail.interop.decoding.pickles import unpickle
from backtrail.spec import LogError, ReadOptions
from backtrail.spec.limits import MAX_CELL_BYTES
from backtrail.storage import LogFile
from backtrail.tables.format import Content, Format

_WHAT = "an RLlib batch"
_TYPE = re.compile(rb'"type"\s*:\s*"(SampleBatch|MultiAgentBatch)"')
_BOM = b"\xef\xbb\xbf"
_DEFAULT_POLICY = "default_policy"
_GROUP_BYTES = 2**22


class _Line(NamedTuple):
    """One policy's batch, and the number of the line that holds it."""

    number: int
    columns: dict[str, Any]


def _detect(file: LogFile) -> bool:
    head = file.head().removeprefix(_BOM).lstrip()
    if not head.startswith(b"{"):
        return False
    if b"\n" not in head and not _TYPE.search(head):
        with file.open() as stream:
            head = stream.readline(MAX_CELL_BYTES)
    return bool(_TYPE.search(head.partition(b"\n")[0]))


def _read(file: LogFile, options: ReadOptions) -> Content:
    policy = options.read_option.get("policy")

    def tables() -> Iterator[pa.Table]:
        for group in _groups(file, named_columns(options), policy):
            table = _table(group, file.name, content.shapes)
            content.roles = {**content.roles, **rllib.roles_for(table.column_names, options)}
            rllib.learn_from(table, content, options)
            yield table

    content = Content(batches=tables())
    return content


def _groups(file: LogFile, named: set[str], policy: str | None) -> Iterator[list[_Line]]:
    """Runs of batches with the same columns, so that short lines are decoded together."""
    group: list[_Line] = []
    layouts: dict[str, object] = {}
    size = 0
    with file.open() as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_CELL_BYTES), b""), 1):
            if line.isspace():
                continue
            with parsing(f"{file.name}, line {number}", _WHAT):
                if len(line) == MAX_CELL_BYTES:
                    raise Unreadable(f"it is longer than the limit of {MAX_CELL_BYTES:,} bytes.")
                batches = _policy_batches(json.loads(line))
                if policy is None:
                    _check_alike(batches, layouts)
                else:
                    batches = {name: batches[name] for name in batches.keys() & {policy}}
                found = [_wanted(batch, named) for batch in batches.values()]
            for columns in filter(None, found):
                if group and (size > _GROUP_BYTES or columns.keys() != group[0].columns.keys()):
                    yield group
                    group, size = [], 0
                group.append(_Line(number, columns))
            size += len(line)
    if group:
        yield group


def _policy_batches(line: dict[str, Any]) -> dict[str, dict[str, Any]]:
    kind = line.pop("type", "SampleBatch")
    if kind == "SampleBatch":
        return {_DEFAULT_POLICY: line}
    if kind != "MultiAgentBatch":
        raise Unreadable(f"its type is {str(kind)[:40]!r}, not SampleBatch or MultiAgentBatch.")
    batches = {}
    for policy, batch in line["policy_batches"].items():
        # Agents' names are not stored. Without their numbers either, the policy stands in.
        is_agent = "agent_index" not in batch and policy != _DEFAULT_POLICY
        batches[policy] = {"agent_id" if is_agent else "policy_id": policy} | batch
    return batches


def _check_alike(batches: dict[str, dict[str, Any]], layouts: dict[str, object]) -> None:
    """One log has one shape of observation and action. `layouts` gains each new policy's."""
    for policy, batch in batches.items():
        if policy not in layouts and policy != _DEFAULT_POLICY and batch.get("obs"):
            columns = [_column([batch[name]])[0] for name in ("obs", "actions") if name in batch]
            layouts[policy] = [leaf.shape[1:] for leaf in trees.leaves(tuple(columns))]
            if any(layout != layouts[policy] for layout in layouts.values()):
                raise Unreadable(
                    f"the policies {', '.join(layouts)} have observations or actions of different "
                    f"shapes. Read one at a time, as with --read-option policy={policy}."
                )


def _wanted(batch: dict[str, Any], named: set[str]) -> dict[str, Any]:
    if not any(value for value in batch.values() if is_packed(value) or not isinstance(value, str)):
        return {}
    if "obs" in batch:
        wanted = named | rllib.STEP_COLUMNS
        return {name: column for name, column in batch.items() if name in wanted}
    unwanted = (rllib.BOOKKEEPING | {"policy_id"}) - named
    return {name: column for name, column in batch.items() if name not in unwanted}


def _table(group: list[_Line], name: str, shapes: trees.Shapes) -> pa.Table:
    where = f"{name}, line {group[0].number}"
    try:
        columns, lengths = {}, {}
        policies = [key for key, cell in group[0].columns.items() if _is_policy(key, cell)]
        for key in group[0].columns:
            if key not in policies:
                with parsing(f"{where}, column {key!r}", _WHAT):
                    columns[key], lengths[key] = _column([batch.columns[key] for batch in group])
        with parsing(where, _WHAT):
            rows = next(iter(lengths.values()))
            if any(other != rows for other in lengths.values()):
                counts = ", ".join(f"{key} {sum(found):,}" for key, found in lengths.items())
                raise Unreadable(f"its columns differ in their number of rows: {counts}.")
            for key in policies:
                columns[key] = np.repeat([batch.columns[key] for batch in group], rows)
            return trees.to_table(columns, shapes)
    except LogError:
        if len(group) > 1:
            # Going through the lines one by one finds the one to name.
            for batch in group:
                _table([batch], name, shapes)
        raise


def _is_policy(key: str, cell: Any) -> bool:
    return key in ("policy_id", "agent_id") and isinstance(cell, str) and not is_packed(cell)


def _column(cells: list[Any]) -> tuple[trees.Tree, list[int]]:
    """One column of several batches, joined, and the number of rows in each batch."""
    if all(isinstance(cell, list) for cell in cells):
        return trees.stack(list(chain.from_iterable(cells))), list(map(len, cells))
    if all(map(is_packed, cells)):
        pickles = list(map(inflate, cells))
        first = unpickle(pickles[0])
        if isinstance(first, np.ndarray) and len(first) < 100 and len(set(map(len, pickles))) == 1:
            stacked = unpickle_all(pickles)
            return stacked.reshape(-1, *first.shape[1:]), [len(first)] * len(cells)
        values = [first, *map(unpickle, pickles[1:])]
    else:
        values = [unpickle(inflate(cell)) if is_packed(cell) else cell for cell in cells]
    parts = list(map(trees.as_tree, values))
    return trees.concatenate(parts), list(map(trees.count_rows, parts))


FORMAT = Format(name="rllib-json", detect=_detect, read=_read)
