"""The log that `backtrail serve` keeps, read as decisions with their rewards, while it runs."""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from backtrail.logs.formats.decision_content import parse_contents
from backtrail.logs.formats.decision_offers import Offers
from backtrail.logs.formats.decision_tables import (
    APPLICATION_ID,
    BUSY_SECONDS,
    FILE,
    Description,
    check_format,
    database_errors,
    description,
    is_upgraded,
)
from backtrail.logs.ingest import Profile, Request
from backtrail.logs.ingest.catalogue import plan_catalogue
from backtrail.logs.ingest.roles import names_in
from backtrail.spec import (
    BacktrailError,
    LogError,
    ReadOptions,
    warn,
)
from backtrail.storage import LogFile, find_files
from backtrail.tables.arrays import spelled
from backtrail.tables.format import OFFER, Content, Format

_SIDE_FILES = ("-wal", "-shm", "-journal")
# Few rows at a time, since Python's garbage collector walks through all that are held.
_BATCH_ROWS, _BATCH_BYTES = 1 << 13, 1 << 24
_NEVER = 2**62

_ROWS = """
SELECT d.time, d.id, d.policy, d.propensity, d.content,
    total(r.reward), total(r.terminated) > 0, total(r.truncated) > 0, count(r.reward)
FROM decisions d LEFT JOIN rewards r ON r.decision = d.time
WHERE d.time >= ? AND d.time < ? GROUP BY d.time ORDER BY d.time
"""
_OUTCOMES = """
SELECT decision, total(value) FROM outcomes WHERE name = ? AND decision BETWEEN ? AND ?
GROUP BY decision
"""
_POLICIES = """
SELECT policy, count(propensity) FROM decisions WHERE time >= ? AND time < ?
GROUP BY policy ORDER BY max(time)
"""
_ANY_END = """
SELECT 1 FROM rewards WHERE decision >= ? AND decision < ? AND (terminated OR truncated) LIMIT 1
"""


def is_decision_log(source: str | os.PathLike[str] | LogFile) -> bool:
    """Whether this is a decision log's file, or a local folder that holds one."""
    if isinstance(source, LogFile):
        return _detect(source)
    path = Path(source) / FILE if Path(source).is_dir() else Path(source)
    return path.is_file() and _detect(LogFile.at(path))


def read_decisions(
    sources: Any, since: datetime | None = None, until: datetime | None = None
) -> tuple[pa.Table, dict[str, Any]]:
    """The decisions made from `since` up to `until`, with every reward so far, and their roles."""
    parts: list[tuple[int, pa.Table]] = []
    roles: dict[str, Any] = {}
    profile = Profile()
    for number, file in enumerate(_choose(find_files(sources))):
        content = _content(file, _microseconds(since, 0), _microseconds(until, _NEVER))
        parts += [(number, pa.table(batch)) for batch in content.batches]
        roles |= content.roles
        profile.sources[number] = file.name
        profile.take_content(number, content)
    if not parts:
        return pa.table({}), roles
    options = ReadOptions.parse(
        {role: roles[role] for role in ("action", "allowed") if role in roles}
    )
    catalogue = plan_catalogue(Request(options=options), options.action[0], profile, None, [])
    tables = [catalogue.applied(table, number, options) for number, table in parts]
    try:
        return catalogue.marked(pa.concat_tables(tables, promote_options="permissive")), roles
    except pa.ArrowException as error:
        raise LogError(f"The policies in this decision log disagree on a column: {error}") from None


def _microseconds(moment: datetime | None, default: int) -> int:
    if moment is None:
        return default
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)


def _detect(file: LogFile) -> bool:
    head = file.head(72)
    return head.startswith(b"SQLite format 3\0") and head[68:72] == APPLICATION_ID.to_bytes(4)


def _choose(files: list[LogFile]) -> list[LogFile]:
    """SQLite's side files are read along with their database."""
    logs = {str(f.full_path): f for f in files if f.suffix == ".sqlite" and _detect(f)}
    if not logs:
        return files
    side = {path + ending: (log, ending) for path, log in logs.items() for ending in _SIDE_FILES}
    for file in files:
        log, ending = side.get(str(file.full_path), (None, ""))
        if log is not None and ending == "-wal":
            log.manifest = file
    for path, log in logs.items():
        # Two servers' files are alike for as long as their rows are still in the side file.
        log.place = path if log.manifest else log.place
    return [file for file in files if str(file.full_path) not in side]


