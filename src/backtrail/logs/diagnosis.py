"""Things in a log that are valid, and probably not what its owner meant."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.logs.ingest.names import some
from backtrail.spec import ContinuousActions, ReadOptions, spell

_ENOUGH_ROWS = 20


def of_ends(
    options: ReadOptions,
    summary: Mapping[str, Any],
    terminated_at: Counter[int],
    stranded: float,
    sample: Episodes,
) -> Iterator[str]:
    longest = summary["lengths"]["max"]
    count = terminated_at[longest]
    piles_up = count >= max(3, summary["episodes"] / 20, 3 * terminated_at[longest - 1])
    if piles_up and longest >= 5 and not options.time_limit and not _counts_steps(sample):
        yield (
            f"{count:,} of {summary['episodes']:,} episodes terminate after exactly {longest:,} steps, "
            f"and none is longer. If a clock cut them off, give --time-limit {longest}."
        )
    if stranded >= 0.25:
        yield (
            f"{stranded:.0%} of the reward is on the last rows of open or truncated episodes, which "
            "have no next observation and so no target: only cloning learns from them. If those "
            "episodes are over, give --ends terminated or --idle."
        )


def _counts_steps(sample: Episodes) -> bool:
    """Where a feature does, the horizon is part of the state, and reaching it is a true end."""
    numbers = [sample.features[f.name] for f in sample.spec.features if f.kind == "number"]
    return any(np.ptp(column + way * sample.step) == 0 for column in numbers for way in (-1, 1))


def of_totals(summary: Mapping[str, Any]) -> Iterator[str]:
    actions = summary["actions"]
    if summary["returns"]["min"] == summary["returns"]["max"] == summary["rewards"]["max"] == 0:
        yield "Every reward is 0, so there is nothing to learn but to copy the logged actions."
    if actions["kind"] == "discrete":
        unused = [
            spell(x) for x, n in zip(actions["labels"], actions["counts"], strict=True) if not n
        ]
        if table := summary["action_table"]:
            if new := [*map(spell, table["never_logged"])]:
                yield (
                    f"Never logged, and so known by their features alone ({len(new):,} of "
                    f"{table['actions']:,} actions): {some(new)}."
                )
        elif unused:
            yield f"Never taken, so the log says nothing of them: {some(unused)}."
        if len(actions["labels"]) == 1:
            yield "Only one action was ever taken, so there is nothing to choose between."
        elif summary["propensities"] and summary["propensities"]["min"] == 1:
            yield (
                "Every propensity is 1: the logging policy never explored, so the log can hardly "
                "show that another policy is better."
            )


def of_sample(episodes: Episodes) -> Iterator[str]:
    for feature in episodes.spec.features:
        if episodes.rows >= _ENOUGH_ROWS and feature.kind in ("number", "vector"):
            yield from _of_outliers(feature.name, episodes.features[feature.name])
    actions = episodes.spec.actions
    if isinstance(actions, ContinuousActions) and not actions.declared and episodes.rows >= 100:
        low, high = np.nanquantile(episodes.action[:, 0], [0.1, 0.9])
        if actions.high[0] - actions.low[0] > 50 * (high - low) > 0:
            yield (
                f"Most actions lie within {low:.3g}..{high:.3g}, but they reach {actions.low[0]:.3g}.."
                f"{actions.high[0]:.3g}. If they were clipped when applied, give --action-bounds."
            )


def _of_outliers(name: str, values: Column) -> Iterator[str]:
    if (sizes := np.abs(values[~np.isnan(values)])).any():
        usual = np.quantile(sizes[sizes > 0][:20_000], 0.9)
        if sizes.max() > 1e6 * usual:
            yield f"The feature {name!r} reaches {sizes.max():.3g}, but is mostly below {usual:.3g}."
