"""A run's window of periods as one log, with episodes joined across periods."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from backtrail.episodes import Column, End, Episodes
from backtrail.episodes.hashing import unit_interval
from backtrail.logs import Logs, read
from backtrail.pipeline.config import Config
from backtrail.pipeline.layout import Record, work_folder
from backtrail.pipeline.rows import KEY, PERIOD, WHEN, Part, rows_folder, source_of
from backtrail.pipeline.sources import COLUMN_LISTS, COLUMN_ROLES, fitting, recent_outcomes
from backtrail.pipeline.steps import StepContext, result_of
from backtrail.policy import Policy
from backtrail.spec import BacktrailWarning, LogError, LogSpec, ReadOptions
from backtrail.tables.arrays import to_numpy
from backtrail.tables.format import KEY_HASH

_HELD_OUT_SEED = 81_907_879
"""Never changes, and is unlike the seeds by which training splits its own share further."""


class Windows:
    """Opens each run's window once, for all the steps that need it."""

    def __init__(self, project: Path, config: Config, has_own_encoder: bool) -> None:
        self.project, self.config, self.reading = project, config, config.reading(project)
        training = config.training
        is_recurrent = training.encoder != "mlp" or has_own_encoder
        self._earlier_rows = max(
            training.frames, is_recurrent * training.sequence_length, self.reading.time_limit or 0
        )
        self._opened: dict[int, Logs] = {}

    def of(self, context: StepContext, policy: Policy | None) -> Logs:
        """Read as for this policy, if there is one yet."""
        if context.run not in self._opened:
            with silenced():
                logs = self._open(context.run, result_of(context, "ingest"), spec_of(policy))
            self._opened = {context.run: logs}
        return self._opened[context.run]

    def _open(self, run: int, ingested: Record, spec: LogSpec | None) -> Logs:
        """Parts around the window only tell how episodes begin and go on.

        An episode that began earlier gets the rows that its views need, which are not trained on.
        """
        folder, parts, schedule = rows_folder(self.project), ingested["parts"], self.config.schedule
        periods, memory = schedule.window_of(run), self.config.training.memory
        inside = [folder / part["file"] for part in parts if part["period"] in periods]
        if inside[0].is_dir():  # Whole episodes, played in an environment.
            return read(inside, memory=memory)
        columns = columns_of(folder, parts, periods)
        own = recent_outcomes(self.reading, schedule.end(periods.start - 1))
        served = fitting(ReadOptions.parse(ingested["served_roles"]), columns, COLUMN_ROLES)
        options = served.replace(**fitting(own, columns, (*COLUMN_LISTS, *COLUMN_ROLES)).given())
        if options.terminated is None and "terminated" in columns:
            options = options.replace(
                terminated="terminated"
            )  # Even while no episode has ended yet.
        history, later_keys = [], np.zeros(0, np.int64)
        if (ingested["roles"] | ingested["served_roles"]).get("episode"):
            before = [part for part in parts if part["period"] < periods.start]
            scratch = work_folder(self.project, run)
            history = _write_history(folder, before, _keys(inside), self._earlier_rows, scratch)
            if options.ends in ("terminated", "truncated") and not (
                options.terminated or options.idle
            ):
                later_keys = _keys(
                    [folder / p["file"] for p in parts if p["period"] >= periods.stop]
                )
        carrying = options.replace(extras=(*options.extras, PERIOD, KEY), format=None)
        now = schedule.end(periods[-1])
        try:
            logs = read([*history, *inside], spec=spec, memory=memory, now=now, **carrying.given())
        except LogError as error:
            raise LogError(_in_users_terms(str(error), folder, parts)) from None
        logs.warnings[:] = [_in_users_terms(text, folder, parts) for text in logs.warnings]
        return logs.map(partial(_cut_to_window, periods.start, later_keys))


def spec_of(policy: Policy | None) -> LogSpec | None:
    """Several policies each know only their own agents' columns."""
    subpolicies = list(policy.subpolicies.values()) if policy else []
    return subpolicies[0].spec if len(subpolicies) == 1 else None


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
