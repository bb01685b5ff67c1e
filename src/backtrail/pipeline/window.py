"""A run's window of periods as one log, with episodes joined across periods."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from backtrail.episodes import Column, End, Episodes
from backtrail.episodes.hashing import unit_interval
from backtrail.logs import Logs, read
from backtrail.pipeline.rows import KEY, PERIOD, WHEN, Part, source_of
from backtrail.pipeline.sources import COLUMN_LISTS, COLUMN_ROLES, fitting
from backtrail.spec import BacktrailWarning, LogError, LogSpec, ReadOptions
from backtrail.tables.arrays import to_numpy
from backtrail.tables.format import KEY_HASH

_HELD_OUT_SEED = 81_907_879
"""Never changes, and is unlike the seeds by which training splits its own share further."""


def open_window(
    folder: Path,
    parts: Sequence[Part],
    periods: range,
    *,
    options: ReadOptions,
    served: ReadOptions,
    keyed: bool,
    earlier_rows: int,
    now: datetime,
    scratch: Path,
    spec: LogSpec | None = None,
    memory: str | None = None,
) -> Logs:
    """Read the parts in `periods`. Those around them only tell how episodes begin and go on.

    An episode that began earlier gets up to `earlier_rows` of its rows, which are not trained on.
    """
    inside = [folder / part["file"] for part in parts if part["period"] in periods]
    if inside[0].is_dir():  # Whole episodes, played in an environment.
        return read(inside, memory=memory)
    columns = columns_of(folder, parts, periods)
    own = fitting(options, columns, (*COLUMN_LISTS, *COLUMN_ROLES)).given()
    options = fitting(served, columns, COLUMN_ROLES).replace(**own)
    if options.terminated is None and "terminated" in columns:
        options = options.replace(terminated="terminated")  # Even while no episode has ended yet.
    history, later_keys = [], np.zeros(0, np.int64)
    if keyed:
        before = [part for part in parts if part["period"] < periods.start]
        history = _write_history(folder, before, _keys(inside), earlier_rows, scratch)
        if options.ends in ("terminated", "truncated") and not (options.terminated or options.idle):
            later_keys = _keys([folder / p["file"] for p in parts if p["period"] >= periods.stop])
    carrying = options.replace(extras=(*options.extras, PERIOD, KEY), format=None)
    try:
        logs = read([*history, *inside], spec=spec, memory=memory, now=now, **carrying.given())
    except LogError as error:
        raise LogError(_in_users_terms(str(error), folder, parts)) from None
    logs.warnings[:] = [_in_users_terms(text, folder, parts) for text in logs.warnings]
    return logs.map(partial(_cut_to_window, periods.start, later_keys))


def columns_of(folder: Path, parts: Sequence[Part], periods: range) -> list[str]:
    paths = [folder / part["file"] for part in parts if part["period"] in periods]
    names = (name for path in paths if path.is_file() for name in pq.read_schema(path).names)
    return [name for name in dict.fromkeys(names) if name not in (PERIOD, KEY, WHEN, KEY_HASH)]


def _in_users_terms(message: str, folder: Path, parts: Sequence[Part]) -> str:
    for part in parts:
        source = f"{source_of(part)} (period {part['period']} of it)"
        message = message.replace(str(folder / part["file"]), source)
    return message


def _keys(paths: Sequence[Path]) -> Column:
    columns = [to_numpy(pq.read_table(path, columns=[KEY])[KEY]) for path in paths]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *columns]))


def _write_history(
    folder: Path, parts: Sequence[Part], keys: Column, count: int, scratch: Path
) -> list[Path]:
    """Copy the last `count` rows of each of these keys into files of their own."""
    found = []
    for number, part in enumerate(parts):
        table = pq.read_table(folder / part["file"], columns=[KEY, WHEN])
        key, when = to_numpy(table[KEY]), to_numpy(table[WHEN])
        rows = np.flatnonzero(np.isin(key, keys))
        found.append(np.stack([rows, np.full(len(rows), number), when[rows], key[rows]]))
    if not found:
        return []
    rows, numbers, when, key = np.concatenate(found, axis=1)
    in_order = np.lexsort([rows, numbers, when, key])
    rows, numbers, key = rows[in_order], numbers[in_order], key[in_order]
    rows_from_last = np.searchsorted(key, key, side="right") - np.arange(len(key))
    latest = rows_from_last <= count
    scratch.mkdir(parents=True, exist_ok=True)
    paths = []
    for number in np.unique(numbers[latest]).tolist():
        table = pq.read_table(folder / parts[number]["file"])
        paths.append(scratch / f"history-{number}.parquet")
        pq.write_table(table.take(np.sort(rows[latest & (numbers == number)])), paths[-1])
    return paths


def _cut_to_window(first_period: int, later_keys: Column, episodes: Episodes) -> Episodes:
    inside = episodes.extras[PERIOD] >= first_period
    goes_on = np.isin(episodes.extras[KEY][episodes.last_rows], later_keys)
    episodes = episodes.replace(ends=np.where(goes_on, End.OPEN, episodes.ends).astype(np.int8))
    if inside.all():
        return episodes
    trainable = inside if episodes.trainable is None else inside & episodes.trainable
    marked = episodes.replace(trainable=trainable, is_start=inside[episodes.first_rows])
    return marked.take(inside[episodes.last_rows])


def ended_by(period: int, episodes: Episodes) -> Column:
    return np.asarray(episodes.extras[PERIOD][episodes.last_rows] <= period)


def for_training(logs: Logs, share: float) -> Logs:
    """All but the held-out share of keys."""
    return logs.select(partial(_is_trained_on, share)) if share else logs


def held_out(logs: Logs, share: float, past_shares: Mapping[str, int]) -> Logs:
    """The episodes that no run has trained on.

    `past_shares` gives the last period that was trained on under each share, so that episodes stay
    out which an earlier run took while it held fewer back.
    """
    return logs.select(partial(_is_unseen, share, dict(past_shares)))


def _is_trained_on(share: float, episodes: Episodes) -> Column:
    return unit_interval(episodes.key_hash, _HELD_OUT_SEED) >= share


def _is_unseen(share: float, past_shares: Mapping[str, int], episodes: Episodes) -> Column:
    unseen, began = ~_is_trained_on(share, episodes), episodes.extras[PERIOD][episodes.first_rows]
    if episodes.is_start is not None:
        began = np.where(episodes.is_start, began, 0)
    for past, last_period in past_shares.items():
        unseen &= ~_is_trained_on(float(past), episodes) | (began > last_period)
    return unseen


def count_transitions(logs: Logs, gamma: float) -> int:
    def count(block: Episodes) -> int:
        usable = block.has_target | (gamma == 0)
        return int((usable if block.trainable is None else usable & block.trainable).sum())

    return sum(map(count, logs.blocks()))


@contextmanager
def silenced() -> Iterator[Any]:
    """For readings whose warnings the run gives later, once, and records."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BacktrailWarning)
        yield
