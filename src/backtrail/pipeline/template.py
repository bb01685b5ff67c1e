"""The commented config that `init` writes, with roles guessed from a log."""

import json
import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.interop.databases import Query
from backtrail.logs import raw_rows, read
from backtrail.pipeline.window import silenced
from backtrail.spec import LogError, ReadOptions, warn
from backtrail.storage import find_files, without_password

# Each role's names, likeliest first, as patterns for a whole column name.
_GUESSES = {
    "episode": ("episode(_id)?|eps_id", "(user|customer|player|account|member|session|visitor)_?(id)?"),
    "time": ("time|timestamp|datetime|ts", ".*_(at|time|ts|timestamp)", "date|day|.*_date"),
    "action": ("actions?", "offer|arm|treatment|decision|variant|choice|message|item(_id)?|price"),
    "reward": ("rewards?", "spend|revenue|profit|clicks?|clicked|conversion|converted|outcome"),
    "terminated": ("terminateds?|dones?|terminal", "churned|ended"),
    "truncated": ("truncateds?",),
    "propensity": ("propensity|action_prob", "propensity_score|probability|prob|pscore"),
}  # fmt: skip
_ROLES = {
    "episode": ("user", "whose decisions form one episode; leave out for one-off decisions"),
    "time": ("sent_at", "orders an episode's rows, and puts each in a period"),
    "action": ("offer", "what was done"),
    "reward": ("spend", "what followed"),
    "propensity": ("propensity", "the chance that the logged action had"),
    "terminated": ("terminated", "with an episode key, give this flag, or idle, or ends"),
    "idle": ("14d", "the silence after which an episode is over"),
    "ignore": (["request_id"], "every other column is a feature"),
}
_NO_TIME = "set `time` to the column that dates each row, and `start` to the first day."
_TEXT = """\
# `backtrail run` carries out each run that is due: ingest, train, evaluate, promote.
# Relative paths start at this folder.

[logs]
{logs}

[schedule]
{start}
every = "1d"
lag = 0                       # periods to wait for rewards before training on a period
window = 28                   # how many periods each run trains on
# timezone = "Europe/Paris"   # for times without a zone; default UTC
# keep = 90                   # prune older runs, but never the live policy or the one before it

[training]                    # the options of `backtrail train`, by their flag names
algorithm = "auto"
explore = 0.1                 # share of random choices; without any, later policies cannot be judged
# updates = 20000
# hidden = [64, 64]

[promotion]
rule = "better"               # only on evidence; or "always", or "manual"
margin = 0                    # the gain that the lower bound must exceed
# rollback = true             # take back a live policy that its own logs show to be worse
"""


def config_text(project: Path, logs: Any, given: ReadOptions) -> str:
    values = given.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    path, start = "logs/", np.datetime64(datetime.now(UTC).date())
    if logs is not None:
        path = _as_seen_from(project, logs)
        values, start = _guess(logs, given, start)
    if given.query:
        values["query"] = given.query
    if given.storage_option:
        warn(
            "Storage options may hold credentials, so they are not written. Add them under [logs]."
        )
    if given.rewards:
        values["rewards"] = [_as_seen_from(project, outcomes) for outcomes in given.rewards]
    if given.action_table:
        values["action_table"] = _as_seen_from(project, given.action_table)
    values |= {role: values[role][0] for role in ("episode", "action") if _is_one(values.get(role))}
    lines = [_line("path", path, "a folder, file, glob or URL")]
    for role, (example, comment) in _ROLES.items():
        name = role if role in values else f"# {role}"
        lines.append(_line(name, values.pop(role, example), comment))
    lines += [_line(name, value) for name, value in values.items()]
    first = f"start = {start}T00:00:00   # run k covers the k-th period from here, and is due at its end"
    return _TEXT.format(logs="\n".join(lines), start=first)


def _guess(logs: Any, given: ReadOptions, today: Any) -> tuple[dict[str, Any], Any]:
    """The roles, and the day on which the logs begin."""
    with silenced():
        if given.query:  # It is run once, for all periods.
            ever = {"start": datetime(1970, 1, 2, tzinfo=UTC), "end": datetime.now(UTC)}
            logs = first = table = raw_rows(Query(logs, given.query, ever), given)[0]
        else:
            first = find_files(logs, given.storage_option)[0]
            table, _ = raw_rows(first, given)
        roles = given.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        for role, patterns in _GUESSES.items():
            taken = set(chain.from_iterable(map(_names_in, roles.values())))
            free = [name for name in table.column_names if name not in taken]
            if role not in roles and (name := _first_match(patterns, free)):
                roles[role] = name
        if roles.get("episode") and not roles.keys() & {"terminated", "idle", "ends"}:
            roles["idle"] = "14d"
        options, times = ReadOptions.parse(roles | {"storage_option": given.storage_option}), None
        try:
            _, times = raw_rows(logs, options)
            read(first, **options.given())
            problem = None if times is not None else _NO_TIME
        except LogError as error:
            problem = str(error)
    if problem:
        warn(f"The roles under [logs] need your attention: {problem}")
    return roles, today if times is None else times.min().astype("M8[D]")


def _is_one(names: Any) -> bool:
    return isinstance(names, list) and len(names) == 1


def _names_in(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if isinstance(value, str) else []


def _first_match(patterns: Iterable[str], columns: list[str]) -> str | None:
    matches = (name for p in patterns for name in columns if re.fullmatch(p, name, re.IGNORECASE))
    return next(matches, None)


def _as_seen_from(project: Path, path: Any) -> str:
    text = os.fspath(path)
    if "://" in text:
        return without_password(text)
    if os.path.isabs(text) and not Path(text).is_relative_to(project.resolve()):
        return str(text)
    return os.path.relpath(text, project.resolve())


def _line(name: str, value: Any, comment: str = "") -> str:
    setting = f"{name} = {_toml(value)}"
    return f"{setting:<29} # {comment}" if comment else setting


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    # JSON's strings, numbers and lists are TOML's too.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
