"""Errors and warnings in the user's terms."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class BacktrailError(ValueError):
    """Bad input or usage. The command prints it without a traceback and exits with status 2."""


class LogError(BacktrailError):
    """Logs or rows that cannot be read as they are."""


class OptionError(BacktrailError):
    """An option or config value that is unknown, out of range or in conflict with another."""


class PolicyError(BacktrailError):
    """A policy or checkpoint that cannot be loaded, saved or used in this way."""


class RunError(RuntimeError):
    """Work that failed although its input was valid. Printed plainly, with exit status 1."""


class BacktrailWarning(UserWarning):
    """Something that the user should know, and that does not stop the work."""


def warn(message: str) -> None:
    warnings.warn(message, BacktrailWarning, stacklevel=3)


def suggest(name: str, known: Iterable[str], noun: str = "choices") -> str:
    """The closest match to a mistyped name, if there is one, and then the list to choose from."""
    by_folded = {choice.casefold(): choice for choice in known}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.6)
    choices = list(by_folded.values())
    listed = ", ".join(choices[:40]) + (f" and {len(choices) - 40} more" if choices[40:] else "")
    hint = f"Did you mean {by_folded[close[0]]!r}? " if close else ""
    return f"{hint}The {noun} are: {listed}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise OptionError(
            f"This needs {error.name or module}, which comes with the {extra!r} extra. "
            f"In backtrail's source folder, run: pip install '.[{extra}]'"
        ) from error
