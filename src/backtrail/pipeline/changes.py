"""Changes in the data from period to period, and which of them make a promotion unsafe.

Periods are compared by small profiles. A change counts only when it is both large and far beyond
chance, since the check is made for every column on every day.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from backtrail.coding.fitting import Moments
from backtrail.episodes import Column, Episodes
from backtrail.spec import DiscreteActions, spell

Profile = dict[str, Any]
"""JSON: `rows`, `reward` and `numbers` (moments), `categories` (counts), and `actions` (labels)."""

_FEWEST_VALUES = 20
_BEYOND_CHANCE = 6.0
_MOST_CATEGORIES = 50


@dataclass(frozen=True)
class Change:
    column: str
    message: str
    unsafe: bool = False


def profiles(blocks: Iterable[Episodes], period_column: str) -> dict[int, Profile]:
    """A profile of the trainable rows of each period."""
    totals: dict[int, dict[tuple[str, str], Any]] = {}
    for block in blocks:
        periods = block.extras[period_column]
        counted = np.ones(block.rows, bool) if block.trainable is None else block.trainable
        for period in np.unique(periods[counted]).tolist():
            total = totals.setdefault(int(period), {})
            for key, part in _statistics(block, np.flatnonzero(counted & (periods == period))):
                total[key] = total[key] + part if key in total else part
    return {period: _profile(total) for period, total in sorted(totals.items())}


def _statistics(block: Episodes, rows: Column) -> Iterator[tuple[tuple[str, str], Any]]:
    yield ("reward", ""), Moments.of(block.as_logged(block.reward[rows, None]))
    # In a catalogue, new actions are no news.
    if isinstance(actions := block.spec.actions, DiscreteActions) and not block.action_table:
        yield ("actions", ""), _count(block.action[rows], map(spell, actions.labels))
    for feature in block.spec.features:
        if feature.kind == "category":
            counts = _count(block.features[feature.name][rows], feature.categories)
            yield ("categories", feature.name), counts
        elif feature.kind != "image":
            values = block.features[feature.name][rows].reshape(len(rows), -1)
            yield ("numbers", feature.name), Moments.of(values.astype(float))


def _count(codes: Column, names: Iterable[str]) -> Counter[str]:
    known, counts = list(names), np.bincount(codes[codes >= 0])
    return Counter({known[code]: int(counts[code]) for code in np.flatnonzero(counts)})


def _profile(total: Mapping[tuple[str, str], Any]) -> Profile:
    def moments(of: Moments) -> dict[str, Any]:
        parts = {"count": of.count, "mean": of.mean, "deviation": of.deviation}
        return {name: np.nan_to_num(values).tolist() for name, values in parts.items()}

    def counts(of: Counter[str]) -> dict[str, Any]:
        return {"count": [of.total()], "commonest": dict(of.most_common(_MOST_CATEGORIES))}

    return {
        "rows": int(total["reward", ""].count[0]),
        "reward": moments(total["reward", ""]),
        "actions": sorted(total.get(("actions", ""), ())),
        "numbers": {n: moments(of) for (kind, n), of in total.items() if kind == "numbers"},
        "categories": {n: counts(of) for (kind, n), of in total.items() if kind == "categories"},
    }


def find_changes(by_period: Mapping[int, Profile], reward: str) -> list[Change]:
    """All changes in the newest period, and unsafe ones between earlier periods that still train."""
    periods = sorted(by_period)
    changes = list(_presence(by_period[periods[-1]], [by_period[p] for p in periods[:-1]]))
    for earlier, period in pairwise(periods):
        old, new = by_period[earlier], by_period[period]
        found = [*_reward_change(reward, old["reward"], new["reward"], period)]
        for name in new["numbers"].keys() & old["numbers"].keys():
            found += _number_change(name, old["numbers"][name], new["numbers"][name], period)
        for name in new["categories"].keys() & old["categories"].keys():
            found += _category_change(name, old["categories"][name], new["categories"][name])
        changes += [change for change in found if change.unsafe or period == periods[-1]]
    return sorted(changes, key=lambda change: (not change.unsafe, change.column, change.message))


def _presence(newest: Profile, earlier: list[Profile]) -> Iterator[Change]:
    def filled(profile: Profile) -> dict[str, float]:
        columns = profile["numbers"] | profile["categories"]
        return {name: max(of["count"]) / profile["rows"] for name, of in columns.items()}

    if not earlier:
        return
    now, before = filled(newest), [filled(profile) for profile in earlier]
    for name in now.keys() | before[-1].keys():
        share, last = now.get(name, 0.0), before[-1].get(name, 0.0)
        usual = max(shares.get(name, 0.0) for shares in before)
        if not share and usual > 0.5:
            yield Change(name, f"The column {name!r} is missing from the newest period.", True)
        elif share and not usual:
            yield Change(name, f"The column {name!r} is new.")
        elif last - share > 0.25 and min(newest["rows"], earlier[-1]["rows"]) >= 100:
            yield Change(name, f"{name!r} is filled in {share:.0%} of rows, down from {last:.0%}.")
    known = {label for profile in earlier for label in profile["actions"]}
    if new := [label for label in newest["actions"] if label not in known]:
        yield Change("", f"The newest period has new actions: {', '.join(new[:10])}.")


def _shifts(old: Mapping[str, Any], new: Mapping[str, Any]) -> Column:
    """How far each entry's mean moved, or 0 where chance could explain it."""
    if len(old["mean"]) != len(new["mean"]):
        return np.zeros(len(new["mean"]))
    counts = np.array([old["count"], new["count"]])
    deviations = np.array([old["deviation"], new["deviation"]])
    # The larger deviation stands for both: a period without one rare event has none of its own.
    error = deviations.max(axis=0) * np.sqrt((1 / np.maximum(counts, 1)).sum(axis=0))
    shift = np.abs(np.subtract(new["mean"], old["mean"]))
    certain = (shift > _BEYOND_CHANCE * error) & (counts.min(axis=0) >= _FEWEST_VALUES)
    return np.where(certain & ~np.isclose(new["mean"], old["mean"], rtol=1e-6, atol=0), shift, 0)


