"""Writes the reference's tables of commands, options and settings from the code.

Run `python -m scripts.docs.reference` after changing a flag or an option. It fills the space
between `<!-- generated: NAME -->` and `<!-- end -->` in each page. A test fails if one is stale.
"""

import json
import re
from typing import Literal, get_args, get_origin

import typer

from backtrail.algorithms.optimising import Optimiser
from backtrail.algorithms.registry import _ALGORITHMS
from backtrail.cli.app import build_app
from backtrail.pipeline import config
from backtrail.spec import ReadOptions, TrainOptions
from backtrail.training.settings import CommonSettings
from scripts.docs import public_api

PAGES = sorted((public_api.ROOT / "docs" / "reference").glob("*.md"))
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
GROUPS = {"reading options": ReadOptions, "training options": TrainOptions}
ON_EVERY_COMMAND = {"--json", "--import"}


def prose(text):
    """Help text on one line, with its flags as code."""
    parts = " ".join((text or "").split()).split("`")
    parts[::2] = [
        re.sub(r"(?<![\w-])--[a-z][a-z-]*", r"`\g<0>`", part.replace("<", "&lt;"))
        for part in parts[::2]
    ]
    return "`".join(parts).replace("|", "\\|")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def default(value):
    if isinstance(value, bool | tuple | dict):
        return f"`{json.dumps(value)}`" if value else "`false`" * (value is False)
    return f"`{value}`" if isinstance(value, str | int | float) else ""


def fields(*classes, spell=str):
    """One table of the fields of option classes."""
    rows = []
    for cls in classes:
        source = public_api.load().modules_collection[f"{cls.__module__}.{cls.__name__}"]
        for name, field in cls.model_fields.items():
            value = "required" if field.is_required() else default(field.default)
            meaning = field.description or public_api.description(source, name)
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            if not all(choice in meaning for choice in choices):
                meaning += f" One of {', '.join(map(default, choices))}."
            rows.append([f"`{spell(name)}`", value, prose(meaning)])
    return table(["Name", "Default", "Meaning"], rows)


def as_flag(name):
    return "--" + name.replace("_", "-")


def parameter_row(parameter):
    if parameter.param_type_name == "argument":
        return [f"`{placeholder(parameter)}`", prose(parameter.help)]
    names = [*parameter.opts, *parameter.secondary_opts]
    value = "" if parameter.is_flag else " " + (parameter.metavar or "VALUE").replace("|", " or ")
    meaning = prose(parameter.help)
    if parameter.default is not None and not parameter.is_flag and "default" not in meaning.lower():
        meaning += f" Default: {default(parameter.default)}."
    return [", ".join(f"`{name}{value}`" for name in names), meaning]


def placeholder(argument):
    name = (argument.metavar or argument.name.upper()).strip("[]")
    name += "..." * (argument.nargs == -1)
    return name if argument.required else f"[{name}]"


def command_section(name, command):
    own = [p for p in command.params if not p.hidden and p.opts[0] not in ON_EVERY_COMMAND]
    usage = [
        placeholder(p) if p.param_type_name == "argument" else f"{p.opts[0]} {p.metavar or 'FILE'}"
        for p in own
        if p.required or p.param_type_name == "argument"
    ]
    shared = []
    for title, options in GROUPS.items():
        group = {as_flag(field) for field in options.model_fields}
        if group <= {p.opts[0] for p in own}:
            own = [p for p in own if p.opts[0] not in group]
            shared.append(f"the [{title}](options.md#{title.replace(' ', '-')})")
    parts = [
        f"## {name}",
        f"```console\n{' '.join(['backtrail', name, *usage])} [OPTIONS]\n```",
        prose(command.help) + (f" It also takes {' and '.join(shared)}." if shared else ""),
        table(["Argument", "Meaning"], map(parameter_row, own)),
    ]
    return "\n\n".join(parts)


def commands():
    found = typer.main.get_command(build_app()).commands
    return "\n\n".join(command_section(*each) for each in found.items())


def algorithms():
    return "\n\n".join(
        f"### {cls.name}\n\nActions: {', '.join(cls.action_kinds)}.\n\n{fields(cls)}"
        for cls in _ALGORITHMS
        if cls.__module__.startswith("backtrail.")
    )


SECTIONS = {
    "commands": commands,
    "reading": lambda: fields(ReadOptions, spell=as_flag),
    "training": lambda: fields(TrainOptions, spell=as_flag),
    "algorithms": algorithms,
    "networks": lambda: fields(CommonSettings, Optimiser),
    "logs": lambda: fields(config.Source),
    "schedule": lambda: fields(config.Schedule),
    "hooks": lambda: fields(config.Hooks),
    "promotion": lambda: fields(config.Promotion),
    "simulation": lambda: fields(config.Simulation),
    "steps": lambda: fields(config.StepEntry),
    "needs": lambda: fields(config.NeedEntry),
}


def current(page):
    text = page.read_text(encoding="utf-8")
    return GENERATED.sub(lambda found: f"{found[1]}\n{SECTIONS[found[2]]()}\n\n{found[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current(page), encoding="utf-8")
