"""Cutting a column into a few segments."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.learners.rules.columns import roundest
from backtrail.spec import ReadOptions, spell

MISSING, OTHER = "(missing)", "(other)"


@dataclass(frozen=True, eq=False)
class Grouping:
    """A column, cut into a few segments."""

    labels: list[str]
    codes: Column
    """For each row, a position in `labels`."""

    @classmethod
    def of(cls, values: Column, names: Sequence[str] | None, most: int) -> "Grouping":
        """Each of a few values, the commonest categories, or quartiles. `names` are a category's."""
        if names is None and values.dtype.kind not in "fiuM":
            text = [
                "" if value is None or value != value else spell(value) for value in values.tolist()
            ]
            levels, codes = np.unique(["", *text], return_inverse=True)
            return cls.of(codes[1:] - 1, levels[1:].tolist(), most)
        missing = values < 0 if names is not None else np.isnan(values)
        distinct, counts = np.unique(values[~missing], return_counts=True)
        if names is not None or len(distinct) <= min(most, 12):
            kept = np.sort(distinct[np.argsort(-counts, kind="stable")[:most]])
            labels = [_text(value) if names is None else names[value] for value in kept]
            codes = np.where(np.isin(values, kept), np.searchsorted(kept, values), len(kept))
        else:
            edges = _quartiles(values[~missing])
            labels, codes = _ranges(edges), np.searchsorted(edges, values)
        labels = [*labels, OTHER, MISSING]
        return cls(labels, np.where(missing, len(labels) - 1, codes))


def _text(value: Any) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "auto"))
    return spell(float(str(value))) if isinstance(value, np.floating) else str(value)


def _quartiles(values: Column) -> Column:
    """Round numbers near them."""
    ordered = np.sort(values)
    places, leeway = len(ordered) * np.arange(1, 4) // 4, len(ordered) // 100
    edges = ordered[places]
    if values.dtype.kind != "M":
        spans = zip(ordered[places - leeway], ordered[places + leeway], strict=True)
        edges = np.array([roundest(low, high) if low < high else low for low, high in spans])
    edges = np.unique(edges[edges < ordered[-1]])
    return edges if len(edges) else ordered[ordered < ordered[-1]][-1:]


def _ranges(edges: Column) -> list[str]:
    names = [_text(edge) for edge in edges]
    between = [f"over {low}, up to {high}" for low, high in pairwise(names)]
    return [f"up to {names[0]}", *between, f"over {names[-1]}"]


def segment_columns(
    episodes: Episodes, options: ReadOptions
) -> dict[str, tuple[Column, Sequence[str] | None]]:
    """What can be cut into segments: its values for each row, and their names if it is a category."""
    found: dict[str, tuple[Column, Sequence[str] | None]] = {}
    for feature in episodes.spec.features:
        values = episodes.features[feature.name]
        if feature.kind == "boolean":
            found[feature.name] = np.nan_to_num(values, nan=-1).astype(int), ("false", "true")
        elif not feature.shape:
            found[feature.name] = values, feature.categories if feature.kind == "category" else None
    found |= {name: (values, None) for name, values in episodes.extras.items() if values.ndim == 1}
    if options.time and episodes.time is not None:
        found[options.time] = episodes.time, None
    if options.agent and episodes.agent is not None:
        found[options.agent] = episodes.agent[episodes.episode_of_row], None
    return found
