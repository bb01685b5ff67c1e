"""`backtrail act`: a policy's decision for every row of a table."""

import time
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
    from backtrail.policy.files import check_output, write_decisions
    from backtrail.policy.policy_like import with_actions_on_offer
    from backtrail.policy.tables import ActingOnTable
    from backtrail.storage import Location
    from backtrail.tables.writing import escape_note, table_format

    started, target = time.perf_counter(), Location(out, options.storage_option)
    table_format(out)
    loaded = with_actions_on_offer(policy, options).with_rule(sample, explore)
    asked = ActOptions(loaded.agents, loaded.training, probabilities, scores, at_most, seed)
    check_output(loaded.agents, [*rows, *filter(None, [options.action_table])], out, options)
    acting = ActingOnTable(loaded.agents, rows, options, asked)
    written, count = write_decisions(acting, target, not no_escape), acting.rows.rows
    messages = list(acting.notes.messages())
    if written.escaped:
        messages.append(escape_note(written.escaped, out))
    for message in messages:
        warn(message)
    if json:
        show_json(
            {
                "out": str(target),
                "rows": count,
                "columns": written.columns,
                "policy_version": loaded.version,
                "actions": dict(written.counts),
                "unseen": sum(acting.notes.unseen.values()),
                "unseen_by_feature": acting.notes.unseen,
                "warnings": messages,
                "seconds": time.perf_counter() - started,
            }
        )
        return
    show(f"Wrote {count:,} decision{'s' * (count != 1)} to {target}.")
    chosen = +written.counts
    listed = chosen.items() if len(chosen) <= _SHOWN else chosen.most_common(_SHOWN)
    if shares := [f"{label} {own / count:.1%}" for label, own in listed]:
        more = len(chosen) - len(shares)
        show("Actions: " + ", ".join(shares) + (f", and {more:,} more" if more else ""))
