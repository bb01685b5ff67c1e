"""How a server's decision log is laid out in SQLite, for its writer and its reader."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from backtrail.spec import Frozen, LogError, LogSpec, check_version

FILE = "decisions.sqlite"
VERSION = 1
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
    apply `episode` (its parts, as text), `agent` and `allowed` (labels, as text).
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
    check_version(database.execute("PRAGMA user_version").fetchone()[0], VERSION, name, LogError)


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
