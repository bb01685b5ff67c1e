"""The ingest step: what is new in the logs, from files, a server, a function or an environment."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column
from backtrail.logs import raw_rows, read
from backtrail.pipeline import sources
from backtrail.pipeline.chances import marked_by_policy, written_by_any
from backtrail.pipeline.config import Config, Simulation
from backtrail.pipeline.history import discard
from backtrail.pipeline.layout import CONFIG
from backtrail.pipeline.live import read_promotions, whole_policy
from backtrail.pipeline.rows import PERIOD, RowStore
from backtrail.pipeline.steps import StepContext
from backtrail.pipeline.window import silenced
from backtrail.spec import LogError, OptionError, ReadOptions
from backtrail.storage import LogFile
from backtrail.tables.details import content_of, with_details
from backtrail.tables.format import known_formats

_SERVED = "the decision log"
_ENOUGH_TO_DATE = ("episode", "format", "read_option", "storage_option")
_EPISODES_PER_RUN = 10**8


class Ingest:
    """Serves the runs of one call of `run`, and lists the logs once for all of them."""

    def __init__(self, project: Path, config: Config, fetch: sources.Fetch | None) -> None:
        self.project, self.config = project, config
        self.fetch = fetch or sources.period_query(project, config)
        self.schedule, self.options = config.schedule, config.reading(project)
        reading = [
            [self.schedule.end(0), self.schedule.end(1), self.schedule.timezone],
            [config.source.dated_by, self.options.time, self.options.agent, *self.options.episode],
            self.options.read_option,
        ]
        self.store = RowStore(project, json.loads(json.dumps(reading, default=str)), self._marked)
        self._waiting: list[LogFile] | None = None

    @cached_property
    def _listing(self) -> tuple[list[LogFile], list[LogFile]]:
        return sources.list_sources(self.project, self.config)

    def check(self) -> None:
        """Refuse, before any run begins, a project that has no logs or cannot tell their ends."""
        if self.fetch or self.config.simulation:
            return
        served = self._listing[1]
        if not self.config.source.paths and not served:
            raise OptionError(
                f"{self.project / CONFIG}: say where the logs come from. Give path or function under "
                "[logs], or add [simulation]."
            )
        if self.options.episode and not (served or self.store.roles):
            # A column named after its role needs no key in the config.
            rows = next(filter(None, map(self._raw, self._changed_files())), None)
            sources.check_ends(self.options, rows[0].column_names if rows else (), self.project)

    def __call__(self, context: StepContext) -> dict[str, Any]:
        """Bring the rows up to date, and name the parts that this run is to use."""
        run, store, summary = context.run, self.store, {}
        periods = self.schedule.window_of(run)
        oldest = periods.start - self.schedule.history
        lost = store.drop_damaged(oldest, periods.stop - 1 + self.schedule.history)
        notes = [
            f"The project's copy of period {part['period']} was damaged ({part['file']}). Its rows "
            "are read again if their source still has them."
            for part in lost
        ]
        if lost:
            self._waiting = None
        before = sum(part["rows"] for part in store.parts(1, periods.start - 1))
        if self.fetch:
            again = periods if store.is_new else [part["period"] for part in lost]
            notes += self._from_function(self.fetch, run, again)
        elif self.config.simulation:
            summary = self._from_environment(self.config.simulation, context)
        else:
            notes += self._from_files(run, oldest)
        if self.fetch or not self.config.simulation:
            notes += self._from_server(periods.start, run)
        store.save()
        store.is_new = False
        if (late := sum(part["rows"] for part in store.parts(1, periods.start - 1)) - before) > 0:
            notes.append(f"{late:,} rows arrived after their periods had left the window.")
        return {
            "parts": store.parts(oldest, periods.stop - 1 + self.schedule.history),
            "roles": store.roles,
            "served_roles": store.served_roles,
            "summary": summary,
            "warnings": notes,
        }

    def _from_files(self, run: int, oldest: int) -> Iterator[str]:
        files, self._waiting = self._changed_files() if self._waiting is None else self._waiting, []
        names = {digest: name for name, (*_, digest) in self.store.files.items()}
        early = 0
        for file in files:
            name = self._name(file)
            digest = hashlib.sha256(f"{file.digest()}{file.partitions}".encode()).hexdigest()[:24]
            if names.get(digest, name) != name:
                yield f"{name} was delivered before, as {names[digest]}, and counts once."
            elif digest not in names and (rows := self._raw(file)):
                table, times = rows
                periods = self._periods(name, times)
                try:
                    table, roles = self._checked(file, table)
                except LogError as error:
                    if periods.min() <= run:
                        raise _with_config_hint(error) from None
                    self._waiting.append(file)  # A faulty file holds up no run before its own.
                    continue
                if file.is_delta_table:  # Each version holds all rows, and may have deleted some.
                    self.store.forget(name, oldest)
                yield from self.store.add(name, table, times, periods, roles, oldest)
                names[digest] = name
                early += int((periods < 1).sum())
            self.store.files[name] = [file.size, file.modified, digest]
            file.release()
        if early:
            yield f"{early:,} rows are dated before the project's start, and are not trained on."

    def _changed_files(self) -> list[LogFile]:
        def is_changed(file: LogFile) -> bool:
            known = self.store.files.get(self._name(file), [])
            return file.modified is None or known[:2] != [file.size, file.modified]

        files = list(filter(is_changed, self._listing[0]))
        for format in known_formats() if files else ():
            files = format.choose(files) if format.choose else files
        return files

    def _name(self, file: LogFile) -> str:
        """Relative where it can be, so that a project may be moved."""
        return file.name.removeprefix(f"{self.project}/")

    def _from_function(self, fetch: sources.Fetch, run: int, again: Iterable[int]) -> Iterator[str]:
        kind = "query" if self.config.read.query else "ingest function"
        first = max(run - self.schedule.lag - self.config.source.refresh, 1)
        for period in sorted({*again, *range(first, run + 1)}):
            name, start = f"the rows of period {period}", self.schedule.end(period - 1)
            given = fetch(start, self.schedule.end(period))
            try:
                if given is None or not (rows := self._raw(given)):
                    continue
                table, roles = self._checked(rows[0], rows[0])
            except LogError as error:
                raise LogError(f"From the {kind}, {name}: {error}") from None
            if (times := rows[1]) is None:
                times = np.full(table.num_rows, start.replace(tzinfo=None), "M8[us]")
            inside = self.schedule.periods_of(times) == period
            if not inside.all():
                yield f"Of {name}, {(~inside).sum():,} are dated outside it, and are left out."
            periods = np.full(inside.sum(), period)
            self.store.put(name, table.filter(inside), times[inside], periods, roles)

    def _from_server(self, first: int, run: int) -> Iterator[str]:
        """The whole window is read again, since a reward may come at any time."""
        if not (logs := self._listing[1]):
            return
        keyed = bool(self.options.episode or self.store.roles.get("episode"))
        for period in range(first, run + 1):
            since, until = self.schedule.end(period - 1), self.schedule.end(period)
            table, roles = sources.served_rows(logs, since, until, keyed, self.options)
            if table.num_rows:
                times, periods = table[roles.time].to_numpy(), np.full(table.num_rows, period)
                self.store.put(_SERVED, table, times, periods, roles)
                self.store.served_roles = roles.model_dump(mode="json", exclude_unset=True)
        if {part["source"] == _SERVED for part in self.store.parts(run, run)} == {True, False}:
            yield (
                f"Period {run} has rows from both the server's decision log and your own logs. If "
                "yours hold the served decisions too, set served = false under [logs]."
            )

    def _from_environment(self, simulation: Simulation, context: StepContext) -> dict[str, Any]:
        from backtrail.rollouts import rollout

        run = context.run
        played = rollout(
            context.live_policy or "random",
            simulation.env,
            episodes=simulation.episodes,
            steps=simulation.steps,
            seed=run * _EPISODES_PER_RUN + self.config.training.seed * 100_003,
            noise_correlation=simulation.noise_correlation,
            env_options=simulation.env_options,
        )
        logs, file = played.logs(), f"{run}/played"
        if (self.store.folder / file).exists():
            discard(self.store.folder / file)
        dated = logs.map(lambda e: e.replace(extras={**e.extras, PERIOD: np.full(e.rows, run)}))
        dated.write(self.store.folder / file)
        self.store.list_part({"period": run, "file": file, "rows": logs.rows, "source": "played"})
        return {"played_return": played.mean_return}

    def _marked(self, rows: pa.Table, roles: ReadOptions) -> pa.Table:
        """The output of `act` looks like any other file, so it is known by its propensities."""
        if self.options.propensity_of is None:
            return rows
        recent = read_promotions(self.project).stack[-2:]
        policies = [policy for run in recent if (policy := whole_policy(self.project, run))]
        with silenced():
            is_own = policies and written_by_any(policies, rows, roles)
        return marked_by_policy(rows) if is_own else rows

    def _raw(self, source: Any) -> tuple[pa.Table, Any] | None:
        """A delivery's rows and their times, unless it is empty."""
        dating = self.config.source.dated_by or self.options.time
        given = {k: v for k, v in self.options.given().items() if k in _ENOUGH_TO_DATE}
        options = ReadOptions.parse(given | {"time": dating})
        try:
            with silenced():
                return raw_rows(source, options)
        except LogError as error:
            if "no rows" in str(error):
                return None
            raise

    def _periods(self, name: str, times: Column | None) -> Column:
        if times is None:
            raise OptionError(
                f"{name}: its rows cannot be put in periods. Under [logs] in {CONFIG}, name a column "
                "of dates or times as `time`, or as `dated_by` if `time` only counts steps."
            )
        return self.schedule.periods_of(times)

    def _checked(self, source: Any, table: pa.Table) -> tuple[pa.Table, ReadOptions]:
        """Read a delivery by itself before it is stored, so that an error names its own row.

        Its rows keep today's action table, since a later one may drop or change their actions.
        """
        options = sources.fitting(self.options, table.column_names, sources.COLUMN_LISTS)
        with silenced():
            logs = read(source, **sources.without_outcomes(options).given())
        roles = logs.options
        sources.check_ends(roles, table.column_names, self.project)
        self.store.roles = {"format": roles.format, "episode": [*roles.episode]}
        if logs.action_table and not content_of((), table.schema).action_table:
            table = with_details(table, action_table=logs.action_table)
        return table, roles


def _with_config_hint(error: LogError) -> LogError:
    """Reading's messages name flags, which `run` does not take."""
    if " --" not in str(error):
        return error
    return LogError(f"{error} In a project, such flags are keys under [logs] in {CONFIG}.")
