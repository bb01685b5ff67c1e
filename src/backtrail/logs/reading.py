"""From a source and a request to `Logs`: by opening a store, or through every stage of `ingest`."""

import os
import shutil
import tempfile
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.episodes import ActionTable, Episodes
from backtrail.episodes.blocks import BLOCK_BYTES
from backtrail.logs import ingest
from backtrail.logs.blocks import Held
from backtrail.logs.formats.store import as_content
from backtrail.logs.ingest import Facts, Input, Listing, Request, Survey
from backtrail.logs.ingest.inputs import is_location
from backtrail.logs.ingest.roles import alternative, check_columns, flag
from backtrail.logs.ingest.spill import Partitions, Spool
from backtrail.logs.ingest.time_units import as_moment
from backtrail.logs.log import Logs
from backtrail.logs.memory import memory_budget
from backtrail.logs.store import Header, Store, write_part
from backtrail.logs.store.layout import to_table
from backtrail.logs.store.writer import in_blocks
from backtrail.spec import LogError, LogSpec, OptionError, ReadOptions, spell, warn
from backtrail.storage import LogFile
from backtrail.tables.format import Content

Memory = str | int | None

_HELD_SHARE, _PART_SHARE = 4, 10
"""Of the memory budget, the rows may take one in so many: if held whole, and as one part of many."""
_ROWS_BEFORE_CHECK = 200_000
_SAME_FOR_ANY_STORE = ("format", "storage_option", "read_option", "query")


def read_for(
    source: Any,
    remembered: ReadOptions,
    spec: LogSpec,
    given: ReadOptions | None = None,
    memory: Memory = None,
    filesystem: Any = None,
    **actions: Any,
) -> Logs:
    """Read logs as a policy's own were read, as far as they fit. See `request_for`."""
    return read_request(source, request_for(remembered, spec, given, filesystem, **actions), memory)


def request_for(
    remembered: ReadOptions,
    spec: LogSpec,
    given: ReadOptions | None = None,
    filesystem: Any = None,
    known_actions: ActionTable | None = None,
    action_table: Any = None,
) -> Request:
    """`given` options come first. `action_table` is newer than the policy's `known_actions`."""
    request = make_request(spec=spec, filesystem=filesystem, action_table=action_table)
    options = (given or request.options).replace(**request.options.given())
    return replace(request, options=options, remembered=remembered, known_actions=known_actions)


def make_request(now: datetime | np.datetime64 | None = None, **arguments: Any) -> Request:
    """The keyword arguments of `read`, less `memory`, checked."""
    own = ("spec", "filesystem", "observation_space", "action_space")
    objects = {name: arguments.pop(name, None) for name in own}
    for plural in ("storage_options", "read_options"):
        if plural in arguments:
            arguments[plural.removesuffix("s")] = arguments.pop(plural)
    options = {name: value for name, value in arguments.items() if value is not None}
    rewards = options.get("rewards", ())
    if not is_location(rewards):
        if not isinstance(rewards, list | tuple) or rewards:
            objects["outcomes"], options["rewards"] = rewards, "the table of outcomes"
    elif not isinstance(rewards, str):
        paths = rewards if isinstance(rewards, list | tuple) else [rewards]
        options["rewards"] = [str(path) for path in paths]
    if (actions := options.pop("action_table", None)) is not None:
        is_path = isinstance(actions, str | os.PathLike)
        objects["action_table"] = None if is_path else actions
        options["action_table"] = str(actions) if is_path else "the action table"
    moment = None if now is None else as_moment(now)
    return Request(options=ReadOptions.parse(options), now=moment, **objects)


def read_request(source: Any, request: Request, memory: Memory = None) -> Logs:
    budget = memory_budget(memory)
    parts = source if isinstance(source, list | tuple) else [source]
    if parts and all(map(_holds_episodes, parts)):
        return _read_logs([*map(_as_logs, parts)], request, budget)
    listing = ingest.list_inputs(source, request, budget)
    if {input.format for input in listing.inputs} != {"store"}:
        return _announced(_read_rows(listing, request, budget))
    store = Store([input.file for input in listing.inputs if input.file])
    changes = changes_asked(request, store.header.options, store.header.stated, store.action_table)
    if store.is_one and changes is None:
        return _announced(open_store(store, budget, listing.warnings))
    return _read_again(listing, changes, store.header, budget)


def _holds_episodes(source: Any) -> bool:
    """Rollouts and collected batches have a method that gives their logs."""
    return isinstance(source, Episodes | Logs) or callable(getattr(type(source), "logs", None))


def _as_logs(source: Any) -> Logs:
    if isinstance(source, Episodes):
        return Logs.from_episodes(source)
    return source if isinstance(source, Logs) else source.logs()


def _read_logs(every: list[Logs], request: Request, budget: int) -> Logs:
    changes = changes_asked(request, every[0].options, every[0].stated, every[0].action_table)
    if len(every) == 1 and changes is None:
        return every[0]
    inputs = []
    for number, logs in enumerate(every):
        name = f"logs {number + 1}" if every[1:] else "the logs"
        inputs.append(Input(number, name, "store", partial(_content, logs, name)))
    return _read_again(Listing(inputs), changes, every[0].header(), budget)


def open_store(store: Store, budget: int, warnings: Iterable[str] = ()) -> Logs:
    """In memory if it fits in the budget, and else streamed."""
    header = store.header
    options = header.options.replace(minimise=True) if header.minimise else header.options
    logs = Logs(store, options, "store", [*warnings, *store.warnings], header.ends, header.stated)
    return (
        replace(logs, _blocks=Held(logs.load())) if store.nbytes * _HELD_SHARE <= budget else logs
    )


