"""An environment's observations as named columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.episodes import Column
from backtrail.spec import Feature, LogError, OptionError

MASK = "action_mask"
_MAX_CATEGORIES = 10_000


@dataclass(frozen=True)
class Leaf:
    """One array, number or text of an observation, and the keys that lead to it."""

    path: tuple[Any, ...]
    space: spaces.Space[Any]
    feature: Feature

    @property
    def dtype(self) -> Any:
        if isinstance(self.space, spaces.Text):
            return object
        if self.feature.kind in ("category", "image"):
            return self.space.dtype
        return np.result_type(self.space.dtype, np.float32)


class ObservationLayout:
    """The leaves of an observation space, under the names that logs give them."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.leaves = list(_leaves(space, ()))
        self.features = [leaf.feature for leaf in self.leaves if leaf.path != (MASK,)]
        self._reading = [(leaf.path, leaf.dtype) for leaf in self.leaves]

    def parts(self, observation: Any) -> list[Column]:
        """Copies, since an environment may write its next observation into the same array."""
        parts = []
        for path, dtype in self._reading:
            value = observation
            for key in path:
                value = value[key]
            parts.append(np.array(value, dtype))
        return parts

    def columns(self, rows: Sequence[list[Column]]) -> dict[str, Column]:
        """Several results of `parts`, with a row each."""
        columns = {}
        for leaf, values in zip(self.leaves, zip(*rows, strict=True), strict=True):
            feature = leaf.feature
            try:
                column = np.stack(values) if leaf.dtype is object else np.array(values)
                columns[feature.name] = column.reshape(len(rows), *feature.shape)
            except ValueError:
                raise LogError(
                    f"The environment gave {feature.name!r} with shape {values[-1].shape}, "
                    f"but its observation space says {feature.shape}."
                ) from None
        return columns


def _leaves(space: spaces.Space[Any], path: tuple[Any, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in inner:
            yield from _leaves(part, (*path, key))
    else:
        yield Leaf(path, space, _feature(".".join(map(str, ("obs", *path))), space))


def _feature(name: str, space: spaces.Space[Any]) -> Feature:
    if isinstance(space, spaces.Text):
        return Feature(name=name, kind="category")
    if isinstance(space, spaces.Discrete) and space.n <= _MAX_CATEGORIES:
        values = range(int(space.start), int(space.start + space.n))
        return Feature(name=name, kind="category", categories=tuple(map(str, values)))
    if space.shape is None:
        raise OptionError(f"{name} is a {space}, which has no fixed shape. Wrap the environment.")
    if space.dtype == np.uint8 and len(space.shape) in (2, 3):
        return Feature(name=name, kind="image", shape=space.shape)
    return Feature(name=name, kind="vector" if space.shape else "number", shape=space.shape)
