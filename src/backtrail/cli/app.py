"""The `backtrail` command: its list of subcommands, and how errors leave it."""

import atexit
import gc
import os
import signal
import sys
import warnings
from importlib import import_module
from typing import Annotated, Any

import typer

from backtrail._version import __version__
from backtrail.cli.flags import with_imports
from backtrail.cli.output import say
from backtrail.spec import BacktrailError, BacktrailWarning, RunError

# Each command is the function of its name in that module, which imports heavy parts only when run.
COMMANDS = {
    "demo": "demo",
    "inspect": "logs",
    "convert": "logs",
    "train": "train",
    "evaluate": "evaluate",
    "explain": "explain",
    "act": "act",
    "rollout": "rollout",
    "serve": "serve",
    "export": "export",
    "init": "project",
    "run": "project",
    "status": "project",
    "promote": "project",
    "rollback": "project",
}
_WITHOUT_PANDAS = {"act", "convert", "inspect"}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"backtrail {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Turn logged decisions into a better policy, with honest evidence that it is better."""


def build_app(only: str | None = None) -> typer.Typer:
    """All commands, or just the one that is about to run."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name, module in COMMANDS.items():
        if only not in COMMANDS or name == only:
            command = getattr(import_module(f"backtrail.cli.{module}"), name)
            app.command(name)(with_imports(command))
    return app


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"warning: {message}")


class _NoPandas:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _keep_pandas_out() -> None:
    """PyArrow tries once, for its first array, to import pandas. That takes a sixth of a second."""
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        import pyarrow as pa

        pa.array([])
    finally:
        sys.meta_path.remove(finder)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        # Importing makes many objects and no garbage, which the default would search over and over.
        gc.set_threshold(50_000)
        # Unwinding removes drafts and spilled rows, as after Ctrl-C.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        atexit.register(gc.freeze)  # Nor need they be searched on the way out.
        if _WITHOUT_PANDAS.intersection(arguments[:1]) and not any(
            "--import" in a for a in arguments
        ):
            _keep_pandas_out()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", BacktrailWarning)
            warnings.showwarning = _show_warning
            build_app(arguments[0] if arguments else None)(arguments, prog_name="backtrail")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (BacktrailError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        say(f"error: {error}")
        sys.exit(2)
    except MemoryError:
        say(
            "error: out of memory. Try --memory to stream the logs, or a smaller --hidden or --batch-size."
        )
        sys.exit(1)
    except (RunError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)
