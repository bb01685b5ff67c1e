"""Algorithms by name and kind of action."""

from typing import TypeVar

from backtrail.algorithms.base import Algorithm
from backtrail.algorithms.bc import BC
from backtrail.algorithms.bcq import BCQ
from backtrail.algorithms.cql import DiscreteCQL
from backtrail.algorithms.cql_continuous import ContinuousCQL
from backtrail.algorithms.dqn import DQN
from backtrail.algorithms.iql import IQL
from backtrail.algorithms.marwil import MARWIL
from backtrail.algorithms.rebrac import ReBRAC
from backtrail.algorithms.td3 import TD3
from backtrail.algorithms.td3bc import TD3BC
from backtrail.spec import Actions, OptionError, suggest
from backtrail.spec.spaces import MAX_COMBINATIONS

_ALGORITHMS: list[type[Algorithm]] = [
    BC, MARWIL, DQN, DiscreteCQL, ContinuousCQL, BCQ, IQL, TD3, TD3BC, ReBRAC,
]  # fmt: skip
_OTHER_LEARNERS = ("constant", "linear", "trees", "rules")
"""Names that a user may have meant. They are no networks, and `learners` has them."""
_Class = TypeVar("_Class", bound=type[Algorithm])

_DESCRIPTIONS = {
    "discrete": "discrete",
    "continuous": "continuous (--action-kind changes that)",
    "composite": f"parts of both kinds, or of more than {MAX_COMBINATIONS:,} combinations",
}


def register_algorithm(algorithm: _Class) -> _Class:
    """Make a class known by its `name`, wherever an algorithm is named.

    Args:
        algorithm: A subclass of `Algorithm`. It is returned, so this works as a decorator.
    """
    _ALGORITHMS.append(algorithm)
    return algorithm


def suitable(actions: Actions) -> list[str]:
    """The names of the algorithms that can learn these actions.

    Args:
        actions: An action space, such as `logs.spec.actions`.
    """
    return list(dict.fromkeys(a.name for a in _ALGORITHMS if actions.kind in a.action_kinds))


def find_algorithm(name: str, actions: Actions) -> type[Algorithm]:
    named = [algorithm for algorithm in _ALGORITHMS if algorithm.name == name]
    if not named:
        hint = suggest(
            name, ["auto", *_OTHER_LEARNERS, *(a.name for a in _ALGORITHMS)], "algorithms"
        )
        raise OptionError(f"There is no algorithm {name!r}. {hint}")
    fitting = [algorithm for algorithm in named if actions.kind in algorithm.action_kinds]
    return check_fit((fitting or named)[-1], actions)


def check_fit(algorithm: _Class, actions: Actions) -> _Class:
    if actions.kind not in algorithm.action_kinds:
        others = _OTHER_LEARNERS if actions.kind == "discrete" else ()
        raise OptionError(
            f"{algorithm.name} needs {' or '.join(algorithm.action_kinds)} actions, and this log's "
            f"are {_DESCRIPTIONS[actions.kind]}. These fit it: {', '.join([*suitable(actions), *others])}."
        )
    return algorithm
