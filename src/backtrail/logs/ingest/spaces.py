"""Gymnasium spaces, read by their attributes so that Gymnasium need not be imported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.spec import CompositeActions, ContinuousActions, DiscreteActions, OptionError


@dataclass(frozen=True)
class Declared:
    """What a space says of one number or label."""

    discrete: bool | None = None
    labels: tuple[Any, ...] = ()
    low: float = -np.inf
    high: float = np.inf


def space_leaves(space: Any, name: str = "") -> dict[str, Any]:
    """The spaces within Dict and Tuple spaces, by the dotted end of their columns' names."""
    parts = getattr(space, "spaces", None)
    if parts is None:
        return {name: space}
    named = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
    return {k: v for key, part in named for k, v in space_leaves(part, f"{name}.{key}").items()}


def match_leaves(space: Any, columns: list[str]) -> list[Any] | None:
    """Each column's space: by name where the names agree, else by position. None if neither fits."""
    leaves = space_leaves(space)
    by_length = sorted(leaves, key=len, reverse=True)
    ends = [next((end for end in by_length if f".{name}".endswith(end)), None) for name in columns]
    if len(leaves) == len(columns):
        named = None not in ends and len(set(ends)) == len(ends)
        return [leaves[end] for end in ends if end is not None] if named else [*leaves.values()]
    return None


def entries_of(space: Any) -> list[Declared]:
    """One for each number or label of a space, which may be one of `spec.Actions`."""
    if isinstance(space, CompositeActions):
        return [
            entry if part.declared else Declared(entry.discrete)
            for part in space.spaces
            for entry in entries_of(part)
        ]
    if isinstance(space, DiscreteActions):
        labels = [label if isinstance(label, tuple) else (label,) for label in space.labels]
        return [Declared(True, tuple(dict.fromkeys(part))) for part in zip(*labels, strict=True)]
    if isinstance(space, ContinuousActions):
        return [Declared(False, (), *pair) for pair in zip(space.low, space.high, strict=True)]
    kind = next((c.__name__ for c in type(space).__mro__ if c.__module__.startswith("gym")), "")
    if kind in ("Dict", "Tuple"):
        return [entry for leaf in space_leaves(space).values() for entry in entries_of(leaf)]
    if kind == "Box":
        bounds = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
        return [Declared(False, (), low, high) for low, high in bounds]
    if kind in ("Discrete", "MultiDiscrete"):
        sizes = np.ravel(space.n if kind == "Discrete" else space.nvec).tolist()
        pairs = zip(np.ravel(space.start).tolist(), sizes, strict=True)
        return [Declared(True, tuple(range(start, start + size))) for start, size in pairs]
    if kind == "MultiBinary":
        return [Declared(True, (0, 1))] * int(np.prod(space.shape))
    if kind == "Text":
        return [Declared(True)]
    raise OptionError(
        f"A {type(space).__name__} cannot be used as a space. Give a Gymnasium Box, Discrete, "
        "MultiDiscrete, MultiBinary, Text, Dict or Tuple."
    )