@contextmanager
def _snapshot(file: LogFile) -> Iterator[sqlite3.Connection]:
    """One moment of the log. Where SQLite cannot join a running server, it gets a copy."""
    with database_errors(file.name), ExitStack() as stack:
        path, mode = file.local().resolve(), "ro"
        in_place = (
            isinstance(file.filesystem, fs.LocalFileSystem) and path == Path(file.path).resolve()
        )
        if not in_place or not os.access(path.parent, os.W_OK):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="backtrail-")))
            path, mode = shutil.copyfile(path, folder / FILE), "rw"
            if recent := file.manifest or file.beside(f"{file.full_path.name}-wal"):
                shutil.copyfile(recent.local(), folder / f"{FILE}-wal")
        # Batches may be drawn on a prefetching thread, though never on two at once.
        database = sqlite3.connect(
            f"{path.as_uri()}?mode={mode}", timeout=BUSY_SECONDS, uri=True, check_same_thread=False
        )
        stack.enter_context(closing(database))
        database.execute("PRAGMA trusted_schema = OFF")
        database.execute("BEGIN")
        check_format(database, file.name)
        yield database


def _read(file: LogFile, options: ReadOptions) -> Content:
    content = _content(file, 0, _NEVER)
    # If this is the only log, the read ends at "no rows", and the reason must be out by then.
    while not content.roles and content.warnings:
        warn(content.warnings.pop())
    return content


def _content(file: LogFile, since: int, until: int) -> Content:
    with _snapshot(file) as database:
        (latest,) = database.execute("SELECT max(number) FROM policies").fetchone()
        wait = 0 if latest is None else description(database, latest, file.name).reward_wait
        # The rows are fetched later, and must be those that are described here.
        newest = database.execute("SELECT coalesce(max(time), 0) + 1 FROM decisions").fetchone()[0]
        stop = min(until, int((time.time() - wait) * 1e6) if wait else newest)
        young = "SELECT count(*) FROM decisions WHERE time >= ? AND time < ?"
        waiting = database.execute(young, (max(since, stop), until)).fetchone()[0]
        counts = database.execute(_POLICIES, (since, stop)).fetchall()
        used = {number: description(database, number, file.name) for number, _ in counts}
        has_ends = database.execute(_ANY_END, (since, stop)).fetchone() is not None
    content = Content(batches=())
    if waiting:
        content.warnings.append(
            f"{file.name}: {waiting:,} decisions of the last {wait:g} seconds are left out, "
            "since their rewards may still come."
        )
    if used:
        has_propensity = any(with_propensity for _, with_propensity in counts)
        _describe(content, list(used.values()), has_propensity, has_ends)
        content.batches = _tables(file, used, since, stop, content)
    return content


def _describe(
    content: Content, used: Sequence[Description], has_propensity: bool, has_ends: bool
) -> None:
    """Names and options are those of the policy that decided last."""
    latest, actions = used[-1], used[-1].spec.actions
    features = {feature.name: feature for one in used for feature in one.spec.features}
    roles = latest.names.model_dump(exclude={"policy_version", "allowed", "agent"})
    roles |= {"features": tuple(features), "ignore": (latest.names.policy_version,)}
    if categories := [f.name for one in used for f in one.spec.features if f.kind == "category"]:
        roles["categories"] = tuple(dict.fromkeys(categories))
    if not has_propensity:
        roles["propensity"] = "none"
    if not latest.options.keys() & {"ends", "idle"}:
        roles["ends"] = "open" if has_ends or latest.has_end_flags else "terminated"
    if actions.kind != "composite":
        roles["action_kind"] = actions.kind
    if getattr(actions, "declared", True) and all(one.spec.actions == actions for one in used):
        content.action_space = actions
    content.roles = roles | latest.options | {"by_policy": True}
    content.shapes = {name: f.shape for name, f in features.items() if len(f.shape) > 1}


