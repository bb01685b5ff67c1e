"""`backtrail act`: a policy's decision for every row of a table."""

import time
from itertools import chain
from typing import Annotated

import typer

from backtrail.cli.flags import ExploreFlag, SampleFlag, with_flags
from backtrail.cli.output import JsonFlag, show, show_json
from backtrail.spec import ReadOptions, warn

_SHOWN = 12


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
    from backtrail.policy.act_options import ActOptions
    from backtrail.policy.policy_like import with_actions_on_offer
    from backtrail.policy.tables import act_on_table, check_output
    from backtrail.storage import Location
    from backtrail.tables.writing import escape_note, table_format, write_table

    started, format, storage = time.perf_counter(), table_format(out), options.storage_option
    loaded = with_actions_on_offer(policy, options).with_rule(sample, explore)
    asked = ActOptions(loaded.agents, loaded.training, probabilities, scores, at_most, seed)
    check_output(loaded.agents, [*rows, *filter(None, [options.action_table])], out, options)
    acted = act_on_table(loaded.agents, rows, options, asked, in_blocks=True)
    given = acted.rows.spelled if format in ("csv", "tsv") else acted.rows.table
    first = next(blocks := acted.blocks(given))
    count, columns = given.num_rows, first.column_names
    table = first if first.num_rows == count else chain([first], blocks)
    messages = list(acted.notes.messages())
    if escaped := write_table(table, out, not no_escape, storage_options=storage):
        messages.append(escape_note(escaped, out))
        warn(messages[-1])
    counts = acted.counts()
    if json:
        show_json(
            {
                "out": str(Location(out)),
                "rows": count,
                "columns": columns,
                "policy_version": loaded.version,
                "actions": counts,
                "unseen": sum(acted.notes.unseen.values()),
                "unseen_by_feature": acted.notes.unseen,
                "warnings": messages,
                "seconds": time.perf_counter() - started,
            }
        )
        return
    show(f"Wrote {count:,} decision{'s' * (count != 1)} to {Location(out)}.")
    chosen = [label for label in counts if counts[label]]
    if len(chosen) > _SHOWN:
        chosen.sort(key=counts.__getitem__, reverse=True)
    if shares := [f"{label} {counts[label] / count:.1%}" for label in chosen[:_SHOWN]]:
        more = len(chosen) - len(shares)
        show("Actions: " + ", ".join(shares) + (f", and {more:,} more" if more else ""))
