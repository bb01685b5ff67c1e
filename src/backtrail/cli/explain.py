"""`backtrail explain`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from backtrail.cli.flags import with_flags
from backtrail.cli.output import JsonFlag, show, show_json, show_table
from backtrail.spec import ReadOptions

_SHOWN_FEATURES = 10


@with_flags("reading", ReadOptions, "Roles (default: those the policy remembers)")
def explain(
    policy: Annotated[
        str, typer.Argument(help="The policy's folder, or uniform, always:LABEL or column:NAME.")
    ],
    logs: Annotated[list[str], typer.Argument(help="Files, folders, globs or URLs.")],
    reading: ReadOptions,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Give the gain by this column. Default: searched for."),
    ] = None,
    depth: Annotated[
        int | None, typer.Option(metavar="N", help="Conditions in a rule, at most. Default: 2.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="POLICY", help="Save the rules as a policy.")
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Write a page for whoever signs it off.")
    ] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME<=X", help="A limit to judge. Default: those it was trained for."
        ),
    ] = None,
    horizon: Annotated[int | None, typer.Option(min=1, help="Count only this many steps.")] = None,
    gamma: Annotated[
        float | None, typer.Option(min=0, max=1, help="Discount per step. Default: the policy's.")
    ] = None,
    effect_steps: Annotated[
        int | None, typer.Option(min=0, metavar="K", help="As for evaluate.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes folds and samples.")] = 0,
    memory: Annotated[
        str | None, typer.Option(help="Cap on the data held in memory, such as 1GB.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Say what a policy does, as rules, and for whom it pays."""
    from backtrail import explanation
    from backtrail.storage import Location

    result = explanation.explain(
        policy,
        logs,
        by=by or (),
        depth=depth,
        out=out,
        report=report,
        limit=limit or None,
        horizon=horizon,
        gamma=gamma,
        effect_steps=effect_steps,
        seed=seed,
        memory=memory,
        **reading.given(),
    ).to_dict()
    written = {
        key: str(Location(path)) for key, path in {"out": out, "report": report}.items() if path
    }
    if json:
        show_json(result | written)
        return
    _show(result)
    for key, path in written.items():
        show(f"Wrote the {'rules' if key == 'out' else 'report'} to {path}.")


def _show(result: Mapping[str, Any]) -> None:
    from backtrail.evaluation import Interval

    show(result["quantity"])
    show(
        f"Difference from the logging policy: {Interval(**result['difference'])}, {result['verdict']}.\n"
    )
    rows = [[x["action"], _percent(x["share"]), _percent(x["logged"])] for x in result["actions"]]
    show_table(["Action", "Share", "In the log"], rows)
    if result["rules"]:
        _show_rules(result)
    if result["segments"]:
        show()
        rows = [
            [x["column"], x["value"], f"{x['share']:.0%}", str(Interval(**x["difference"]))]
            for x in result["segments"]
        ]
        show_table(["Segment", "", "Share", "Difference (95% interval)"], rows)
    if rows := [[name, f"{x:.1%}"] for name, x in result["importance"].items() if x >= 0.0005]:
        show()
        show_table(["Feature", "Decisions that change when it is shuffled"], rows[:_SHOWN_FEATURES])
    if result["notes"]:
        show("\n" + "\n".join(result["notes"]))


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"


def _show_rules(result: Mapping[str, Any]) -> None:
    from backtrail.evaluation import Interval
    from backtrail.learners.rules import as_lines

    show("\nThe policy's rules:" if result["exact"] else "\nRules that imitate it:")
    for line in as_lines(result["rules"]):
        show(f"  {line}")
    if result["exact"]:
        return
    if result["agreement"] is not None:
        show(f"They act as the policy does in {result['agreement']:.0%} of decisions.")
    kept = "" if result["kept"] is None else f", which is {result['kept']:.0%} of the policy's"
    show(f"Their difference from the logging policy is {Interval(**result['rules_gain'])}{kept}.")
