"""`backtrail serve`."""

from typing import Annotated

import typer

from backtrail.cli.flags import SampleFlag, with_flags
from backtrail.cli.output import say
from backtrail.serving.options import ServeOptions


@with_flags("options", ServeOptions, "Serving", only=ServeOptions.model_fields.keys() - {"sample"})
def serve(
    source: Annotated[
        str,
        typer.Argument(
            metavar="POLICY_OR_PROJECT",
            help="A policy, a project to follow, uniform, always:LABEL or column:NAME.",
        ),
    ],
    options: ServeOptions,
    sample: SampleFlag = None,
) -> None:
    """Answer decisions over HTTP, and log them for the next run."""
    from backtrail.serving.server import run

    run(source, options.replace(sample=sample), say)
