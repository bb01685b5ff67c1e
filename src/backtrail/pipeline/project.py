"""A recurring project: its runs, their history and its live policy."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from filelock import FileLock, Timeout

from backtrail.pipeline import history, live, promotion, wording
from backtrail.pipeline.config import Config, load_config
from backtrail.pipeline.layout import CONFIG, RUNS, ProjectError, Record, work_folder
from backtrail.pipeline.steps import Need, Step, carry_out, in_order
from backtrail.pipeline.user_code import (
    import_for_loading,
    importable,
    named_object,
    training_objects,
)
from backtrail.spec import ReadOptions, RunError, warn
from backtrail.storage.atomic import write_atomically

if TYPE_CHECKING:
    from backtrail.pipeline.built_in import BuiltInSteps

Time = datetime | date | str | None


class Project:
    """Retrains on a schedule, and makes a new policy live once the logs show it to be better.

    Args:
        path: A folder with a `backtrail.toml`, which every call reads anew.
        ingest: A function from a period's start and end to its rows, in place of the config's
            `path`. It may give a frame, an Arrow table or stream, or a Spark DataFrame.
        steps: Steps of your own, which are added to each run.
        algorithm: As for `train`.
        encoder: As for `train`.
        sampler: As for `train`.
        transforms: As for `train`.
        callbacks: As for `train`.

    Example:
        ```python
        import backtrail as bt

        project = bt.Project.init("project", "decisions.csv")
        for run in project.plan(until="2026-03-04"):
            print(run["id"], run["period"], run["steps"])
        ```
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        ingest: Callable[[datetime, datetime], Any] | None = None,
        steps: Sequence[Step] = (),
        algorithm: Any = None,
        encoder: Any = None,
        sampler: Any = None,
        transforms: Sequence[Any] = (),
        callbacks: Sequence[Any] = (),
    ) -> None:
        self.path = Path(path).resolve()
        if not live.is_project(self.path):
            raise ProjectError(
                f"{path} is no project: it has no {CONFIG}. Make one with: backtrail init {path}"
            )
        self._ingest, self._steps = ingest, tuple(steps)
        self._objects = {"algorithm": algorithm, "encoder": encoder, "sampler": sampler}
        self._objects |= {"transforms": transforms, "callbacks": callbacks}

    def __repr__(self) -> str:
        return f"Project({str(self.path)!r})"

    @classmethod
    def init(cls, path: str | os.PathLike[str], logs: Any = None, **roles: Any) -> Self:
        """Make a project, with a commented `backtrail.toml` for you to check.

        Args:
            path: The folder to make a project.
            logs: The path of some logs. Their first day and the roles not given are guessed.
            **roles: Options of `read`, such as `action="offer"`.
        """
        from backtrail.pipeline.template import config_text

        if live.is_project(path):
            raise ProjectError(
                f"{Path(path) / CONFIG} exists already. Edit it, or delete it first."
            )
        if Path(path).is_file():
            raise ProjectError(f"{path} is a file. Name a folder for the project.")
        write_atomically(
            Path(path) / CONFIG, config_text(Path(path), logs, ReadOptions.parse(roles))
        )
        if logs is None:
            (Path(path) / "logs").mkdir(exist_ok=True)
        return cls(path)

    @property
    def current(self) -> Path | None:
        """The folder of the live policy, or None before the first promotion."""
        return live.live_policy(self.path)

    def plan(self, until: Time = None) -> list[dict[str, Any]]:
        """The runs that `run` would carry out, each with its period, window and steps.

        Args:
            until: The time by which they are due. Default: now.
        """
        with importable(self.path):
            config = load_config(self.path)
            return self._plan(config, until, self._prepare(config, progress=False)[1])

    def run(self, until: Time = None, *, progress: bool = False) -> dict[str, Any]:
        """Carry out, in order, every run that is due and not done.

        Args:
            until: The time by which they are due. Default: now.
            progress: Whether to print how each run goes.

        Returns:
            What `status` gives, with these runs as `plan`.
        """
        config = load_config(self.path)
        history.check_folder(self.path, config.schedule)
        with importable(self.path), self._only_runner():
            built_in, steps = self._prepare(config, progress)
            plan = self._plan(config, until, steps)
            history.mark_folder(self.path)
            if plan:
                _warn_of_risks(config, plan[-1]["id"])
            for planned in plan:
                record = self._carry_out(planned["id"], config, steps)
                if progress:
                    print(
                        f"Run {record['id']} {record['state']}. {record['reason']}", file=sys.stderr
                    )
                if record["state"] == "done":
                    self._tidy(config, built_in)
            self._tidy(config, built_in)
        status = self.status()
        if not plan and (watched := status["live"]) and wording.is_wrong(watched):
            warn(watched["reason"])
        return status | {"plan": plan}

    def status(self) -> dict[str, Any]:
        """The `runs` that were started, the `current` policy and its `live_run`, and `next_due`.

        `live` has that policy's forecast and observed gains, and `outlook` says how long the
        latest verdict will take. `notes` holds what else the user should know, in words.
        """
        config, status = load_config(self.path), self._standing()
        last = history.last_finished(self.path)
        outlook = last and last.get("outlook")
        notes = [wording.of_outlook(outlook)] if outlook else []
        if history.share_held_out(self.path, config.promotion):
            notes.append(wording.HOW_TO_MOVE)
        next_due = config.schedule.end(last["id"] + 1 if last else 1).isoformat()
        return status | {"next_due": next_due, "outlook": outlook, "notes": notes}

    def _standing(self) -> dict[str, Any]:
        """The status less what needs the config, since a mistake there must not stop a rollback."""
        history.check_folder(self.path)
        runs, current = history.history(self.path), self.current
        stack = live.read_promotions(self.path).stack
        return {
            "project": self.path.name,
            "runs": [{key: run[key] for key in run if key != "watch"} for run in runs],
            "current": current and str(current),
            "live_run": stack[-1] if stack else None,
            "live": history.account_of_live(runs, stack),
        }

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the status as a page, with the gain of each run.

        Args:
            path: The HTML file to write.
        """
        from backtrail.reports import status_page

        write_atomically(path, status_page(wording.for_page(self.status())))

    def promote(self, run: int | None = None) -> dict[str, Any]:
        """Make a run's policy live, whatever the evidence.

        Args:
            run: Its number. 0 is a model of the original logging policy.
                Default: the latest trained.
        """
        self._standing()  # If the answer cannot be given, nothing is switched.
        import_for_loading(self.path)
        promotion.promote_by_hand(self.path, run)
        return self._standing()

    def rollback(self, *, clear: bool = False) -> dict[str, Any]:
        """Go back to the policy that was live before.

        Args:
            clear: Leave no policy live instead.
        """
        self._standing()  # If the answer cannot be given, nothing is switched.
        import_for_loading(self.path)
        promotion.roll_back(self.path, clear)
        return self._standing()

    def _prepare(self, config: Config, progress: bool) -> tuple["BuiltInSteps", list[Step]]:
        from backtrail.pipeline.built_in import BuiltInSteps

        find, function = partial(named_object, project=self.path), config.source.function
        fetch = self._ingest or (find(function) if function else None)
        objects = training_objects(self.path, config, self._objects)
        built_in = BuiltInSteps(self.path, config, fetch, objects, progress)
        built_in.ingest.check()
        named = [
            Step(s.name, find(s.function), [Need(**dict(n)) for n in s.needs], s.state)
            for s in config.steps
        ]
        return built_in, in_order([*built_in.steps(), *named, *self._steps])

    def _plan(self, config: Config, until: Time, steps: Sequence[Step]) -> list[Record]:
        schedule = config.schedule
        history.check_folder(self.path, schedule)
        last = history.last_finished(self.path)
        due = schedule.due(datetime.now(UTC) if until is None else schedule.moment(until))
        return [
            history.planned(schedule, run) | {"steps": [step.name for step in steps]}
            for run in range(last["id"] + 1 if last else 1, due + 1)
        ]

    @contextmanager
    def _only_runner(self) -> Iterator[None]:
        """The system frees this lock when its holder dies, however it does."""
        (self.path / RUNS).mkdir(exist_ok=True)
        try:
            lock = FileLock(self.path / RUNS / "run.lock", timeout=0).acquire()
        except Timeout:
            raise RunError(
                f"{self.path} is locked: another `backtrail run` is already running. "
                "It will do the runs that were due when it started."
            ) from None
        with lock:
            yield

    def _carry_out(self, run: int, config: Config, steps: Sequence[Step]) -> Record:
        before = history.read_run(self.path, run - 1)
        handed_on: Mapping[str, Any] = before["handed_on"] if before else {}
        record = history.begin_run(self.path, run, config, before)
        period = (config.schedule.end(run - 1), config.schedule.end(run))
        done: dict[str, Record] = {}
        try:
            for step in steps:
                done[step.name] = carry_out(
                    step, self.path, run, period, handed_on.get(step.name, {})
                )
                known, record = record["warnings"], history.summed_up(record, done)
                for message in record["warnings"][len(known) :]:
                    warn(f"run {run}: {message}")
        except Exception as error:
            reason = f"The step {step.name!r} failed: {error}"
            with suppress(OSError):  # The disk may be full.
                history.write_run(self.path, record | {"state": "failed", "reason": reason})
            raise
        if work_folder(self.path, run).exists():
            history.discard(work_folder(self.path, run))
        record["state"] = "skipped" if done["train"]["skipped"] else "done"
        record["handed_on"] = {**handed_on, **{name: one["state"] for name, one in done.items()}}
        history.write_run(self.path, record)
        return record

    def _tidy(self, config: Config, built_in: "BuiltInSteps") -> None:
        """Clear away what kills left behind, and what the retention setting lets go."""
        schedule, last, oldest = config.schedule, history.last_finished(self.path), None
        if last and schedule.keep:
            states = last["handed_on"]
            judged = states.get("evaluate", {}).get("gate", {}).get("needed", [])
            history.prune(
                self.path, last["id"] - schedule.keep + 1, [states["train"]["latest"], *judged]
            )
            oldest = schedule.window_of(last["id"]).start - schedule.history
        built_in.ingest.store.tidy(oldest)
        with live.holding_switch(self.path) as promotions:
            history.sweep(self.path / RUNS, self.path / RUNS / "rows")
            live.point_link(self.path, promotions)


def _warn_of_risks(config: Config, last_run: int) -> None:
    if not config.training.explore and not config.training.sample:
        warn(
            "With explore = 0 the live policy does no exploration, so later policies cannot be "
            "judged from its logs. Set explore under [training] to 0.1 or so."
        )
    if not config.simulation and config.schedule.end(last_run) > datetime.now(UTC):
        warn(
            f"Period {last_run} has not ended yet, and its run will not be done again when it has."
        )
