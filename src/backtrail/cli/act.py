"""`backtrail act`: a policy's decision for every row of a table."""

import time
from typing import Annotated

import typer

from backtrail.cli.flags import ExploreFlag, SampleFlag, with_flags
from backtrail.cli.output import JsonFlag, show, show_json
from backtrail.spec import ReadOptions, warn


@with_flags("options", ReadOptions, "Roles (default: those the policy remembers)")
def act(
    policy: Annotated[
        str, typer.Argument(help="The policy's folder, uniform, always:LABEL or column:NAME.")
    ],
    rows: Annotated[
        list[str], typer.Argument(help="Files, folders, globs, URLs or a database with the rows.")
    ],
    out: Annotated[str, typer.Option(help="The file to write: .csv, .parquet, .jsonl or .xlsx.")],
    options: ReadOptions,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add p_<label> for every action.")
    ] = False,
    scores: Annotated[
        bool, typer.Option("--scores", help="Add score_<label>: every action's predicted value.")
    ] = False,
    at_most: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LABEL=N", help="Give an action to at most N rows: those that gain most."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Fixes the draws. Default: new ones each time.")
    ] = None,
    sample: SampleFlag = None,
    explore: ExploreFlag = None,
    no_escape: Annotated[
        bool,
        typer.Option("--no-escape", help="Leave text that a spreadsheet would run as a formula."),
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Decide an action for every row, and write the rows back with it and its propensity."""
    from backtrail.policy import as_policy
    from backtrail.policy.act_options import ActOptions
    from backtrail.policy.tables import act_on_table, check_output, with_columns
    from backtrail.storage import Location
    from backtrail.tables.writing import escape_note, table_format, write_table

    started, format, storage = time.perf_counter(), table_format(out), options.storage_option
    loaded = as_policy(policy, options).with_rule(sample, explore)
    asked = ActOptions(loaded.agents, loaded.training, probabilities, scores, at_most, seed)
    check_output(loaded.agents, rows, out, options)
    acted = act_on_table(loaded.agents, rows, options, asked)
    given = acted.rows.spelled if format in ("csv", "tsv") else acted.rows.table
    table = with_columns(given, acted.output, acted.decisions)
    messages = list(acted.notes.messages())
    if escaped := write_table(table, out, not no_escape, storage_options=storage):
        messages.append(escape_note(escaped, out))
        warn(messages[-1])
    counts = acted.counts()
    if json:
        show_json(
            {
                "out": str(Location(out)),
                "rows": table.num_rows,
                "columns": table.column_names,
                "policy_version": loaded.version,
                "actions": counts,
                "unseen": sum(acted.notes.unseen.values()),
                "unseen_by_feature": acted.notes.unseen,
                "warnings": messages,
                "seconds": time.perf_counter() - started,
            }
        )
        return
    show(f"Wrote {table.num_rows:,} decision{'s' * (table.num_rows != 1)} to {Location(out)}.")
    if shares := [
        f"{label} {count / table.num_rows:.1%}" for label, count in counts.items() if count
    ]:
        show("Actions: " + ", ".join(shares[:12]) + (", ..." if shares[12:] else ""))
