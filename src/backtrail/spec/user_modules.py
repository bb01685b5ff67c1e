"""Importing the modules in which users register parts of their own. Nothing stored ever names one."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from backtrail.spec.errors import OptionError

imported: list[tuple[str, Path]] = []
"""Each module so far, with the folder in which it was sought. A cluster's workers import them too."""


def import_modules(names: Iterable[str], folder: Path = Path()) -> None:
    """Each name is an installed module, one in `folder`, or the path of a `.py` file from there."""
    for given in names:
        path = (folder / given).absolute()
        name, home = (
            (path.stem, path.parent) if path.suffix == ".py" else (given, folder.absolute())
        )
        if not all(part.isidentifier() for part in name.split(".")):
            raise OptionError(f"{given!r} cannot be imported. Give a module's name, or a .py file.")
        if str(home) not in sys.path:
            sys.path.append(str(home))  # Last, so that nothing in it hides an installed module.
        importlib.invalidate_caches()
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # The module is there, and something that it imports is not.
            raise OptionError(f"There is no module {name!r}, in {home} or installed.") from None
        if path.suffix == ".py" and Path(module.__file__ or "").resolve() != path.resolve():
            raise OptionError(f"{given} has the name of another module, {module}. Rename it.")
        if (name, home) not in imported:
            imported.append((name, home))
