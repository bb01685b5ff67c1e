"""The inputs and outputs that a model declares, and the check that holds it to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from pydantic import PositiveInt

from backtrail.coding import ACTION, CATEGORIES, FIRST_CATEGORY, IMAGE, NUMBERS, REWARD, Coding
from backtrail.episodes import View
from backtrail.spec import BacktrailError, DiscreteActions, Frozen

PREVIOUS_ACTION, PREVIOUS_REWARD = "previous_action", "previous_reward"


class SpecError(BacktrailError):
    """A model was given, or gave, something other than it declares."""


@dataclass(frozen=True)
class TensorSpec:
    """The shape of one tensor after its batch and time axes."""

    shape: tuple[int, ...]
    """The length of each axis."""
    dtype: str = "float32"


Specs = Mapping[str, TensorSpec]


class ModelSpec(Frozen):
    """The sizes of the coded columns, and the views of them that a model asks for."""

    numbers: int = 0
    """The number of numeric inputs, with the flags that mark missing ones."""
    categories: tuple[int, ...] = ()
    """The number of codes of each category feature."""
    images: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The name and shape of each image."""
    action_size: int = 0
    discrete: bool = True
    """Whether an action is one label."""

    frames: PositiveInt = 1
    """How many of the latest observations are stacked."""
    previous_action: bool = False
    """Whether the last action is an input."""
    previous_reward: bool = False
    """Whether the last reward is an input."""

    @classmethod
    def of(
        cls,
        coding: Coding,
        frames: int = 1,
        previous_action: bool = False,
        previous_reward: bool = False,
    ) -> "ModelSpec":
        """The sizes of a log's coded columns.

        Args:
            coding: How the log's values become inputs, as `fit_coding` gives it.
            frames: How many of the latest observations are stacked.
            previous_action: Whether the last action is an input.
            previous_reward: Whether the last reward is an input.
        """
        return cls(
            numbers=len(coding.centre) + len(coding.flagged),
            categories=tuple(FIRST_CATEGORY + len(known) for known in coding.vocabularies.values()),
            images=tuple((IMAGE + f.name, f.shape) for f in coding.features if f.kind == "image"),
            action_size=coding.actions.size,
            discrete=isinstance(coding.actions, DiscreteActions),
            frames=frames,
            previous_action=previous_action,
            previous_reward=previous_reward,
        )

    @property
    def tensors(self) -> Specs:
        """The shape and type of each input, by name."""
        stack = (self.frames,) if self.frames > 1 else ()
        tensors = {NUMBERS: TensorSpec((*stack, self.numbers))}
        if self.categories:
            tensors[CATEGORIES] = TensorSpec((*stack, len(self.categories)), "int32")
        tensors |= {name: TensorSpec((*stack, *shape), "uint8") for name, shape in self.images}
        if self.previous_action:
            action = TensorSpec((), "int32") if self.discrete else TensorSpec((self.action_size,))
            tensors[PREVIOUS_ACTION] = action
        if self.previous_reward:
            tensors[PREVIOUS_REWARD] = TensorSpec(())
        return MappingProxyType(tensors)

    @property
    def views(self) -> Mapping[str, View]:
        """Where each of `tensors` comes from."""
        shift = tuple(range(1 - self.frames, 1)) if self.frames > 1 else 0
        earlier = {PREVIOUS_ACTION: View(ACTION, -1), PREVIOUS_REWARD: View(REWARD, -1)}
        return MappingProxyType(
            {name: earlier.get(name, View(name, shift)) for name in self.tensors}
        )


def check_tensors(
    tensors: Mapping[str, Any], specs: Specs, what: str, leading: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """Check tensors of any framework against their specs, and return their shared leading axes."""
    for name, spec in specs.items():
        if name not in tensors:
            raise SpecError(f"{what} {name!r} is missing; there are only {sorted(tensors)}.")
        shape = tuple(tensors[name].shape)
        if leading is None:
            leading = shape[: max(len(shape) - len(spec.shape), 1)]
        if shape != leading + spec.shape:
            raise SpecError(
                f"{what} {name!r} has shape {shape}, but {leading + spec.shape} is expected."
            )
    return leading or ()
