"""How a policy's actions differ from the logged ones, and which features drive them."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from backtrail.episodes import Column, Episodes
from backtrail.evaluation.intervals import figure
from backtrail.learners.rows import MOST_PERSONALISED
from backtrail.policy import Policy
from backtrail.spec import DiscreteActions, spell

_LABELS, _BANDS = 12, 8
_RAREST = 0.01
"""Of many labels, those with a smaller share are not named."""
_SHUFFLED_CELLS, _MOST_SHUFFLED = 1e8, 1000


def excerpt(episodes: Episodes, rows: int, seed: int) -> Episodes:
    """Random whole episodes with about this many rows."""
    if episodes.rows <= rows:
        return episodes
    order = np.random.default_rng([seed, 6]).permutation(len(episodes))
    count = 1 + np.searchsorted(np.cumsum(episodes.lengths[order]), rows)
    return episodes.take(np.sort(order[:count]))


def row_weights(episodes: Episodes) -> Column:
    return np.ones(episodes.rows) if episodes.weight is None else episodes.weight


def choices(policy: Policy, episodes: Episodes, seed: int) -> Any:
    """For each row: the chances of the policy's labels, as a sparse array, or one draw of its numbers.

    Among many labels, one draw stands for the chances. A draw has the same luck at every call.
    """
    actions, rng = policy.spec.actions, np.random.default_rng([seed, 7])
    count = episodes.rows + len(episodes.after_rows)
    if not isinstance(actions, DiscreteActions):
        found = np.zeros((count, actions.size))
        for places, distribution in policy.distributions_over(episodes):
            found[places, : distribution.actions.size] = distribution.draw(rng)[0]
        return found[: episodes.rows]
    cells, columns = [], cache(lambda own: np.array(_places(own, actions)))
    for places, distribution in policy.distributions_over(episodes):
        if actions.size > MOST_PERSONALISED:
            rows, labels, chances = (
                np.arange(len(places)),
                distribution.draw(rng)[0],
                np.ones(len(places)),
            )
        else:
            rows, labels = np.nonzero(distribution.probabilities)
            chances = distribution.probabilities[rows, labels]
        cells.append((chances, places[rows], columns(distribution.actions)[labels]))
    chances, *at = map(np.concatenate, zip(*cells, strict=True))
    return csr_array((chances, tuple(at)), shape=(count, actions.size))[: episodes.rows]


def _places(own: object, among: DiscreteActions) -> list[int]:
    assert isinstance(own, DiscreteActions)
    place_of = {spell(label): place for place, label in enumerate(among.labels)}
    return [place_of[spell(label)] for label in own.labels]


@dataclass(frozen=True, eq=False)
class Shares:
    """Each row's share in a few labels, or in bands of a continuous action's first entry."""

    labels: list[str]
    logged: Column
    policy: Column
    weight: Column

    @classmethod
    def of(cls, policy: Policy, episodes: Episodes, seed: int) -> "Shares":
        own, actions, weight = policy.spec.actions, episodes.spec.actions, row_weights(episodes)
        chosen = choices(policy, episodes, seed)
        if not (isinstance(own, DiscreteActions) and isinstance(actions, DiscreteActions)):
            doses = [np.nan_to_num(episodes.action[:, 0]), chosen[:, 0]]
            edges = np.histogram_bin_edges(np.concatenate(doses), _BANDS)
            logged, chosen = (np.eye(_BANDS)[np.digitize(each, edges[1:-1])] for each in doses)
            step = float(np.diff(edges).min())
            names = [
                f"{figure(low, step)} to {figure(high, step)}" for low, high in pairwise(edges)
            ]
            return cls(names, logged, chosen, weight)
        labels = list(dict.fromkeys(map(spell, (*own.labels, *actions.labels))))
        taken = np.array(_places(actions, DiscreteActions(labels=tuple(labels))))[episodes.action]
        chosen.resize(episodes.rows, len(labels))
        use = np.bincount(taken, weight, len(labels)) + weight @ chosen
        kept = np.sort(np.argsort(-use, kind="stable")[: _LABELS - (len(labels) > _LABELS)])
        if len(labels) > _LABELS:
            kept = kept[use[kept] >= _RAREST * weight.sum()]
        names, parts = (
            [labels[place] for place in kept],
            [taken[:, None] == kept, chosen[:, kept].toarray()],
        )
        if len(kept) < len(labels):
            names.append("(other)")
            parts = [np.column_stack([x, np.maximum(1 - x.sum(axis=1), 0)]) for x in parts]
        return cls(names, parts[0] * 1.0, parts[1], weight)

    def among(self, rows: Column | slice = slice(None)) -> dict[str, Column]:
        weight = self.weight[rows] / max(self.weight[rows].sum(), 1e-100)
        return {"logged": weight @ self.logged[rows], "policy": weight @ self.policy[rows]}


def importance(policy: Policy, episodes: Episodes, seed: int) -> dict[str, float]:
    """For each feature, how much of the decisions change when it is shuffled. The most comes first.

    A column of the action table is named after its key, as in `item.price`.
    """
    names = [f.name for f in policy.spec.features if f.name in episodes.features][:_MOST_SHUFFLED]
    episodes = excerpt(
        episodes, int(np.clip(_SHUFFLED_CELLS / (len(names) ** 2 + 1), 200, 2000)), seed
    )
    order = np.random.default_rng([seed, 8]).permutation(episodes.rows)
    before, weight = choices(policy, episodes, seed), row_weights(episodes)
    scale: Column | float = 2.0
    if policy.spec.actions.kind != "discrete":
        spread = np.nanstd(episodes.action, axis=0)[: before.shape[1]]
        scale = 2 * before.shape[1] * np.where(spread > 0, spread, np.inf)

    def changed(policy: Policy, episodes: Episodes) -> float:
        change = (abs(choices(policy, episodes, seed) - before) / scale).sum(axis=1)
        return min(float(np.average(change, weights=weight)), 1.0)

    found = {f.name: 0.0 for f in episodes.spec.features} if not names else {}
    for name in names:
        shuffled = {**episodes.features, name: episodes.features[name][order]}
        found[name] = changed(policy, episodes.replace(features=shuffled))
    if (table := policy.action_table) is not None:
        order = np.random.default_rng([seed, 9]).permutation(len(table))
        for name, column in [*table.columns.items()][:_MOST_SHUFFLED]:
            other = replace(table, columns={**table.columns, name: column[order]})
            found[f"{table.key}.{name}"] = changed(policy.with_action_table(other), episodes)
    return dict(sorted(found.items(), key=lambda item: -item[1]))
