"""Things in a log that are valid, and probably not what its owner meant."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.logs.ingest.names import fold
from backtrail.spec import ContinuousActions, DiscreteActions, Feature, ReadOptions, spell

_ENOUGH_ROWS = 20
_ALMOST_ALL = 0.97
"""The share of the reward's variance which one feature may explain without suspicion."""
_ID_NAME = re.compile(r"(?i:(^|[_. -])(id|uuid|guid|key|index))$|[a-z]I[dD]$")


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
        if unused:
            yield f"Never taken, so the log says nothing of them: {_some(unused)}."
        if len(actions["labels"]) == 1:
            yield "Only one action was ever taken, so there is nothing to choose between."
        elif summary["propensities"] and summary["propensities"]["min"] == 1:
            yield (
                "Every propensity is 1: the logging policy never explored, so the log can hardly "
                "show that another policy is better."
            )


def of_sample(episodes: Episodes) -> Iterator[str]:
    for feature in episodes.spec.features:
        yield from _of_spelling(f"The feature {feature.name!r}", feature.categories)
        if episodes.rows >= _ENOUGH_ROWS and feature.kind != "image":
            yield from _of_feature(feature, episodes.features[feature.name], episodes)
    actions = episodes.spec.actions
    if isinstance(actions, DiscreteActions):
        yield from _of_spelling("The action", [x for x in actions.labels if isinstance(x, str)])
    if isinstance(actions, ContinuousActions) and not actions.declared and episodes.rows >= 100:
        low, high = np.nanquantile(episodes.action[:, 0], [0.1, 0.9])
        if actions.high[0] - actions.low[0] > 50 * (high - low) > 0:
            yield (
                f"Most actions lie within {low:.3g}..{high:.3g}, but they reach {actions.low[0]:.3g}.."
                f"{actions.high[0]:.3g}. If they were clipped when applied, give --action-bounds."
            )


def _of_spelling(subject: str, texts: Sequence[str]) -> Iterator[str]:
    plain: dict[str, str] = {}
    for text in texts if len(texts) <= 1000 else ():
        twin = plain.setdefault(fold(text).rstrip("."), text)
        if twin != text and len(text) > 1:
            yield f"{subject} has both {twin!r} and {text!r}, which count as different."
            return


def _of_feature(feature: Feature, values: Column, episodes: Episodes) -> Iterator[str]:
    name, fix = feature.name, f"leave it out with --ignore {shlex.quote(feature.name)}."
    if _is_id(feature, values, episodes):
        advice = f"Name it in --episode, or {fix}" if episodes.key is None else f"If it is, {fix}"
        yield f"The feature {name!r} looks like an id, which a policy can only learn by heart. {advice}"
        return
    if _explained(feature, values, episodes.reward) > _ALMOST_ALL:
        yield (
            f"The feature {name!r} gives the reward away: by itself it predicts it almost exactly. "
            f"If it is known only after the decision, {fix}"
        )
    elif (
        _ENOUGH_ROWS <= len(episodes) < episodes.rows
        and _explained(feature, values[episodes.first_rows], episodes.returns()) > _ALMOST_ALL
        and not feature.shape
    ):
        yield (
            f"The feature {name!r} gives the episode's total reward away at its first row. "
            f"If it is known only afterwards, {fix}"
        )
    if _is_action(feature, values, episodes):
        yield f"The feature {name!r} repeats the action. If it is known only after the decision, {fix}"
    if feature.kind != "category" and (present := np.abs(values[~np.isnan(values)])).any():
        usual = np.quantile(present[present > 0][:20_000], 0.9)
        if present.max() > 1e6 * usual:
            yield f"The feature {name!r} reaches {present.max():.3g}, but is mostly below {usual:.3g}."


def _is_id(feature: Feature, values: Column, episodes: Episodes) -> bool:
    is_text = feature.kind == "category"
    if not is_text and (feature.kind != "number" or (values != np.floor(values)).any()):
        return False
    distinct = len(np.unique(values))
    per_episode = bool((values == values[episodes.first_rows][episodes.episode_of_row]).all())
    share = distinct / (len(episodes) if per_episode else episodes.rows)
    if (
        _ID_NAME.search(feature.name)
        and distinct >= _ENOUGH_ROWS
        and (share > 0.05 or distinct > 1000)
    ):
        return True
    return distinct >= _ENOUGH_ROWS and (share > 0.5 if is_text else share == 1)


def _explained(feature: Feature, values: Column, outcome: Column) -> float:
    """The share of the outcome's variance that a line, or a mean for each category, explains."""
    centred = outcome - outcome.mean()
    if np.count_nonzero(outcome != np.median(outcome)) < 3:
        return 0.0
    centred = centred / np.abs(centred).max()
    if feature.kind == "category":
        counts = np.bincount(values + 1)
        if np.count_nonzero(counts) > len(values) / 5:
            return 0.0
        return float(
            (np.bincount(values + 1, centred) ** 2 / np.maximum(counts, 1)).sum()
            / (centred @ centred)
        )
    entries = values.reshape(len(values), -1)[:, :256].astype(float)
    # A value that is there only when the reward is, as an order's size is there only after a sale.
    candidates = [np.nan_to_num(entries), np.nan_to_num(entries) != 0, np.isnan(entries)]
    stacked = np.concatenate(candidates, axis=1, dtype=float)
    stacked -= stacked.mean(axis=0)
    spread = (stacked**2).sum(axis=0)
    shares = [
        (target @ stacked) ** 2 / np.maximum(spread * (target @ target), 1e-300)
        for target in (centred, (outcome != 0) - (outcome != 0).mean())
    ]
    return float(np.max(shares))


def _is_action(feature: Feature, values: Column, episodes: Episodes) -> bool:
    if feature.shape or feature.kind == "boolean":
        return False
    if not isinstance(actions := episodes.spec.actions, DiscreteActions):
        return feature.kind == "number" and np.array_equal(values, episodes.action[:, 0])
    # The same spelling as the action, since a rule may rightly follow one feature.
    own, taken = values[:1000].tolist(), episodes.action[:1000].tolist()
    return len(set(taken)) > 1 and all(
        (feature.categories[x] if feature.categories else spell(x)) == spell(actions.labels[action])
        for x, action in zip(own, taken, strict=True)
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if names[10:] else "")
