"""How a policy's actions differ from the logged ones, and which features drive them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.evaluation.choices import label_chances
from backtrail.evaluation.contenders import Contender
from backtrail.evaluation.intervals import figure
from backtrail.spec import DiscreteActions, Feature, spell

_ROWS, _SHUFFLED_ROWS = 20_000, 2000
_LABELS, _FEATURES, _SEGMENTS, _GROUPS = 12, 100, 4, 6


def excerpt(episodes: Episodes, rows: int, seed: int) -> Episodes:
    """Random whole episodes with about this many rows."""
    order = np.random.default_rng([seed, 6]).permutation(len(episodes))
    count = 1 + np.searchsorted(np.cumsum(episodes.lengths[order]), rows)
    return episodes.take(np.sort(order[:count]))


def explain(contender: Contender, episodes: Episodes, seed: int) -> dict[str, Any]:
    """The `actions`, `segments` and `drivers` of a report, at the logged states."""
    episodes = excerpt(episodes, _ROWS, seed)
    labels, logged, chosen = _shares(contender, episodes, seed)
    drivers = _drivers(contender, excerpt(episodes, _SHUFFLED_ROWS, seed), seed)
    rank = {driver["feature"]: place for place, driver in enumerate(drivers)}
    plain = [f for f in episodes.spec.features if f.kind in ("number", "boolean", "category")]

    def compare(rows: Column | slice) -> dict[str, Column]:
        return {"logged": logged[rows].mean(axis=0), "policy": chosen[rows].mean(axis=0)}

    segments = []
    for feature in sorted(plain, key=lambda feature: rank.get(feature.name, len(rank))):
        groups = _groups(feature, episodes.features[feature.name])
        if len(groups) > 1:
            shown = [
                {"label": k, "rows": rows.sum(), **compare(rows)} for k, rows in groups.items()
            ]
            segments.append({"feature": feature.name, "groups": shown})
        if len(segments) == _SEGMENTS:
            break
    kind = "discrete" if isinstance(episodes.spec.actions, DiscreteActions) else "continuous"
    actions = {"kind": kind, "labels": labels, **compare(slice(None))}
    return {"actions": actions, "segments": segments, "drivers": drivers}


def _drawn(contender: Contender, episodes: Episodes, seed: int) -> Column:
    """One action per row, with the same luck at every call."""
    rng, drawn = np.random.default_rng([seed, 7]), np.zeros(episodes.action.shape)
    for places, distribution in contender.distributions(episodes):
        rows = places[places < episodes.rows]
        drawn[rows, : distribution.actions.size] = distribution.draw(rng)[0][: len(rows)]
    return drawn


def _shares(
    contender: Contender, episodes: Episodes, seed: int
) -> tuple[list[str], Column, Column]:
    """Labels, and each row's share in them as logged and under the policy."""
    actions = episodes.spec.actions
    if not isinstance(actions, DiscreteActions):
        numbers = [episodes.action[:, 0], _drawn(contender, episodes, seed)[:, 0]]
        edges = np.histogram_bin_edges(np.concatenate(numbers), 8)
        logged, chosen = (np.eye(8)[np.digitize(values, edges[1:-1])] for values in numbers)
        return _ranges(edges), logged, chosen
    chosen = label_chances(contender, episodes)[: episodes.rows]
    logged = episodes.action[:, None] == np.arange(actions.size)
    busiest = np.argsort(-(chosen.mean(axis=0) + logged.mean(axis=0)), kind="stable")
    complete = actions.size <= _LABELS and np.allclose(chosen.sum(axis=1), 1, atol=1e-4)
    kept = np.sort(busiest if complete else busiest[: _LABELS - 1])
    labels = [spell(actions.labels[place]) for place in kept]
    if complete:
        return labels, logged * 1.0, chosen
    logged, chosen = (
        np.column_stack([shares[:, kept], np.maximum(1 - shares[:, kept].sum(axis=1), 0)])
        for shares in (logged, chosen)
    )
    return [*labels, "other"], logged, chosen


def _drivers(contender: Contender, episodes: Episodes, seed: int) -> list[dict[str, Any]]:
    """Shuffle one feature at a time, and see how much of the decision changes."""
    change = _change_from(contender, episodes, seed)
    order = np.random.default_rng([seed, 8]).permutation(episodes.rows)
    drivers: list[dict[str, Any]] = []
    for feature in episodes.spec.features[:_FEATURES]:
        shuffled = {**episodes.features, feature.name: episodes.features[feature.name][order]}
        importance = change(episodes.replace(features=shuffled))
        drivers.append({"feature": feature.name, "importance": min(importance, 1.0)})
    return sorted(drivers, key=lambda driver: -driver["importance"])[:20]


def _change_from(
    contender: Contender, episodes: Episodes, seed: int
) -> Callable[[Episodes], float]:
    if isinstance(episodes.spec.actions, DiscreteActions):
        chances = label_chances(contender, episodes)
        return lambda other: (
            np.abs(label_chances(contender, other) - chances).sum(axis=1).mean() / 2
        )
    drawn = _drawn(contender, episodes, seed)
    scale = 2 * np.maximum(np.nanstd(episodes.action, axis=0), 1e-300)
    return lambda other: float((np.abs(_drawn(contender, other, seed) - drawn) / scale).mean())


def _groups(feature: Feature, column: Column) -> dict[str, Column]:
    """Masks of rows by label: the commonest categories, each of a few values, or quartiles."""
    missing = column < 0 if feature.kind == "category" else np.isnan(column)
    values, counts = np.unique(column[~missing], return_counts=True)
    if feature.kind == "category":
        common = values[np.argsort(-counts, kind="stable")[:_GROUPS]]
        groups = {feature.categories[code]: column == code for code in common}
    elif len(values) <= _GROUPS + 2:
        spelled = (values > 0 if feature.kind == "boolean" else values).tolist()
        groups = {spell(name): column == v for name, v in zip(spelled, values, strict=True)}
    else:
        edges = np.unique(np.quantile(column[~missing], np.linspace(0, 1, 5)))
        quartile = np.digitize(column, edges[1:-1])
        groups = {name: (quartile == i) & ~missing for i, name in enumerate(_ranges(edges))}
    return {name: rows for name, rows in (groups | {"(missing)": missing}).items() if rows.any()}


def _ranges(edges: Column) -> list[str]:
    names = [figure(float(edge), float(np.diff(edges).min())) for edge in edges]
    return [f"{names[i]} to {names[i + 1]}" for i in range(len(names) - 1)]
