"""Objects that the user's own `backtrail.toml` names. Nothing stored by a run is ever imported."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from backtrail.pipeline.config import Config
from backtrail.spec import OptionError, suggest


@contextlib.contextmanager
def importable(project: Path) -> Iterator[None]:
    """Let modules beside the config be imported. They come last, so they hide no installed one."""
    sys.path.append(str(project))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(project))


def named_object(name: str) -> Any:
    """The object that `module:name` stands for."""
    module_name, _, attribute = name.partition(":")
    module_name = module_name.removesuffix(".py")
    if not attribute or not all(part.isidentifier() for part in module_name.split(".")):
        raise OptionError(f"Write {name!r} as module:name, such as warehouse:fetch.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise OptionError(
            f"{name}: there is no module {module_name!r} in the project folder or installed."
        ) from None
    if not hasattr(module, attribute):
        public = [known for known in vars(module) if not known.startswith("_")]
        hint = suggest(attribute, public, "names")
        raise OptionError(f"{name}: {module.__file__} has no {attribute!r}. {hint}")
    return getattr(module, attribute)


def training_objects(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own objects for training: those `given` in Python, or else named in the config."""
    objects = {}
    for key in ("algorithm", "encoder", "sampler"):
        name, own = getattr(config.training, key), given[key]
        if isinstance(own, str):
            raise OptionError(f"Project takes an object as {key}. Write {own!r} under [training].")
        if own := own or (named_object(name) if ":" in name else None):
            objects[key] = own() if isinstance(own, type) else own
    for key in ("transforms", "callbacks"):
        if own := [*map(named_object, getattr(config.hooks, key)), *given[key]]:
            objects[key] = own
    return objects
