"""Flags made from option classes, so that a flag, a config key and an argument cannot drift apart."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo

from backtrail.spec import Frozen

Command = Callable[..., None]

SampleFlag = Annotated[
    bool | None,
    typer.Option(
        "--sample/--greedy",
        help="Draw from the network's own distribution, or take its best. Default: as stored.",
    ),
]
ExploreFlag = Annotated[
    float | None, typer.Option(help="Share of uniform choice, or noise. Default: as stored.")
]


def with_flags(
    parameter: str, options: type[Frozen], panel: str, only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Give a command one flag per field of `options`, and hand it the result as `parameter`.

    Only flags that the user typed count as set, so `given()` tells them from defaults.
    """
    fields = {k: v for k, v in options.model_fields.items() if only is None or k in only}
    flags = [_flag(name, field, panel) for name, field in fields.items()]
    flags += [
        _flag(old, fields[new], panel, hidden=True)
        for old, new in options.renamed.items()
        if new in fields
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**arguments: Any) -> None:
            typed = {flag.name: arguments.pop(flag.name) for flag in flags}
            given = {name: value for name, value in typed.items() if value not in (None, [], ())}
            command(**arguments, **{parameter: options.parse(given)})

        signature = inspect.signature(command)
        kept = [p for p in signature.parameters.values() if p.name != parameter]
        with_options.__signature__ = signature.replace(parameters=kept + flags)  # type: ignore[attr-defined]
        with_options.__annotations__ = {p.name: p.annotation for p in kept + flags}
        return with_options

    return decorate


def _flag(name: str, field: FieldInfo, panel: str, hidden: bool = False) -> inspect.Parameter:
    spelling = "--" + name.replace("_", "-")
    kind: Any = str | None
    metavar: str | None = "VALUE"
    if field.annotation is bool:
        kind, metavar = bool | None, None
    elif get_origin(field.annotation) is dict:
        kind, metavar = list[str] | None, "KEY=VALUE"
    default = f" Default: {field.default}." if field.default else ""
    option = typer.Option(
        spelling,
        help=f"{field.description}{default}",
        metavar=metavar,
        rich_help_panel=panel,
        show_default=False,
        hidden=hidden,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )
