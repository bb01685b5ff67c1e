"""`backtrail export`: a policy as a file for another runtime."""

from typing import Annotated, Any

import typer

from backtrail.cli.flags import ExploreFlag, SampleFlag, with_flags
from backtrail.cli.output import JsonFlag, show, show_json
from backtrail.spec import OptionError, ReadOptions


@with_flags(
    "options",
    ReadOptions,
    "Storage, and the actions of a plain rule",
    only=["storage_option", "actions", "action_bounds"],
)
def export(
    policy: Annotated[str, typer.Argument(help="The policy's folder, uniform or always:LABEL.")],
    options: ReadOptions,
    onnx: Annotated[str | None, typer.Option(help="The ONNX file to write.")] = None,
    sql: Annotated[str | None, typer.Option(help="The SQL file to write: one SELECT.")] = None,
    sample: SampleFlag = None,
    explore: ExploreFlag = None,
    mask: Annotated[
        bool | None,
        typer.Option(
            "--mask/--no-mask",
            help="Take allowed actions as an input. Default: if the logs had them.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Write an ONNX file or an SQL query that goes from raw features to the action."""
    from backtrail.policy import as_policy
    from backtrail.storage import Location

    if onnx is None and sql is None:
        raise OptionError("Say what to write: --onnx FILE or --sql FILE.")
    loaded = as_policy(policy, options).with_rule(sample, explore)
    result: dict[str, Any] = {"policy_version": loaded.version}
    lines = []
    if sql is not None:
        loaded.export_sql(target := Location(sql, options.storage_option), mask=mask)
        result["sql"] = str(target)
        lines.append(f"Wrote {target}. It selects from a table named rows.")
    if onnx is not None:
        graph = loaded.export_onnx(target := Location(onnx, options.storage_option), mask=mask)
        result |= {"onnx": str(target)} | graph
        inputs = [feature["name"] for feature in graph["features"]]
        lines.append(f"Wrote {target}.")
        lines.append(f"Inputs:  {', '.join([*inputs, *graph['inputs'].values()])}")
        lines.append(f"Outputs: {', '.join(graph['outputs'].values())}")
    if json:
        show_json(result)
    else:
        show("\n".join(lines))