def _announced(logs: Logs) -> Logs:
    for warning in logs.warnings:
        warn(warning)
    return logs


def changes_asked(
    request: Request,
    applied: ReadOptions,
    stated: Mapping[str, Any],
    table: ActionTable | None = None,
) -> Request | None:
    """What is asked of logs that have been read before, beyond what was applied to them then."""
    asked = _still_applies(request.remembered, applied) | request.options.given()
    for name, value in stated.items():
        if spell(asked.pop(name, value)) != spell(value):
            raise OptionError(
                f"These episodes were read with {flag(name)} {spell(value)}. To change that, read "
                "the original logs again."
            )
    new = {
        k: v for k, v in asked.items() if k not in _SAME_FOR_ANY_STORE and v != getattr(applied, k)
    }
    known = request.known_actions
    is_described = known is None or (table is not None and table.features == known.features)
    if (
        not new
        and is_described
        and request.observation_space is None
        and request.action_space is None
    ):
        return None
    return replace(request, options=ReadOptions.parse(new), remembered=None)


def _still_applies(remembered: ReadOptions | None, applied: ReadOptions) -> dict[str, Any]:
    """A policy's options that name no column, and that say what its return is."""
    if remembered is None:
        return {}
    options = {
        "gamma_per": remembered.gamma_per if applied.time else None,
        "action_cost": None if applied.cost or applied.action_cost else remembered.action_cost,
        "minimise": remembered.minimise,
    }
    return {name: value for name, value in options.items() if value}


def _content(logs: Logs, name: str, _: ReadOptions) -> Content:
    if not logs.rows:
        raise LogError(f"There are no rows in {name}.")
    _, header = to_table(logs.block(0), logs.header())
    tables = (to_table(block, header)[0] for block in logs.blocks())
    return as_content(tables, header, logs.action_table, name)


def _read_again(listing: Listing, changes: Request | None, before: Header, budget: int) -> Logs:
    """The result keeps the names of the original roles, which are those that users' rows have."""
    changes = changes or Request(options=ReadOptions.parse({}))
    action_name = next(iter(before.options.action), None)
    logs = _read_rows(listing, replace(changes, action_name=action_name), budget)
    of_one_log = {*logs.stated, "action_table"}
    changed = {k: v for k, v in changes.options.given().items() if k not in of_one_log}
    kept = {k: v for k, v in before.options.given().items() if alternative(k) not in changed}
    if changed.keys() & {"features", "ignore", "outcomes", "weight"}:
        kept |= {"features": logs.options.features, "next_features": ()}
    options = ReadOptions.parse(kept | changed)
    return _announced(replace(logs, options=options, stated=before.stated | logs.stated))


class _Scratch:
    """A temporary folder that is made when first needed, and lasts as long as this object."""

    @cached_property
    def path(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix="backtrail-"))
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return path


def _read_rows(listing: Listing, request: Request, budget: int) -> Logs:
    scratch, profile = _Scratch(), ingest.Profile()
    spool = Spool(budget // _HELD_SHARE, lambda: scratch.path)
    checked = False
    for batch in profile.scan(listing.inputs, request):
        spool.add(batch)
        if not checked and (checked := profile.rows > _ROWS_BEFORE_CHECK):
            check_columns(request.options, profile)
    plan, survey = ingest.make_plan(request, profile), Survey()

    def surveyed() -> Iterator[pa.Table]:
        for table in ingest.typed_tables(spool.drain(), plan):
            survey.merge(Survey.of(table, plan), plan)
            yield table

    tally: Counter[str] = Counter()
    if spool.spilled:
        partitions = Partitions(plan, scratch.path, spool.nbytes, max(budget // _PART_SHARE, 1))
        partitions.write(surveyed())
        facts = ingest.settle(request, plan, survey)
        parts = _write_parts(partitions.read(facts), facts, tally, scratch.path, budget)
        blocks: Held | Store | None = Store(parts, keep_alive=scratch) if parts else None
    else:
        table = pa.concat_tables(surveyed())
        facts = ingest.settle(request, plan, survey)
        blocks = Held(ingest.assemble(table, facts, tally))
        del table
    pa.default_memory_pool().release_unused()
    warnings = listing.warnings + facts.notes(tally)
    # Timesteps that have yet to be followed by another are a valid log, with no windows so far.
    if blocks is None or not (blocks.episodes or plan.column("step_type")):
        raise LogError(f"{profile.where}: no decisions are left. {' '.join(warnings)}")
    return Logs(
        blocks, plan.options, plan.options.format or "table", warnings, facts.ends, plan.stated
    )


def store_header(facts: Facts) -> Header:
    """For the parts of a new store of the log that `facts` describe."""
    return Header(
        id=uuid.uuid4().hex,
        spec=facts.spec,
        options=facts.plan.options,
        stated=facts.plan.stated,
        ends=facts.ends,
        has_next=facts.has_next,
    )


def _write_parts(
    tables: Iterable[pa.Table], facts: Facts, tally: Counter[str], folder: Path, budget: int
) -> list[LogFile]:
    header, written = store_header(facts), list[LogFile]()
    block_bytes = min(BLOCK_BYTES, max(budget // 32, 1))
    for table in tables:
        path = folder / f"part-{len(written):05}.parquet"
        blocks = in_blocks(ingest.assemble(table, facts, tally), block_bytes)
        del table  # Or it would be held while the next is read.
        if write_part(path, blocks, header, compression=None, temporary=True):
            written.append(LogFile.at(path))
        del blocks
    return written
