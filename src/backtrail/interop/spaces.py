"""The one walker of Gymnasium spaces. It goes by their attributes, and does not import Gymnasium."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backtrail.spec import OptionError


def kind_of(space: Any) -> str:
    """The name of the Gymnasium class that a space is or extends, such as `Box`."""
    ancestors = type(space).__mro__
    return next((cls.__name__ for cls in ancestors if cls.__module__.startswith("gym")), "")


@dataclass(frozen=True)
class Leaf:
    """A space that is neither a Dict nor a Tuple, and the keys that lead to it."""

    path: tuple[Any, ...]
    space: Any

    @property
    def kind(self) -> str:
        return kind_of(self.space)

    @property
    def is_discrete(self) -> bool:
        return self.kind in ("Discrete", "MultiDiscrete", "MultiBinary")

    def name(self, root: str) -> str:
        """The name of its column, such as `obs.pole.0`."""
        return ".".join(map(str, (root, *self.path)))

    def pick(self, value: Any) -> Any:
        """This leaf's part of a value of the whole space."""
        for key in self.path:
            value = value[key]
        return value

    def bounds(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The lowest and the highest value of each entry, in the space's shape."""
        space = self.space
        match self.kind:
            case "Box":
                return space.low, space.high
            case "Discrete":
                return np.asarray(space.start), np.asarray(space.start + space.n - 1)
            case "MultiDiscrete":
                return space.start, space.start + space.nvec - 1
            case "MultiBinary":
                return np.zeros(space.shape, int), np.ones(space.shape, int)
        raise OptionError(
            f"A {type(space).__name__} is not supported as a space. Use a Gymnasium Box, Discrete, "
            "MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
        )


def map_space(function: Callable[[Leaf], Any], space: Any, path: tuple[Any, ...] = ()) -> Any:
    """The function's result for each leaf in turn, nested in dicts and tuples as the space is."""
    match kind_of(space):
        case "Dict":
            parts = space.spaces.items()
            return {key: map_space(function, part, (*path, key)) for key, part in parts}
        case "Tuple":
            parts = enumerate(space.spaces)
            return tuple(map_space(function, part, (*path, index)) for index, part in parts)
    return function(Leaf(path, space))


def space_leaves(space: Any) -> list[Leaf]:
    leaves: list[Leaf] = []
    map_space(leaves.append, space)
    return leaves
