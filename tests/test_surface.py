"""`surface.json` lists all that is public, and never shrinks or changes.

`python -m tests.test_surface` records new flags, options, keys and names in `__all__`. A member of a
class becomes public only when it is named there: `python -m tests.test_surface backtrail.Policy.act`.
"""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

import pytest
import typer

import backtrail as bt
from backtrail.cli.app import build_app, main
from backtrail.demo import simulate
from backtrail.pipeline import config
from backtrail.spec import Frozen, ReadOptions, TrainOptions

ROOT = Path(__file__).parents[1]
SNAPSHOT = ROOT / "tests" / "surface.json"
MODULES = [
    "backtrail",
    *(f"backtrail.{name}" for name in ("algorithms", "demo", "models", "pipeline", "serving")),
]
ROLES = "--episode user --time sent_at --action offer --reward spend"
JSON_COMMANDS = [
    f"inspect log.csv {ROLES}",
    f"convert log.csv {ROLES} --out store",
    "train store --algorithm bc --updates 1 --hidden 2 --set held_out=0 --out policy",
    "evaluate uniform store",
    "explain policy log.csv",
    "act policy log.csv --out acted.csv",
    "export policy --onnx policy.onnx",
    "rollout random --env CartPole-v1 --episodes 2",
    "run project --until 2026-03-03",
    "status project",
]
PROJECT = """
[logs]
path = "../log.csv"
episode = "user"
time = "sent_at"
action = "offer"
reward = "spend"
terminated = "terminated"
[schedule]
start = 2026-03-02
[training]
algorithm = "bc"
updates = 1
hidden = [2]
set = {held_out = 0}
[promotion]
rule = "always"
"""


def parameters(name, function):
    """Those that can be given by position are listed with it."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if not parameter.name.startswith("_") and parameter.name not in ("self", "cls"):
            position = f" at {place}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({parameter.name}{position})"


def members(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from parameters(name, thing)
    elif inspect.isclass(thing) and not issubclass(thing, BaseException):
        fields = (
            [field.name for field in dataclasses.fields(thing)]
            if dataclasses.is_dataclass(thing)
            else []
        )
        fields += getattr(thing, "model_fields", [])
        for member, value in [*vars(thing).items(), *((field, None) for field in fields)]:
            if member == "__init__" and not fields:
                yield from parameters(name, value)
            elif not member.startswith(("_", "model_")):
                yield from members(f"{name}.{member}", value)


def python_names(listed):
    """The names in `__all__`, those members of them that are listed, and the arguments of both."""
    for module in map(import_module, MODULES):
        for name in module.__all__:
            prefix = f"{module.__name__}.{name}"
            for entry in members(prefix, getattr(module, name)):
                member = re.match(r"\.\w+", entry.removeprefix(prefix))
                if member is None or prefix + member[0] in listed:
                    yield entry


def flags():
    for name, command in typer.main.get_command(build_app()).commands.items():
        yield name
        yield from (
            f"{name} {flag}"
            for option in command.params
            for flag in [*option.opts, *option.secondary_opts]
        )


def options():
    from backtrail.algorithms.optimising import Optimiser
    from backtrail.algorithms.registry import _ALGORITHMS
    from backtrail.training.settings import CommonSettings

    tables = [c for c in vars(config).values() if inspect.isclass(c) and issubclass(c, Frozen)]
    for owner in {ReadOptions, TrainOptions, CommonSettings, Optimiser, *tables, *_ALGORITHMS}:
        if owner.__module__.startswith("backtrail."):
            yield from (f"{owner.__name__}.{key}" for key in [*owner.model_fields, *owner.renamed])


def keys(name, value, depth=2):
    if isinstance(value, list) and value:
        yield from keys(name, value[0], depth)
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            yield f"{name}.{key}"
            yield from keys(f"{name}.{key}", item, depth - 1)


def answers_and_routes():
    from backtrail.serving import create_app

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        bt.write_table(simulate(60, seed=0), "log.csv")
        Path("project").mkdir()
        Path("project/backtrail.toml").write_text(PROJECT)
        for command in JSON_COMMANDS:
            with redirect_stdout(printed := StringIO()), pytest.raises(SystemExit, match="0"):
                main([*command.split(), "--json"])
            yield from keys(command.split()[0], json.loads(printed.getvalue()))
        schema = create_app("policy").openapi()
    yield from (
        f"{method.upper()} {path}"
        for path, methods in schema["paths"].items()
        for method in methods
    )
    for name, body in schema["components"]["schemas"].items():
        yield from (f"HTTP {name}.{key}" for key in body.get("properties", {}) if name != "Row")


RECORDED = json.loads(SNAPSHOT.read_text())
LISTED = set(RECORDED["python"])
PARTS = {
    "python": lambda: python_names(LISTED),
    "flags": flags,
    "options": options,
    "json": answers_and_routes,
}


@pytest.mark.parametrize("part", PARTS)
def test_the_surface_is_as_recorded(part):
    recorded, found = set(RECORDED[part]), set(PARTS[part]())
    assert recorded - found == set(), "Released names must keep working."
    assert found - recorded == set(), "If these are meant to be public, record them."


@pytest.mark.parametrize(
    "arguments", [["--help"], ["inspect", "log.csv"], ["convert", "log.csv", "--out", "s"]]
)
def test_light_commands_import_neither_jax_nor_ray(arguments, tmp_path):
    (tmp_path / "log.csv").write_text("x,action,reward\n1,a,0\n2,b,1\n")
    command = [sys.executable, "-X", "importtime", "-m", "backtrail", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "typer" in imported
    assert not imported & {"jax", "ray", "torch", "scipy"}


if __name__ == "__main__":
    LISTED.update(sys.argv[1:])
    now = {part: sorted({*RECORDED[part], *find()}) for part, find in PARTS.items()}
    SNAPSHOT.write_text(json.dumps(now, indent=0) + "\n")
