"""`backtrail export`: a policy as a file for another runtime."""

from typing import Annotated

import typer

from backtrail.cli.flags import ExploreFlag, SampleFlag, with_flags
from backtrail.cli.output import JsonFlag, show, show_json
from backtrail.spec import ReadOptions


@with_flags("options", ReadOptions, "Storage", only=["storage_option"])
def export(
    policy: Annotated[str, typer.Argument(help="The policy's folder.")],
    onnx: Annotated[str, typer.Option(help="The ONNX file to write.")],
    options: ReadOptions,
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
    """Write one ONNX file that goes from raw features to the action and its probabilities."""
    from backtrail.policy import load
    from backtrail.storage import redact

    storage = options.storage_option
    loaded = load(policy, storage_options=storage).with_rule(sample, explore)
    description = loaded.export_onnx(onnx, mask=mask, storage_options=storage)
    if json:
        show_json({"onnx": redact(onnx)} | description)
        return
    inputs = [feature["name"] for feature in description["features"]]
    show(f"Wrote {redact(onnx)}.")
    show(f"Inputs:  {', '.join([*inputs, *description['inputs'].values()])}")
    show(f"Outputs: {', '.join(description['outputs'].values())}")