def _moved(name: str, old: float, new: float, period: int) -> str:
    return f"The mean of {name!r} moved from {old:.4g} to {new:.4g} in period {period}."


def _reward_change(
    name: str, old: Mapping[str, Any], new: Mapping[str, Any], period: int
) -> Iterator[Change]:
    shift, means = _shifts(old, new)[0], (old["mean"][0], new["mean"][0])
    before, after = (float(np.hypot(of["mean"][0], of["deviation"][0])) for of in (old, new))
    # A fivefold size means other units or a broken join. Rewards that only begin are neither.
    unsafe = before > 0 and not 1 / 5 < after / before < 5
    if shift and (unsafe or shift > 0.5 * min(old["deviation"][0], *map(abs, means))):
        yield Change(name, _moved(name, *means, period), unsafe)


def _number_change(
    name: str, old: Mapping[str, Any], new: Mapping[str, Any], period: int
) -> Iterator[Change]:
    shifts = _shifts(old, new)
    if not shifts.any():
        return
    narrower = np.minimum(old["deviation"], new["deviation"])
    # Calendar features and counters are constant within a period, and jump by design.
    steady = narrower > 1e-9 * np.abs(new["mean"])
    distance = np.where(steady, shifts / np.where(steady, narrower, 1), 0)
    entry = int(distance.argmax())
    if distance[entry] > 0.5:
        spelled = name if len(shifts) == 1 else f"{name}[{entry}]"
        message = _moved(spelled, old["mean"][entry], new["mean"][entry], period)
        yield Change(name, message, bool(distance[entry] > 10))


def _category_change(name: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Change]:
    totals = old["count"][0], new["count"][0]
    if min(totals) < _FEWEST_VALUES:
        return
    shares = {
        value: (
            old["commonest"].get(value, 0) / totals[0],
            new["commonest"].get(value, 0) / totals[1],
        )
        for value in sorted(old["commonest"] | new["commonest"])
    }
    value, (before, after) = max(shares.items(), key=lambda item: abs(item[1][0] - item[1][1]))
    error = 0.5 * np.sqrt(1 / totals[0] + 1 / totals[1])
    if abs(after - before) > max(0.2, _BEYOND_CHANCE * error):
        yield Change(name, f"{name!r} is {value!r} in {after:.0%} of rows, after {before:.0%}.")
