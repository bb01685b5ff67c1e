"""Where a project's rows come from, and which of its reading options fit some of them."""

import time
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from backtrail.interop.databases import Query
from backtrail.logs.formats.decision_log import is_decision_log, read_decisions
from backtrail.logs.ingest.names import match_group
from backtrail.logs.ingest.profile import BY_POLICY
from backtrail.pipeline.chances import marked_by_policy, states_chances
from backtrail.pipeline.config import Config, locate
from backtrail.pipeline.layout import CONFIG, RUNS
from backtrail.pipeline.live import decision_log
from backtrail.spec import LogError, OptionError, ReadOptions, suggest
from backtrail.storage import LogFile, find_files

Fetch = Callable[[datetime, datetime], Any]

COLUMN_LISTS = ("features", "ignore", "categories", "extras")
COLUMN_ROLES = (
    "episode", "time", "action", "terminated", "truncated", "propensity", "log_propensity",
    "allowed", "agent", "cost", "weight",
)  # fmt: skip


def list_sources(project: Path, config: Config) -> tuple[list[LogFile], list[LogFile]]:
    """The files that `path` names, and the decision logs among them or in the project."""
    storage = config.read.storage_option
    paths = [locate(project, path) for path in config.source.paths if not config.read.query]
    if config.source.served and is_decision_log(decision_log(project)):
        paths.append(str(decision_log(project)))
    found = {file.path: file for path in paths for file in _files(path, storage)}
    reading = config.reading(project)
    for path in filter(None, [*reading.rewards, reading.action_table]):
        for file in _files(path, storage):
            found.pop(file.path, None)
    own = (f"{project / RUNS}/", f"{project / 'current'}/", str(project / CONFIG))
    files = [file for path, file in found.items() if not path.startswith(own)]
    served = [file for file in files if file.suffix == ".sqlite" and is_decision_log(file)]
    if not config.source.served:
        served = [file for file in served if Path(file.path).parent != decision_log(project)]
    databases = (*(file.path for file in served), f"{decision_log(project)}/decisions.sqlite")
    return [file for file in files if not file.path.startswith(databases)], served


def _files(path: str, storage: Any) -> list[LogFile]:
    """An empty folder has no files. A missing one is an error, since a disk may not be mounted."""
    try:
        return find_files(path, storage)
    except LogError as error:
        if "no log files" in str(error):
            return []
        raise


def recent_outcomes(options: ReadOptions, since: datetime) -> ReadOptions:
    """Leave out files of outcomes that were finished before the first decision in question."""
    if not options.rewards or since.timestamp() > time.time():
        return options
    found = find_files(options.rewards, options.storage_option)
    recent = [f for f in found if f.modified is None or f.modified >= since.timestamp() * 1e9]
    return options.replace(rewards=[file.url for file in recent or found[-1:]])


def without_outcomes(options: ReadOptions) -> ReadOptions:
    """For reading decisions apart from the second table that holds their rewards."""
    if not options.rewards:
        return options
    return options.replace(rewards=(), reward="none", reward_window=None, reward_time=None)


def period_query(project: Path, config: Config) -> Fetch | None:
    """The config's query as a function of a period's start and end."""
    if not (sql := config.read.query):
        return None
    database = locate(project, config.source.paths[0])
    if not Query(database, sql).placeholders >= {"start", "end"}:
        raise OptionError(
            f"{project / CONFIG}: the query must select one period, by :start and :end. For "
            "example: SELECT * FROM offers WHERE sent_at >= :start AND sent_at < :end"
        )
    return lambda start, end: Query(database, sql, {"start": start, "end": end})


def served_rows(
    logs: Sequence[LogFile], since: datetime, until: datetime, keyed: bool, own: ReadOptions
) -> tuple[pa.Table, ReadOptions]:
    """Served decisions with their rewards so far, shaped like the files that they are read with."""
    table, roles = read_decisions(logs, since, until)
    if not table.num_rows:
        return table, ReadOptions.parse({})
    lacking = [name for name in own.outcomes if name not in table.column_names]
    if lacking and not own.missing_reward:
        raise OptionError(
            f"The server's decision log has no {lacking[0]!r}, which [logs] lists in outcomes. Send "
            "it to /reward in `outcomes`. Or export the served decisions with their outcomes, and "
            "set served = false under [logs]."
        )
    if own.weight:  # Served decisions are not thinned.
        table = table.append_column(own.weight, pa.repeat(1.0, table.num_rows))
    options = ReadOptions.parse(
        {k: v for k, v in roles.items() if v is not None and k != BY_POLICY}
    )
    dropped = [options.decision_id, *options.ignore]
    # A decision without a key is given its own id as one.
    if not keyed and table[options.episode[0]].equals(table[options.decision_id]):
        dropped += [*options.episode, options.terminated, options.truncated]
        options = options.replace(ends="auto", idle=None)
    table = table.drop_columns([name for name in dropped if name in table.column_names])
    kept = {
        k: v for k, v in options.given().items() if k not in ("features", "ignore", "decision_id")
    }
    return marked_by_policy(table), fitting(
        ReadOptions.parse(kept), table.column_names, COLUMN_ROLES
    )


def fitting(options: ReadOptions, columns: Collection[str], roles: Sequence[str]) -> ReadOptions:
    """The options less the names, among these roles, of columns that are not there."""
    given = options.given()
    no_columns = {"propensity"} if states_chances(options) else set()
    for role in given.keys() & set(roles) - no_columns:
        names = [given[role]] if isinstance(given[role], str) else given[role] or ()
        present = [name for name in names if name == "none" or match_group(name, columns)]
        if not present:
            del given[role]
        elif not isinstance(given[role], str):
            given[role] = present
    return ReadOptions.parse(given)


def absent_columns(options: ReadOptions, columns: Collection[str]) -> list[str]:
    """A message for each listed column that is not there."""
    return [
        f"[logs] has {name!r} in {role}, but the window has no such column. "
        + suggest(name, columns, "columns")
        for role in COLUMN_LISTS
        for name in getattr(options, role)
        if columns and name != "none" and not match_group(name, columns)
    ]


def check_ends(roles: ReadOptions, columns: Collection[str], project: Path) -> None:
    keyed = roles.episode not in ((), ("none",))
    flagged = roles.terminated not in (None, "none") or match_group("terminated", columns)
    if keyed and not (flagged or roles.step_type or roles.idle or roles.ends != "auto"):
        raise OptionError(
            f"{project / CONFIG}: [logs] has an episode key, so it must say when an episode is over. "
            'Give terminated = "COLUMN", or idle = "14d" to end one after that much silence, or '
            'ends = "terminated", "truncated" or "open".'
        )