def _tables(
    file: LogFile, used: dict[int, Description], since: int, until: int, content: Content
) -> Iterator[pa.Table]:
    latest, total, unrewarded = list(used.values())[-1], 0, 0
    names = latest.names
    with _snapshot(file) as database, _damage(file.name):
        given = {role: _was_given(database, role, since, until) for role in ("agent", "allowed")}
        offers = Offers(database, since, until)
        content.action_table, content.offers = offers.table, offers.shared
        given["allowed"] |= offers.table is not None
        roles = {role: getattr(names, role) for role, found in given.items() if found}
        outcomes = _outcome_names(database, used.values())
        content.roles = {**content.roles, **roles, **({"outcomes": outcomes} if outcomes else {})}
        for rows in _runs(database.execute(_ROWS, (since, until)), used):
            times, ids, numbers, propensities, texts, rewards, ended, cut, counts = zip(
                *rows, strict=True
            )
            own = used[numbers[0]]
            parsed = parse_contents(texts, own, as_text=offers.table is not None)
            keyed, id_column = parsed["episode"].is_valid(), pa.array(ids, pa.string())
            columns = {names.decision_id: id_column}
            for place, name in enumerate(names.episode):
                part = pc.list_element(parsed["episode"], place)
                columns[name] = pc.coalesce(part, id_column)
            columns[names.time] = pa.array(times, pa.timestamp("us", "UTC"))
            if given["agent"]:
                columns[names.agent] = parsed["agent"].fill_null("default")
            for feature, column in zip(own.spec.features, parsed["features"], strict=True):
                # Another policy of this log may have taken the same numbers as categories.
                is_text = feature.name in content.roles.get("categories", ()) and not feature.shape
                columns[feature.name] = spelled(column) if is_text else column
            if given["allowed"]:
                labels = getattr(own.spec.actions, "labels", ())
                parsed["action"], columns[names.allowed], columns[OFFER] = offers.resolve(
                    parsed["offer"], parsed["action"], parsed["allowed"], numbers[0], labels
                )
            for name, part in zip(names.action, own.spec.actions.parts or [None], strict=True):
                action = parsed["action"]
                columns[name] = action if part is None else pc.struct_field(action, [part])
            if content.roles["propensity"] != "none":
                columns[names.propensity] = pa.array(propensities, pa.float64())
            columns[names.reward] = pa.array(rewards, pa.float64())
            for name in outcomes:
                sums = dict(database.execute(_OUTCOMES, (name, times[0], times[-1])))
                columns[name] = pa.array([sums.get(moment, 0.0) for moment in times], pa.float64())
            columns[names.terminated] = pc.or_(pa.array(ended).cast(pa.bool_()), pc.invert(keyed))
            columns[names.truncated] = pc.and_(pa.array(cut).cast(pa.bool_()), keyed)
            columns[names.policy_version] = pa.repeat(own.version, len(rows))
            total, unrewarded = total + len(rows), unrewarded + counts.count(0)
            yield pa.table(columns)
    if unrewarded:
        content.warnings.append(
            f"{file.name}: {unrewarded:,} of {total:,} decisions have no reward so far, "
            "and count as 0."
        )


def _outcome_names(
    database: sqlite3.Connection, policies: Iterable[Description]
) -> tuple[str, ...]:
    """Of the whole log, so that all periods have the same. Other columns keep their names."""
    if not is_upgraded(database):
        return ()
    taken: set[str] = set()
    for policy in policies:
        taken.update(*map(names_in, policy.names.model_dump().values()))
        taken.update(feature.name for feature in policy.spec.features)
    found = database.execute("SELECT DISTINCT name FROM outcomes ORDER BY name")
    return tuple(name for (name,) in found if name not in taken)


def _was_given(database: sqlite3.Connection, field: str, since: int, until: int) -> bool:
    """Looking for the field's name first spares SQLite from parsing most rows."""
    query = (
        "SELECT 1 FROM decisions WHERE time >= ? AND time < ? "
        "AND content GLOB ? AND json_type(content, ?) NOT NULL LIMIT 1"
    )
    return bool(database.execute(query, (since, until, f'*"{field}"*', f"$.{field}")).fetchone())


def _runs(cursor: sqlite3.Cursor, policies: Container[int]) -> Iterator[list[tuple[Any, ...]]]:
    """Batches of bounded size, each of one policy."""
    count = 64
    while rows := cursor.fetchmany(count):
        yield from (list(run) for policy, run in groupby(rows, itemgetter(2)) if policy in policies)
        count = min(_BATCH_ROWS, _BATCH_BYTES // max(len(rows[-1][4]), 1) + 1)


@contextmanager
def _damage(name: str) -> Iterator[None]:
    try:
        yield
    except BacktrailError:
        raise
    except (pa.ArrowException, ValueError, TypeError, LookupError, AttributeError) as error:
        raise LogError(f"{name} is damaged: a decision cannot be read ({error}).") from None


FORMAT = Format(name="decisions", detect=_detect, read=_read, choose=_choose)
