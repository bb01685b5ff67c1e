"""How a server's decision log is laid out in SQLite, for its writer and its reader."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pydantic_core import to_json

from backtrail.episodes import ActionTable, Column
from backtrail.episodes.hashing import mix
from backtrail.episodes.history import digests
from backtrail.spec import Frozen, LogError, LogSpec, check_version
from backtrail.tables.arrays import feature_array

FILE = "decisions.sqlite"
VERSION = 1
UPGRADED = 2
"""The version of a log once it holds action tables or further outcomes."""
APPLICATION_ID = int.from_bytes(b"btdl")
BUSY_SECONDS = 5.0

# A decision's time is its key, so that finding one and reading a period need no further index.
TABLES = (
    """CREATE TABLE policies (
        number INTEGER PRIMARY KEY, description TEXT NOT NULL UNIQUE)""",
    """CREATE TABLE decisions (
        time INTEGER PRIMARY KEY, id TEXT NOT NULL, policy INTEGER NOT NULL REFERENCES policies,
        propensity REAL, content TEXT NOT NULL)""",
    """CREATE TABLE rewards (
        decision INTEGER NOT NULL REFERENCES decisions, time INTEGER NOT NULL, reward REAL NOT NULL,
        terminated INTEGER NOT NULL, truncated INTEGER NOT NULL, idempotency_key TEXT,
        UNIQUE (decision, idempotency_key))""",
)
# An offer's `actions` are their digests, as little-endian 64-bit integers.
_LATER_TABLES = (
    """CREATE TABLE IF NOT EXISTS outcomes (
        decision INTEGER NOT NULL REFERENCES decisions, name TEXT NOT NULL, value REAL NOT NULL,
        idempotency_key TEXT)""",
    "CREATE INDEX IF NOT EXISTS outcomes_by_name ON outcomes (name, decision)",
    "CREATE TABLE IF NOT EXISTS actions (digest INTEGER PRIMARY KEY, content TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS offers (
        number INTEGER PRIMARY KEY, served INTEGER NOT NULL, features TEXT NOT NULL,
        actions BLOB NOT NULL)""",
)


class Names(Frozen):
    """What the log's columns are called: as in the logs that the policy learned from."""

    episode: tuple[str, ...]
    time: str
    action: tuple[str, ...]
    reward: str
    terminated: str
    truncated: str
    propensity: str
    allowed: str
    agent: str
    decision_id: str
    policy_version: str


class Description(Frozen):
    """All that is needed to read one policy's decisions.

    A decision's `content` is a JSON object with `features` by name, `action`, and where they
    apply `episode` (its parts, as text), `agent`, `allowed` (labels, as text) and `offer` (the
    action table that it chose from, as `OfferRecorder` numbers it).
    """

    version: str
    spec: LogSpec
    names: Names
    options: dict[str, Any]
    """Reading options that carry over from the policy's own logs."""
    has_end_flags: bool
    reward_wait: float = 0.0
    """Seconds for which a decision is left out, while its rewards may still come."""


def check_format(database: sqlite3.Connection, name: str) -> None:
    if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise LogError(f"{name} is not a decision log.")
    check_version(database.execute("PRAGMA user_version").fetchone()[0], UPGRADED, name, LogError)


def is_upgraded(database: sqlite3.Connection) -> bool:
    return bool(database.execute("PRAGMA user_version").fetchone()[0] >= UPGRADED)


def upgrade(database: sqlite3.Connection) -> None:
    """Add the later tables, only when they are needed, so that other logs stay as they were."""
    for statement in (
        () if is_upgraded(database) else (*_LATER_TABLES, f"PRAGMA user_version = {UPGRADED}")
    ):
        database.execute(statement)


def description(database: sqlite3.Connection, number: int, name: str) -> Description:
    row = database.execute("SELECT description FROM policies WHERE number = ?", [number]).fetchone()
    try:
        return Description.model_validate_json(row[0] if row else "")
    except ValueError:
        raise LogError(f"{name} is damaged: the description of a policy cannot be read.") from None


@contextmanager
def database_errors(name: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise LogError(f"{name} cannot be opened as a decision log: {error}.") from None


class OfferRecorder:
    """Keeps the action tables that decisions chose from: each table once, and each row once."""

    def __init__(self) -> None:
        self._digests: WeakKeyDictionary[ActionTable, tuple[int, Column]] = WeakKeyDictionary()

    def record(self, database: sqlite3.Connection, table: ActionTable, served: bool = True) -> int:
        """The table's number, within the caller's transaction. A request's own is not `served`."""
        if table not in self._digests:
            rows = digests(table)
            self._digests[table] = int(mix(rows.sum(), served) >> np.uint64(1)), rows.view("<i8")
        number, rows = self._digests[table]
        upgrade(database)
        if database.execute("SELECT 1 FROM offers WHERE number = ?", [number]).fetchone():
            return number
        unknown = "SELECT key FROM json_each(?) WHERE value NOT IN (SELECT digest FROM actions)"
        new = np.array(
            [row for (row,) in database.execute(unknown, [to_json(rows.tolist()).decode()])],
            np.intp,
        )
        columns = {
            x.name: feature_array(x, table.columns[x.name][new]) for x in table.features if len(new)
        }
        values = {name: column.to_pylist() for name, column in columns.items()}
        contents = (
            (
                int(rows[row]),
                json.dumps(
                    {"id": table.ids[row], "features": {k: v[i] for k, v in values.items()}}
                ),
            )
            for i, row in enumerate(new)
        )
        database.executemany("INSERT OR IGNORE INTO actions VALUES (?, ?)", contents)
        kinds = json.dumps([x.model_dump(exclude={"categories"}) for x in table.features])
        database.execute(
            "INSERT INTO offers VALUES (?, ?, ?, ?)", [number, served, kinds, rows.tobytes()]
        )
        return number
