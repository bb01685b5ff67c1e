"""`backtrail serve`."""

from typing import Annotated

import typer

from backtrail.cli.flags import with_flags
from backtrail.cli.output import say
from backtrail.serving.options import ServeOptions


@with_flags("options", ServeOptions, "Serving", only=ServeOptions.model_fields.keys() - {"sample"})
def serve(
    source: Annotated[
        str, typer.Argument(metavar="POLICY_OR_PROJECT", help="A policy, or a project to follow.")
    ],
    options: ServeOptions,
    sample: Annotated[
        bool | None,
        typer.Option(
            "--sample/--greedy", help="Draw from the network's distribution, or take its best."
        ),
    ] = None,
) -> None:
    """Answer decisions over HTTP, and log them for the next run."""
    from backtrail.serving.server import run

    run(source, options.replace(sample=sample), say)
