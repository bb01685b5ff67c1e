"""Flags made from option classes, so that a flag, a config key and an argument cannot drift apart."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo

from backtrail.spec import Frozen, import_modules

Command = Callable[..., None]
_OPPOSITES = {"minimise": "/--maximise"}
"""For switching off what a policy or a log remembers."""

SampleFlag = Annotated[
    bool | None,
    typer.Option(
        "--sample/--greedy",
        help="Draw from the policy's own distribution, or take its best. Default: as stored.",
    ),
]
ExploreFlag = Annotated[
    float | None,
    typer.Option(help="Share of decisions that explore, or noise. Default: as stored."),
]
_ImportFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        help="First import this module or .py file, which registers parts of your own.",
        metavar="MODULE",
    ),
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

        kept = [p for p in inspect.signature(command).parameters.values() if p.name != parameter]
        return _taking(kept + flags, with_options)

    return decorate


def with_imports(command: Command) -> Command:
    """Give a command `--import`."""

    @functools.wraps(command)
    def after_imports(imports: list[str] | None, **arguments: Any) -> None:
        import_modules(imports or ())
        command(**arguments)

    flag = _keyword("imports", _ImportFlag)
    return _taking([*inspect.signature(command).parameters.values(), flag], after_imports)


def _taking(parameters: list[inspect.Parameter], command: Command) -> Command:
    """Typer makes a command's flags from its signature."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _keyword(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _flag(name: str, field: FieldInfo, panel: str, hidden: bool = False) -> inspect.Parameter:
    spelling = "--" + name.replace("_", "-")
    kind: Any = str | None
    metavar: str | None = "VALUE"
    if field.annotation is bool:
        kind, metavar = bool | None, None
        spelling += _OPPOSITES.get(name, "")
    elif get_origin(field.annotation) is dict:
        kind, metavar = list[str] | None, "KEY=VALUE"
    elif field.json_schema_extra == {"repeatable": True}:
        kind = list[str] | None
    default = f" Default: {field.default}." if field.default else ""
    option = typer.Option(
        spelling,
        help=f"{field.description}{default}",
        metavar=metavar,
        rich_help_panel=panel,
        show_default=False,
        hidden=hidden,
    )
    return _keyword(name, Annotated[kind, option])
