"""Objects that the user's own `backtrail.toml` names. Nothing stored by a run is ever imported."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from backtrail.pipeline.config import Config, imports_of
from backtrail.spec import OptionError, import_modules, suggest


@contextlib.contextmanager
def importable(project: Path) -> Iterator[None]:
    """Import the config's `imports`, and let modules beside it be imported meanwhile."""
    sys.path.append(str(project))  # Last, so that they hide no installed one.
    try:
        import_modules(imports_of(project), project)
        yield
    finally:
        sys.path.remove(str(project))


def import_for_loading(project: Path) -> None:
    """Import the scorers that its policies may need. A mistake in the config stops no rollback."""
    with contextlib.suppress(OptionError):
        import_modules(imports_of(project), project)


def named_object(name: str, project: Path) -> Any:
    """The object that `module:name` stands for."""
    module_name, _, attribute = name.partition(":")
    module_name = module_name.removesuffix(".py")
    if not attribute:
        raise OptionError(f"Write {name!r} as module:name, such as warehouse:fetch.")
    import_modules([module_name], project)
    module = sys.modules[module_name]
    if not hasattr(module, attribute):
        public = [known for known in vars(module) if not known.startswith("_")]
        hint = suggest(attribute, public, "names")
        raise OptionError(f"{name}: {module.__file__} has no {attribute!r}. {hint}")
    return getattr(module, attribute)


def training_objects(project: Path, config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own objects for training: those `given` in Python, or else named in the config."""
    objects = {}
    for key in ("algorithm", "encoder", "sampler"):
        name, own = getattr(config.training, key), given[key]
        if isinstance(own, str):
            raise OptionError(f"Project takes an object as {key}. Write {own!r} under [training].")
        if own := own or (named_object(name, project) if ":" in name else None):
            objects[key] = own() if isinstance(own, type) else own
    if "algorithm" in objects and not hasattr(objects["algorithm"], "update"):
        objects["learner"] = objects.pop("algorithm")
    for key in ("transforms", "callbacks"):
        named = [named_object(name, project) for name in getattr(config.hooks, key)]
        if own := [*named, *given[key]]:
            objects[key] = own
    return objects
