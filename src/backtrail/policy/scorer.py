"""Scorers turn coded rows into a score for each action. They are all that a policy knows of a model."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from importlib import import_module
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from backtrail.coding import Coding
from backtrail.episodes import Column, View
from backtrail.spec import OptionError, PolicyError

Arrays = dict[str, Any]
"""NumPy arrays by name. An export passes JAX's or PyTorch's through the same code."""

NEVER = -1e30
"""The score of an action with no chance. It is finite, so that where only such actions are allowed,
they are drawn evenly."""


class Scorer:
    """The base of every model that acts.

    One of your own is a dataclass of arrays and JSON values that sets `kind`, defines `scores`
    or `pair_scores`, and is decorated with `register_scorer`. The other methods have defaults.
    """

    kind: ClassVar[str]
    """Its name in a saved policy."""
    sample: ClassVar[bool | None] = None
    """True if it must be sampled, false if it cannot be, and None to leave that to the acting rule."""
    temperature: float = 1.0
    """Sampling draws from the softmax of the scores divided by this."""

    def scores(self, inputs: Arrays) -> Any:
        """A score for each row and action, of shape (rows, actions). Higher is better.

        Args:
            inputs: The coded rows. `inputs["numbers"]` holds the standardised numeric features
                and `inputs["categories"]`, if there are any, the codes of the others.
        """
        raise NotImplementedError

    def pair_scores(self, inputs: Arrays, actions: Arrays) -> Any:
        """Define this in place of `scores` to score actions by the features in an action table.

        Args:
            inputs: The coded rows, as for `scores`.
            actions: The actions on offer, with `numbers` and `categories` coded in the same way.
                `actions["known"]` is each one's position among the labels at training, or -1 if
                it is new.

        Returns:
            A score for each row and each of these actions.
        """
        raise NotImplementedError

    def step(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        """The outputs for one decision per row, and the next state.

        The outputs are `scores`, or for continuous actions `mean` and `log_std` on the scale -1..1.
        """
        return {"scores": self.scores(inputs)}, state

    def in_reward_units(self, scores: Column, coding: Coding) -> Column:
        """Its scores as predicted values of the actions."""
        return scores

    def views(self, coding: Coding) -> Mapping[str, View]:
        """Each input as a view over the coded columns. By default, the current row."""
        return {name: View(name) for name in coding.columns}

    def initial_state(self, rows: int) -> Arrays:
        """What it remembers before an episode's first row."""
        return {}

    def stored(self) -> tuple[dict[str, Any], dict[str, Column]]:
        """JSON values and arrays from which `restore` makes it again."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        return {name: value for name, value in values.items() if name not in arrays}, arrays

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Column], coding: Coding
    ) -> Self:
        return cls(**settings, **arrays)

    @property
    def parameters(self) -> int:
        return sum(array.size for array in self.stored()[1].values())


_SCORERS: dict[str, type[Scorer]] = {}
_Kind = TypeVar("_Kind", bound=type[Scorer])
NETWORK = "network"


def register_scorer(scorer: _Kind) -> _Kind:
    """Make a scorer of your own known, so that policies that hold one can be saved and loaded.

    Args:
        scorer: A subclass of `Scorer` that sets `kind`. It is returned, so this works as a decorator.
    """
    if not isinstance(vars(scorer).get("kind"), str):
        raise OptionError(f"{scorer.__name__} needs a name of its own: kind = 'NAME'.")
    _SCORERS[scorer.kind] = scorer
    return scorer


def check_registered(scorers: Iterable[Scorer]) -> None:
    """What could not be loaded again is not saved."""
    for scorer in scorers:
        if getattr(scorer, "kind", None) not in _SCORERS:
            raise PolicyError(
                f"This policy cannot be saved, since its {type(scorer).__name__} is not a "
                "registered scorer. See `register_scorer`."
            )


def store(scorer: Scorer, prefix: str, arrays: dict[str, Column]) -> dict[str, Any]:
    """A scorer's description as JSON. Its arrays go into `arrays`, under names that start with `prefix`."""
    settings, own = scorer.stored()
    arrays |= {prefix + name: values for name, values in own.items()}
    # A policy's version is a hash of this, and the first format, of networks alone, named no kind.
    return {"model": settings} | ({} if scorer.kind == NETWORK else {"scorer": scorer.kind})


def restore(
    description: Mapping[str, Any], prefix: str, arrays: Mapping[str, Column], coding: Coding
) -> Scorer:
    """The inverse of `store`."""
    kind = description.get("scorer", NETWORK)
    if kind not in _SCORERS:
        raise PolicyError(
            f"The scorer {kind!r} is not registered. Import the module that defines it first, or "
            "give --import MODULE: loading never imports code by itself."
        )
    return _SCORERS[kind].restore(description["model"], below(prefix, arrays), coding)


def below(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


def namespace(array: Any) -> Any:
    """The library that an array belongs to: `numpy`, `jax.numpy` or `torch`."""
    if isinstance(array, np.ndarray):
        return np
    is_tensor = type(array).__module__.partition(".")[0] == "torch"
    return import_module("torch" if is_tensor else "jax.numpy")
