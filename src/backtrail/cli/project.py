"""`init`, `run`, `status`, `promote` and `rollback`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from backtrail.cli.flags import with_flags
from backtrail.cli.output import JsonFlag, show, show_json, show_table
from backtrail.spec import ReadOptions

ProjectFolder = Annotated[Path, typer.Argument(help="The folder with backtrail.toml.")]
_SHOWN_RUNS = 30


@with_flags("roles", ReadOptions, "Roles and reading")
def init(
    project: Annotated[Path, typer.Argument(help="The folder to make a project.")],
    roles: ReadOptions,
    logs: Annotated[str | None, typer.Argument(help="Logs to guess roles and start from.")] = None,
    logs_flag: Annotated[str | None, typer.Option("--logs", help="The same, as a flag.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a commented backtrail.toml for recurring runs."""
    from backtrail.pipeline import Project

    config = Project.init(project, logs or logs_flag, **roles.given()).path / "backtrail.toml"
    if as_json:
        show_json({"config": str(config)})
    else:
        show(f"Wrote {config}. Check it, then see the plan with: backtrail run {project} --dry-run")


def run(
    project: ProjectFolder,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Do the runs due by then. Default: now.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Carry out every run that is due and not done."""
    from backtrail.pipeline import Project

    opened = Project(project)
    result = opened.status() if dry_run else opened.run(until, progress=True)
    if dry_run:
        result["plan"] = opened.plan(until)
    if as_json:
        show_json(result)
    elif not result["plan"]:
        show(f"No run is due. The next one is at {result['next_due']}.")
    elif dry_run:
        show_table(["run", "from", "to", "trains on periods", "steps"], map(_plan, result["plan"]))
    else:
        _show_status(result, len(result["plan"]))


def status(
    project: ProjectFolder,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page with the trend.")
    ] = None,
    every_run: Annotated[
        bool, typer.Option("--all", help=f"Show more than the last {_SHOWN_RUNS} runs.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a project's runs and its live policy."""
    from backtrail.pipeline import Project

    opened = Project(project)
    result = opened.status()
    if report:
        opened.report(report)
    if as_json:
        show_json(result)
    else:
        _show_status(result, len(result["runs"]) if every_run else _SHOWN_RUNS, with_warnings=True)


def promote(
    project: ProjectFolder,
    number: Annotated[
        int | None,
        typer.Argument(
            metavar="[RUN]",
            help="Default: the latest trained. 0: a model of the original logging policy.",
        ),
    ] = None,
    number_flag: Annotated[int | None, typer.Option("--run", help="The same, as a flag.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a run's policy live, whatever the evidence."""
    from backtrail.pipeline import Project

    result = Project(project).promote(number_flag if number is None else number)
    show_json(result) if as_json else _show_live(result)


def rollback(
    project: ProjectFolder,
    clear: Annotated[bool, typer.Option("--clear", help="Leave no policy live.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Go back to the policy that was live before."""
    from backtrail.pipeline import Project

    result = Project(project).rollback(clear=clear)
    show_json(result) if as_json else _show_live(result)


def _plan(planned: Mapping[str, Any]) -> list[object]:
    window = planned["window"]
    periods = f"{window[0]} to {window[-1]}" if len(window) > 1 else next(iter(window), "none")
    return [planned["id"], *planned["period"], periods, ", ".join(planned["steps"])]


def _show_status(result: Mapping[str, Any], latest: int, with_warnings: bool = False) -> None:
    from backtrail.pipeline.wording import with_range

    has_updates = any(one["global_step"] for one in result["runs"])

    def row(one: Mapping[str, Any]) -> list[object]:
        gain = one.get("difference")
        return [
            one["id"],
            one["period"][0][:16].replace("T", " "),
            one["state"],
            f"{one['rows']:,}",
            *([f"{one['global_step']:,}"] if has_updates else []),
            one["verdict"] or "",
            with_range(gain) if gain and gain["estimate"] else "",
            "rolled back" if one["rolled_back"] else "yes" if one["promoted"] else "no",
        ]

    if runs := result["runs"]:
        updates = ["updates"] if has_updates else []
        header = ["run", "from (UTC)", "state", "rows", *updates, "verdict", "gain", "promoted"]
        show_table(header, map(row, runs[-latest:]))
        show(f"\nRun {runs[-1]['id']}: {runs[-1]['reason'] or 'It has not finished.'}")
        for finding in runs[-1]["warnings"] if with_warnings else ():
            show(f"- {finding}")
    else:
        show(f"No runs yet. The first is due at {result['next_due']}.")
    for note in result["notes"]:
        show(note)
    _show_live(result)


def _show_live(result: Mapping[str, Any]) -> None:
    from backtrail.pipeline.layout import name_of_run
    from backtrail.pipeline.wording import gains_of, with_range

    if not (live := result["live"]):
        show("No policy is live.")
        return
    show(f"{name_of_run(result['live_run']).capitalize()} is live: {result['current']}")
    if gains := gains_of(live):
        show_table(
            ["its gain", "estimate (95% interval)"],
            [[label, with_range(gain)] for label, gain in gains],
        )
    show(live["reason"])
