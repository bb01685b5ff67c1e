"""Which kind of action a policy picks, in the terms of its action table."""

from collections.abc import Iterator, Mapping

import numpy as np

from backtrail.episodes import ActionTable, Column
from backtrail.spec import Feature, spell

_MOST_TRAITS = 3
_TELLING = 0.55
"""A difference in standard deviations, times the feature's importance."""


def kind_of(table: ActionTable, picked: Column, importance: Mapping[str, float]) -> str:
    """What sets the picked actions apart from the table's. `picked` has a weight for each of its rows.

    A favourite action stands out in every way, so only features that drive the choice count.
    """
    traits = [
        (size * importance.get(f"{table.key}.{name}", 0), text)
        for name, (size, text) in _traits(table, picked / (picked.sum() or 1))
    ]
    telling = sorted(traits, reverse=True)[:_MOST_TRAITS]
    return ", ".join(text for size, text in telling if size > _TELLING)


def _traits(table: ActionTable, shares: Column) -> Iterator[tuple[str, tuple[float, str]]]:
    for feature in table.features:
        values = table.columns[feature.name]
        if feature.kind == "boolean":
            feature = feature.replace(kind="category", categories=("false", "true"))
            values = np.nan_to_num(values, nan=-1).astype(int)
        if feature.kind == "category":
            yield feature.name, _level(feature, values, shares)
        elif not feature.shape and shares @ ~np.isnan(values):
            yield (
                feature.name,
                _number(feature, values[~np.isnan(values)], shares[~np.isnan(values)]),
            )


def _level(feature: Feature, codes: Column, shares: Column) -> tuple[float, str]:
    size = len(feature.categories) + 1
    picked = np.bincount(codes + 1, shares, size)
    usual = np.bincount(codes + 1, None, size) / len(codes)
    code = int((picked - usual).argmax())
    level = f'"{feature.categories[code - 1]}"' if code else "missing"
    text = f"{feature.name} {level} ({picked[code]:.0%}, against {usual[code]:.0%} of the table)"
    return 2 * float(picked[code] - usual[code]), text


def _number(feature: Feature, values: Column, shares: Column) -> tuple[float, str]:
    """By rank, so that a long tail cannot hide a difference."""
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2
    shift = (np.average(ranks, weights=shares) - ranks.mean()) / (ranks.std() or 1)
    picked = np.quantile(values, 0.5, weights=shares, method="inverted_cdf")
    picked, usual = (spell(float(f"{x:.3g}")) for x in (picked, np.median(values)))
    text = f"{'high' if shift > 0 else 'low'} {feature.name} (median {picked}, against {usual})"
    return abs(float(shift)), text
