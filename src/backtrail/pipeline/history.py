"""The record of each run: starting one, summing it up, listing all, and pruning old files."""

import shutil
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from backtrail.pipeline import wording
from backtrail.pipeline.config import Config, Promotion
from backtrail.pipeline.layout import (
    CLONE,
    CONFIG,
    RUNS,
    ProjectError,
    Record,
    read_record,
    run_folder,
    write_record,
)
from backtrail.pipeline.live import holding_switch, read_promotions
from backtrail.pipeline.schedule import Schedule
from backtrail.pipeline.steps import read_step
from backtrail.storage.atomic import atomic_path

FINISHED = ("done", "skipped")
_RUN, _SETTINGS, _MARK = "run.json", "config.json", "format.json"
_FIRST_HELD_OUT = 0.3
"""What a project of format version 1 holds out by default."""


def started_runs(project: Path) -> list[int]:
    folders = (project / RUNS).glob("[0-9]*")
    return sorted(int(folder.name) for folder in folders if folder.name.isdigit())


def read_run(project: Path, run: int) -> Record | None:
    return read_record(run_folder(project, run) / _RUN)


def write_run(project: Path, record: Record) -> None:
    write_record(run_folder(project, record["id"]) / _RUN, record)


def last_finished(project: Path) -> Record | None:
    for run in reversed(started_runs(project)):
        record = read_run(project, run)
        if record and record["state"] in FINISHED:
            return record
    return None


def check_folder(project: Path, schedule: Schedule | None = None) -> None:
    """Refuse runs of a newer format, or a schedule under which their numbers mean other periods."""
    mark = project / RUNS / _MARK
    if read_record(mark) is None and not mark.exists() and started_runs(project):
        raise ProjectError(f"{project / RUNS} was not made by backtrail. Move it aside.")
    last = last_finished(project)
    if schedule and last and planned(schedule, last["id"])["period"] != last["period"]:
        raise ProjectError(
            f"{project / CONFIG}: start, every or timezone has changed. Run {last['id']} covered "
            f"{' to '.join(last['period'])}. Restore them, or move {project / RUNS} aside to begin again."
        )


def mark_folder(project: Path) -> None:
    if not started_runs(project):
        write_record(project / RUNS / _MARK, {"held_out": 0})


def share_held_out(project: Path, promotion: Promotion) -> float:
    """Unless its config says otherwise, a project keeps the gate that it began with."""
    if promotion.rule == "always":
        return 0.0
    if promotion.held_out is not None or not started_runs(project):
        return promotion.held_out or 0.0
    return float((read_record(project / RUNS / _MARK) or {}).get("held_out", _FIRST_HELD_OUT))


def planned(schedule: Schedule, run: int) -> Record:
    """A run's number, the start and end of its period, and the periods that it trains on."""
    return {
        "id": run,
        "period": [schedule.end(period).isoformat() for period in (run - 1, run)],
        "window": list(schedule.window_of(run)),
    }


def begin_run(project: Path, run: int, config: Config, before: Record | None) -> Record:
    """Make the run's folder, or take up what an interrupted attempt left in it."""
    folder, settings = run_folder(project, run), config.to_dict()
    record = planned(config.schedule, run) | _blank("unfinished", None)
    record["global_step"] = before["global_step"] if before else 0
    with holding_switch(project) as promotions:
        if folder.exists() and run not in promotions.ever and _is_stale(project, run, settings):
            discard(folder)
    sweep(folder)
    if not folder.exists():
        with atomic_path(folder) as draft:
            write_record(draft / _SETTINGS, settings)
            write_record(draft / _RUN, record)
    return record


def _blank(state: str, reason: str | None) -> Record:
    nothing: Record = {"rows": 0, "global_step": 0, "verdict": None, "warnings": []}
    return {"state": state, "reason": reason, **nothing}


def _is_stale(project: Path, run: int, settings: Record) -> bool:
    """Whether the user may have changed the config or the logs to get past an error."""
    stored = read_record(run_folder(project, run) / _SETTINGS) or {}
    failed = (read_run(project, run) or {}).get("state") == "failed"
    changed = any(stored.get(table) != settings[table] for table in settings if table != "steps")
    return changed or (failed and read_step(project, run, "train") is None)


def summed_up(record: Record, steps: Mapping[str, Record]) -> Record:
    """The record with what the steps so far have found. Only the built-in ones add to its keys."""
    summary = record | {"steps": {name: step["skipped"] or "done" for name, step in steps.items()}}
    for name in ("ingest", "train", "evaluate", "promote"):
        result = (steps.get(name) or {}).get("result") or {}
        summary |= result.get("summary", {})
        summary["warnings"] = [*dict.fromkeys(summary["warnings"] + result.get("warnings", []))]
    if reason := steps.get("train", {}).get("skipped"):
        summary["reason"] = reason
    return summary


def history(project: Path) -> list[Record]:
    """Every run that was started, as `status` gives it."""
    promotions, runs = read_promotions(project), []
    ever, standing = set(promotions.ever), set(promotions.stack)
    for run in started_runs(project):
        record = read_run(project, run) or _damaged(project, run)
        record.pop("handed_on", None)
        report = run_folder(project, run) / "evaluate" / "report.html"
        record["promoted"] = run in ever
        record["rolled_back"] = run in ever and run not in standing
        record["report"] = str(report) if report.is_file() else None
        runs.append(record)
    return runs


def account_of_live(runs: Sequence[Record], stack: Sequence[int]) -> Record | None:
    """The live policy's forecast, and what the watch has seen since it last went live."""
    if not stack:
        return None
    live, unknown = stack[-1], dict.fromkeys(("estimate", "low", "high"))
    own = next((run for run in runs if run["id"] == live), {})
    account: Record = {
        "forecast": own.get("forecast") or own.get("difference") or unknown,
        "observed": unknown,
        "over_start": unknown,
        "verdict": "unclear",
        "against": stack[-2] if len(stack) > 1 else CLONE,
        "since": None,
        "broken_limits": [],
    }
    watch = next((run["watch"] for run in reversed(runs) if "watch" in run), None)
    if not (watch and watch["stack"] == list(stack)):
        watch = {"run": live}
    account |= {key: watch[key] for key in account.keys() & watch.keys()}
    return account | {"reason": wording.of_live(account | watch)}


def _damaged(project: Path, run: int) -> Record:
    reason = f"Its record, {run_folder(project, run) / _RUN}, is damaged."
    return {"id": run, "period": ["", ""], "window": [], **_blank("damaged", reason)}


def prune(project: Path, before_run: int, spared: Collection[int | None]) -> None:
    """Delete the files of earlier runs, but for their records, the live policy and the one before it."""
    with holding_switch(project) as promotions:
        kept = {*promotions.stack[-2:], *spared}
        for run in started_runs(project):
            if run < before_run and run not in kept:
                for path in list(run_folder(project, run).glob("*/")):
                    discard(path)


def discard(folder: Path) -> None:
    """Delete a folder so that a kill leaves it whole or gone."""
    aside = folder.with_name(f".{uuid.uuid4().hex}.partial")
    folder.rename(aside)
    shutil.rmtree(aside)


def sweep(*folders: Path) -> None:
    """Delete the drafts that a kill left. Only the holder of the run lock may."""
    for folder in folders:
        for path in folder.glob(".*.partial"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
