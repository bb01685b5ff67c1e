"""What features and actions look like."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr

from backtrail.spec.base import Frozen

Scalar = StrictBool | StrictInt | StrictFloat | StrictStr
Label = Scalar | tuple[Scalar, ...]

MAX_COMBINATIONS = 1_000
"""Discrete parts with more logged combinations than this are `CompositeActions`."""


def spell(value: Any) -> str:
    """A label or category as text, so that 7, 7.0 and "7" match from file to file, and "007" does not."""
    if type(value) is str:
        return value
    if isinstance(value, tuple | list):
        return "|".join(map(spell, value))
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


class Feature(Frozen):
    """One input of a decision. A nested one has a dotted name, such as `obs.pole.side` or `obs.0`.

    Its column holds floats with NaN for missing (number, boolean, vector), int32 positions in
    `categories` with -1 for missing (category), or uint8 pixels (image).
    """

    name: str
    kind: Literal["number", "boolean", "category", "vector", "image"]
    shape: tuple[int, ...] = ()
    categories: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class DiscreteActions(Frozen):
    """A choice among labels. The action column holds int32 positions in `labels`.

    An action of several discrete parts has tuples as labels. `parts` names them, unless they
    share one vector column.
    """

    kind: Literal["discrete"] = "discrete"
    labels: tuple[Label, ...]
    parts: tuple[str, ...] = ()
    declared: bool = False

    @property
    def size(self) -> int:
        return len(self.labels)


class ContinuousActions(Frozen):
    """Numbers in the log's units. The action column holds floats of shape (rows, size).

    `shape` is that of one action as logged, () for a plain number. `parts` names the columns
    where each number has its own. Bounds that are not `declared` are the extremes in the log.
    """

    kind: Literal["continuous"] = "continuous"
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...] = ()
    parts: tuple[str, ...] = ()
    declared: bool = False

    @property
    def size(self) -> int:
        return len(self.low)


class CompositeActions(Frozen):
    """Parts of both kinds, or discrete ones with too many combinations. They can only be cloned.

    The action column holds floats of shape (rows, size): each part in turn, a discrete one as
    the position of its label. `parts` is empty where they share one vector column.
    """

    kind: Literal["composite"] = "composite"
    spaces: tuple[DiscreteActions | ContinuousActions, ...]
    parts: tuple[str, ...] = ()

    @property
    def slices(self) -> list[slice]:
        """Where each part lies in the action column."""
        slices, start = [], 0
        for space in self.spaces:
            stop = start + (1 if space.kind == "discrete" else space.size)
            slices.append(slice(start, stop))
            start = stop
        return slices

    @property
    def size(self) -> int:
        return self.slices[-1].stop  # type: ignore[no-any-return]


Actions = Annotated[
    DiscreteActions | ContinuousActions | CompositeActions, Field(discriminator="kind")
]


class LogSpec(Frozen):
    """The features and actions of a log."""

    features: tuple[Feature, ...]
    actions: Actions
