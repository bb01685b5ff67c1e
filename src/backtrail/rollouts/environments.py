"""From what the user calls an environment to the environment itself."""

import importlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from backtrail.rollouts.actions import ActionEntries
from backtrail.rollouts.copies import SINGLE_AGENT, is_multi_agent
from backtrail.rollouts.observations import ObservationColumns
from backtrail.spec import BacktrailError, OptionError, import_extra, suggest

_FACTORIES = ("parallel_env", "env")


@dataclass(frozen=True, eq=False)
class Spaces:
    """What an agent sees and can do. Agents with equal spaces share one of these."""

    observations: ObservationColumns
    actions: ActionEntries


def is_environment(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "reset")


def make_environment(source: Any, options: Mapping[str, Any]) -> Any:
    """`source` is a registered id, `module:Id`, `module:function`, a module, or a function."""
    try:
        made = (_named(source) if isinstance(source, str) else _factory(source))(**options)
    except BacktrailError:
        raise
    except (gymnasium.error.Error, ImportError, TypeError, ValueError, AssertionError) as error:
        given = f" with the options {', '.join(options)}" if options else ""
        raise OptionError(f"The environment {source!r} cannot be made{given}: {error}") from error
    if not is_environment(made):
        raise OptionError(f"{source!r} gave {made!r}, not a Gymnasium or PettingZoo environment.")
    return made


def _named(name: str) -> Callable[..., Any]:
    module_name, _, key = name.rpartition(":")
    if module_name:
        found = getattr(_module(module_name), key, None)
        if key not in gymnasium.registry and (callable(found) or isinstance(found, ModuleType)):
            return _factory(found)
    if key not in gymnasium.registry:
        if registered := _in_pettingzoo(key):
            return registered
        dotted = name.replace(":", ".")
        if "." in dotted and all(part.isidentifier() for part in dotted.split(".")):
            return _factory(_module(dotted))
        stems = {known.rsplit("-v", 1)[0] for known in gymnasium.registry}
        if key.rsplit("-v", 1)[0] not in stems:
            hint = suggest(key, gymnasium.registry, "registered ones")
            raise OptionError(f"There is no environment {name!r}; your own is module:Id. {hint}")
    return lambda **options: gymnasium.make(key, **options)


def _module(name: str) -> ModuleType:
    if name.split(".")[0] == "pettingzoo":
        import_extra("pettingzoo", "multiagent")
    # The installed command, unlike `python -m`, does not look in the working folder by itself.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _in_pettingzoo(key: str) -> Callable[..., Any] | None:
    zoo = importlib.import_module("pettingzoo") if find_spec("pettingzoo") else None
    for kind in ("parallel", "aec"):
        if zoo and key in getattr(zoo, f"{kind}_registry", ()):
            make = zoo.make
            return lambda kind=kind, make=make, **options: make(kind, key, **options)
    return None


def _factory(found: Any) -> Callable[..., Any]:
    """A PettingZoo module stands for its parallel environment, or else its turn-based one."""
    if isinstance(found, ModuleType):
        names = [name for name in _FACTORIES if callable(getattr(found, name, None))]
        if not names:
            raise OptionError(f"{found.__name__} has no parallel_env or env. Name one: module:Id.")
        found = getattr(found, names[0])
    if not callable(found):
        raise OptionError(f"{found!r} is not an environment, its id, or a function that makes one.")
    factory: Callable[..., Any] = found
    return factory


def parse_options(pairs: Mapping[str, Any]) -> dict[str, Any]:
    """Values as typed on a command line: JSON where they are that, and else text."""
    words = {"True": True, "False": False, "None": None}
    parsed = {}
    for key, text in pairs.items():
        try:
            parsed[key] = words[text] if text in words else json.loads(text)
        except ValueError:
            parsed[key] = text
    return parsed


def spaces_of(environment: Any) -> dict[Any, Spaces]:
    """By agent."""
    if isinstance(environment, VectorEnv):
        pairs = {
            SINGLE_AGENT: (environment.single_observation_space, environment.single_action_space)
        }
    elif not is_multi_agent(environment):
        pairs = {SINGLE_AGENT: (environment.observation_space, environment.action_space)}
    elif agents := getattr(environment, "possible_agents", None):
        pairs = {a: (environment.observation_space(a), environment.action_space(a)) for a in agents}
    else:
        raise OptionError("An environment with several agents must list its possible_agents.")
    labels = tuple(getattr(getattr(environment, "unwrapped", None), "action_labels", ()))
    distinct: list[tuple[Any, Spaces]] = []
    by_agent = {}
    for agent, pair in pairs.items():
        shared = next((spaces for known, spaces in distinct if known == pair), None)
        if shared is None:
            shared = Spaces(ObservationColumns(pair[0]), ActionEntries(pair[1], labels))
            distinct.append((pair, shared))
        by_agent[agent] = shared
    return by_agent
