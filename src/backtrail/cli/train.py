"""`backtrail train`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from backtrail.cli.flags import with_flags
from backtrail.cli.output import JsonFlag, say, show, show_json, show_table
from backtrail.spec import ReadOptions, TrainOptions

_KEYS = (
    "algorithm",
    "rows",
    "updates",
    "global_step",
    "seconds",
    "updates_per_second",
    "parameters",
    "chosen",
    "candidates",
    "rules",
    "evaluation",
)


@with_flags("reading", ReadOptions, "Roles and reading")
@with_flags("options", TrainOptions, "Training")
def train(
    logs: Annotated[list[str], typer.Argument(help="Files, folders, globs or URLs.")],
    out: Annotated[str, typer.Option(help="The folder for the policy.", metavar="POLICY")],
    reading: ReadOptions,
    options: TrainOptions,
    start: Annotated[
        str | None, typer.Option("--from", help="An earlier policy to continue.", metavar="POLICY")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run.")] = False,
    json: JsonFlag = False,
) -> None:
    """Learn a policy from logs."""
    from backtrail.jobs.training import train_from
    from backtrail.storage import Location

    try:
        policy = train_from(logs, reading, options, out, start, resume, progress=True, objects={})
    except KeyboardInterrupt:
        say("Interrupted. Run the same command with --resume to go on.")
        raise typer.Exit(1) from None
    record = policy.training
    if json:
        result = {key: record[key] for key in _KEYS if key in record}
        show_json({"policy": str(Location(out)), **result})
        return
    if record.get("rules"):
        from backtrail.learners.rules import as_lines

        show("\n".join([*as_lines(record["rules"]), ""]))
    if "evaluation" in record:
        from backtrail.cli.evaluate import show_evaluation

        if record["algorithm"] == "auto":
            _show_candidates(record["candidates"])
        show_evaluation(record["evaluation"])
    show(f"Saved the policy to {Location(out)}: {_work_done(record)}.")


def _show_candidates(table: Sequence[Mapping[str, Any]]) -> None:
    from backtrail.evaluation import Interval

    columns: dict[str, list[Any]] = {
        "Weight": [f"{row['weight']:.0%}" if "weight" in row else "" for row in table],
        "Gain on held-out users": [
            "" if row["difference"]["estimate"] is None else Interval(**row["difference"])
            for row in table
        ],
        "Mean return": [
            f"{row['score']:.4g}"
            if row["score"] is not None and row["difference"]["estimate"] is None
            else ""
            for row in table
        ],
        "Note": [row["note"] or ("chosen" if row["chosen"] else "") for row in table],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    if len(columns) > 1:
        show(
            "The policy is a weighted sum of these models. For its gain, go by the verdict below."
            if table[-1]["chosen"] and "Weight" in columns
            else "How the candidates compared. For the policy's gain, go by the verdict below."
        )
    names = [row["name"] for row in table]
    if any("own effects: " in name for name in names):
        show("The models of the actions' features add up to 100%, and so do those of own effects.")
    show_table(["Candidate", *columns], zip(names, *columns.values(), strict=True))
    show()


def _work_done(record: Mapping[str, Any]) -> str:
    used, rows = record.get("training_rows", record["rows"]), record["rows"]
    has_network = record["updates"] and record.get("chosen") != "stack"
    how = f"{record['updates']:,} updates" if has_network else "fitted"
    what = f"{rows:,} rows" if used == rows else f"{used:,} of the {rows:,} rows"
    return f"{record['algorithm']}, {how} on {what} in {record['seconds']:.1f} s"
