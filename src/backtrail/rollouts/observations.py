"""An environment's observations as named columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.episodes import Column
from backtrail.interop.spaces import Leaf, space_leaves
from backtrail.spec import Feature, LogError, OptionError

MASK = "action_mask"
_MAX_CATEGORIES = 10_000


class ObservationColumns:
    """The leaves of an observation space, under the names that logs give them."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.leaves = {leaf.name("obs"): leaf for leaf in space_leaves(space)}
        self.with_mask = [_feature(name, leaf.space) for name, leaf in self.leaves.items()]
        self.features = [feature for feature in self.with_mask if feature.name != f"obs.{MASK}"]
        self._dtypes = list(map(_dtype, self.leaves.values(), self.with_mask))

    def parts(self, observation: Any) -> list[Column]:
        """Copies, since an environment may write its next observation into the same array."""
        pairs = zip(self.leaves.values(), self._dtypes, strict=True)
        return [np.array(leaf.pick(observation), dtype) for leaf, dtype in pairs]

    def columns(self, rows: Sequence[list[Column]]) -> dict[str, Column]:
        """Several results of `parts`, with a row each."""
        columns = {}
        for feature, values in zip(self.with_mask, zip(*rows, strict=True), strict=True):
            try:
                column = np.stack(values) if values[0].dtype == object else np.array(values)
                columns[feature.name] = column.reshape(len(rows), *feature.shape)
            except ValueError:
                raise LogError(
                    f"The environment gave {feature.name!r} with shape {values[-1].shape}, "
                    f"but its observation space says {feature.shape}."
                ) from None
        return columns


def _dtype(leaf: Leaf, feature: Feature) -> Any:
    if leaf.kind == "Text":
        return object
    if feature.kind in ("category", "image"):
        return leaf.space.dtype
    return np.result_type(leaf.space.dtype, np.float32)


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
