"""What a declared space says of a log's columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.interop.spaces import Leaf, space_leaves
from backtrail.spec import CompositeActions, ContinuousActions, DiscreteActions


@dataclass(frozen=True)
class Declared:
    """What a space says of one number or label."""

    discrete: bool | None = None
    labels: tuple[Any, ...] = ()
    low: float = -np.inf
    high: float = np.inf


def match_leaves(space: Any, columns: list[str]) -> list[Any] | None:
    """Each column's space: by name where the names agree, else by position. None if neither fits."""
    by_suffix = {leaf.name(""): leaf.space for leaf in space_leaves(space)}
    if len(by_suffix) != len(columns):
        return None
    suffixes = [
        max(filter(f".{column}".endswith, by_suffix), key=len, default="") for column in columns
    ]
    names_agree = set(suffixes) == set(by_suffix)
    return [by_suffix[suffix] for suffix in (suffixes if names_agree else by_suffix)]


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
    return [entry for leaf in space_leaves(space) for entry in _leaf_entries(leaf)]


def _leaf_entries(leaf: Leaf) -> list[Declared]:
    if leaf.kind == "Text":
        return [Declared(discrete=True)]
    lows, highs = (bound.ravel().tolist() for bound in leaf.bounds())
    bounds = zip(lows, highs, strict=True)
    if leaf.is_discrete:
        return [Declared(True, tuple(range(low, high + 1))) for low, high in bounds]
    return [Declared(False, (), low, high) for low, high in bounds]
