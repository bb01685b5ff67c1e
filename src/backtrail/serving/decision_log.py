"""Writes decisions and rewards, each before it is answered."""

import math
import os
import secrets
import shutil
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from backtrail.episodes import ActionTable
from backtrail.logs.formats.decision_tables import (
    APPLICATION_ID,
    BUSY_SECONDS,
    FILE,
    TABLES,
    VERSION,
    Description,
    OfferRecorder,
    check_format,
    database_errors,
    description,
    is_upgraded,
    upgrade,
)
from backtrail.serving.errors import Refusal
from backtrail.spec import LogError, OptionError

_INSERT = "INSERT INTO decisions VALUES (?, ?, ?, ?, CAST(? AS TEXT))"
_TIME_DIGITS = 14
_RETRY_SECONDS = 2.0
_LEAST_FREE_BYTES = 100_000
_GONE = "it was deleted, moved or replaced; put it back, or restart the server"

Written = TypeVar("Written")


@dataclass(frozen=True)
class Reward:
    id: str
    reward: float
    terminated: bool = False
    truncated: bool = False
    idempotency_key: str | None = None
    outcomes: dict[str, float] = field(default_factory=dict)


class Ids:
    """A decision's id is a microsecond of its own, and a mark of the server that made it."""

    def __init__(self) -> None:
        self.latest = 0
        self._mark = secrets.token_hex(4)

    def take(self, count: int) -> tuple[range, list[str]]:
        start = max(time.time_ns() // 1000, self.latest + 1)
        times, self.latest = range(start, start + count), start + count - 1
        return times, [f"{moment:0{_TIME_DIGITS}x}-{self._mark}" for moment in times]


class DecisionLog:
    """A commit reaches the operating system, so it outlasts a kill; with `fsync`, the disk too.

    Several servers on one machine may share a log, and others may read it meanwhile.
    """

    def __init__(
        self, folder: str | os.PathLike[str], fsync: bool, tell: Callable[[str], None]
    ) -> None:
        """`tell` gets a line when writing begins to fail, and when it works again."""
        if "://" in os.fspath(folder) or Path(folder).is_file():
            raise OptionError(f"--log takes a folder on this machine, which {folder} is not.")
        self.path, self._tell = Path(folder).absolute() / FILE, tell
        self._problem: str | None = None
        self._tried_at = -math.inf
        with database_errors(str(self.path)):
            if not self.path.exists():
                _create(self.path)
            # It is opened before the event loop's thread starts, and then only used there.
            self._database = sqlite3.connect(
                self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            check_format(self._database, str(self.path))
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
            self._ids, self._offers = Ids(), OfferRecorder()
            self._catch_up()
        self._name, self._inode = str(self.path), self.path.stat().st_ino

    def register(self, policy: Description) -> int:
        """The number under which a policy's decisions are logged."""
        with database_errors(str(self.path)):
            (first,) = self._database.execute("SELECT min(number) FROM policies").fetchone()
            if first and _shape(description(self._database, first, str(self.path))) != _shape(
                policy
            ):
                raise LogError(
                    f"{self.path} holds decisions with another kind of action or episode key "
                    "than this policy's. Give --log a new folder."
                )
            text = policy.model_dump_json()
            self._database.execute("INSERT OR IGNORE INTO policies VALUES (NULL, ?)", (text,))
            found = self._database.execute(
                "SELECT number FROM policies WHERE description = ?", (text,)
            )
            return int(found.fetchone()[0])

    def write(
        self, policy: int, propensities: Sequence[float | None], contents: Sequence[bytes]
    ) -> list[str]:
        """Log all of these decisions or none, and return their ids."""
        return self._attempt(self._insert, policy, propensities, contents)

    def offer(self, table: ActionTable, served: bool) -> int:
        """The number under which decisions among these actions are logged.

        `served` tells the server's own table from a request's candidates.
        """
        return self._attempt(self._record, table, served)

    def reward(self, reward: Reward) -> bool:
        """Attach a reward. False if it is a retry, which changes nothing."""
        return self._attempt(self._attach, reward)

    def problem(self) -> str | None:
        """Why nothing can be logged. A trial write finds out, unless one has just failed."""
        if not self._problem or time.monotonic() - self._tried_at > _RETRY_SECONDS:
            with suppress(Refusal):
                self._attempt(self._probe)
        return self._problem

    def close(self) -> None:
        self._database.close()

    def _attempt(self, write: Callable[..., Written], *arguments: Any) -> Written:
        try:
            # SQLite would go on writing to a file that has lost its name.
            if os.stat(self._name).st_ino != self._inode:
                raise FileNotFoundError
            written = write(*arguments)
        except (sqlite3.Error, OSError) as error:
            cause = _GONE if isinstance(error, FileNotFoundError) else str(error)
            problem = f"The decision log cannot be written ({cause}), so nothing was done."
            if problem != self._problem:
                self._tell(f"error: {self.path} cannot be written: {cause}.")
            self._problem, self._tried_at = problem, time.monotonic()
            raise Refusal(503, problem) from None
        if self._problem:
            self._problem = None
            self._tell(f"{self.path} can be written again.")
        return written

    def _probe(self) -> None:
        if shutil.disk_usage(self.path).free < _LEAST_FREE_BYTES:
            raise OSError("the disk is full")
        if time.monotonic() - self._tried_at > _RETRY_SECONDS:
            self._tried_at = time.monotonic()
            self._database.execute(f"PRAGMA application_id = {APPLICATION_ID}")

    def _insert(
        self, policy: int, propensities: Sequence[float | None], contents: Sequence[bytes]
    ) -> list[str]:
        while True:
            times, ids = self._ids.take(len(contents))
            rows = list(zip(times, ids, [policy] * len(ids), propensities, contents, strict=True))
            try:
                if len(rows) == 1:
                    self._database.execute(_INSERT, rows[0])
                else:
                    with self._database:
                        self._database.execute("BEGIN IMMEDIATE")
                        self._database.executemany(_INSERT, rows)
            except sqlite3.IntegrityError:  # Another server took one of these microseconds.
                self._catch_up()
            else:
                return ids

    def _record(self, table: ActionTable, served: bool) -> int:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            return self._offers.record(self._database, table, served)

    def _attach(self, reward: Reward) -> bool:
        decision = None
        with suppress(ValueError):
            query = "SELECT time FROM decisions WHERE time = ? AND id = ?"
            moment = int(reward.id[:_TIME_DIGITS], 16)
            decision = self._database.execute(query, (moment, reward.id)).fetchone()
        if decision is None:
            raise Refusal(404, f"'id': the log has no decision {reward.id[:60]!r}.", "id")
        ends, key = (reward.terminated, reward.truncated), reward.idempotency_key
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            added = self._database.execute(
                "INSERT INTO rewards VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                (*decision, time.time_ns() // 1000, reward.reward, *ends, key),
            ).rowcount
            if added and reward.outcomes:
                upgrade(self._database)
                rows = [(*decision, name, value, key) for name, value in reward.outcomes.items()]
                self._database.executemany("INSERT INTO outcomes VALUES (?, ?, ?, ?)", rows)
        if not added and not self._is_retry(decision[0], reward):
            message = "'idempotency_key': it was already used for another reward to this decision."
            raise Refusal(409, message, "idempotency_key")
        return bool(added)

    def _is_retry(self, decision: int, reward: Reward) -> bool:
        """Whether what was logged under its key is the same."""
        where, keys = (
            "WHERE decision = ? AND idempotency_key = ?",
            (decision, reward.idempotency_key),
        )
        query = f"SELECT reward, terminated, truncated FROM rewards {where}"
        earlier = self._database.execute(query, keys).fetchone()
        if earlier != (reward.reward, reward.terminated, reward.truncated):
            return False
        query = f"SELECT value FROM outcomes {where} AND name = ?"
        return all(
            is_upgraded(self._database)
            and self._database.execute(query, (*keys, name)).fetchone() == (value,)
            for name, value in reward.outcomes.items()
        )

    def _catch_up(self) -> None:
        """Times only go up, so an episode stays in order even if the clock is set back."""
        query = "SELECT coalesce(max(time), 0) FROM decisions"
        (newest,) = self._database.execute(query).fetchone()
        self._ids.latest = max(self._ids.latest, newest)


def _shape(policy: Description) -> tuple[object, ...]:
    actions, names = policy.spec.actions, policy.names
    return actions.kind, len(names.action), len(names.episode)


def _create(path: Path) -> None:
    """The file appears complete or not at all, and never replaces one that another server made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with closing(sqlite3.connect(draft)) as database:
            marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}"
            database.executescript(f"BEGIN; {'; '.join(TABLES)}; {marks}; COMMIT")
        try:
            os.link(draft, path)
        except OSError:  # It has just been made, or this file system has no links.
            if not path.exists():
                draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
