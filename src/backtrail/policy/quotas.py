"""Hard counts of actions within one batch, at the least loss of score.

This is a transportation problem with many rows and few places: one for each limited label, and one
for a row's best other label. Rows are moved round cycles of places while that lowers the loss, first
many at a time and at last one by one, which leaves the optimum (cycle cancelling with scaling).
"""

from collections.abc import Mapping

import numpy as np

from backtrail.episodes import Column
from backtrail.spec import Actions, OptionError, spell

_NEGLIGIBLE = 1e-12
_RULED_OUT = -1e20
"""Below this, a score says that a model rules an action out. It is then the last resort."""


class Shortlist:
    """All that quotas need of each row's scores: the limited labels', and one other label's."""

    def __init__(self, quotas: Mapping[int, int], rows: int) -> None:
        self.limited, self.most = np.array(list(quotas)), np.array([*quotas.values(), rows], float)
        self.scores, self.other = np.empty((rows, len(quotas) + 1)), np.empty(rows, np.int32)

    def put(self, where: Column | slice, action: Column, scores: Column) -> None:
        """The other label is the row's action or, if that is limited, its best without a limit."""
        self.scores[where, :-1] = scores[:, self.limited]
        scores[:, self.limited] = -np.inf
        self.other[where] = other = np.where(
            np.isin(action, self.limited), scores.argmax(1), action
        )
        self.scores[where, -1] = scores[np.arange(len(action)), other]


def within_quotas(action: Column, shortlist: Shortlist, actions: Actions) -> Column:
    """The actions, with rows moved so that no label exceeds its quota. A score of -inf forbids."""
    limited, most = shortlist.limited, shortlist.most
    if (np.bincount(action, minlength=actions.size)[limited] <= most[:-1]).all():
        return action
    rows, gains = np.arange(len(action)), _on_unit_scale(shortlist.scores)
    labels = np.column_stack([np.broadcast_to(limited, (len(rows), len(limited))), shortlist.other])
    place = (labels == action[:, None]).argmax(axis=1)
    # A row that explored keeps what it drew, as far as the quotas allow.
    drawn = gains[rows, place][:, None]
    place = _rebalanced(place, np.where(gains > drawn, drawn - 1e-9 * (2 - gains), gains), most)
    counts = np.bincount(place, minlength=len(most))
    if (counts > most).any():
        over = int((counts > most).argmax())
        label = spell(getattr(actions, "labels", ())[limited[over]])
        raise OptionError(
            f"at-most cannot be met: {counts[over]:,} rows are left with no allowed action but "
            f"{label!r}. Raise its count, or that of another action that they allow."
        )
    return np.asarray(labels[rows, place], np.int32)


def _on_unit_scale(scores: Column) -> Column:
    """Within -1..1, apart from -inf."""
    usable = scores[scores > _RULED_OUT]
    low, high = (usable.min(), usable.max()) if usable.size else (0.0, 1.0)
    scaled = np.where(scores > _RULED_OUT, (scores - low) / (high - low or 1), -1)
    return np.where(np.isneginf(scores), -np.inf, scaled)


def _rebalanced(place: Column, gains: Column, most: Column) -> Column:
    """Each row's place. A place stays over its quota only if its rows can go nowhere else."""
    places, penalty = len(most), 4.0 * len(most)  # More than any chain of moves can lose.
    count = int((np.bincount(place, minlength=places) - most).max())
    while count:
        excess = np.bincount(place, minlength=places) - most
        # The last node stands for the quotas: a cycle through it empties one place into another.
        costs, movers = np.full((places + 1, places + 1), np.inf), {}
        costs[-1, :-1] = -penalty * np.clip(excess / count, 0, 1)
        costs[:-1, -1] = penalty * np.clip(1 + excess / count, 0, 1)
        for source in range(places):
            if len(held := np.flatnonzero(place == source)) < count:
                continue
            losses = gains[held, source][:, None] - gains[held]
            for target in set(range(places)) - {source}:
                movers[source, target] = least = held[_smallest(losses[:, target], count)]
                costs[source, target] = (gains[least, source] - gains[least, target]).mean()
        if not (cycle := _negative_cycle(costs)):
            count //= 2
        for source, target in cycle:
            place[movers.get((source, target), [])] = target
    return place


def _smallest(losses: Column, count: int) -> Column:
    """Among equal losses, the later rows."""
    edge = np.partition(losses, count - 1)[count - 1]
    below = np.flatnonzero(losses < edge)
    return np.concatenate([below, np.flatnonzero(losses == edge)[len(below) - count :]])


def _negative_cycle(costs: Column) -> list[tuple[int, int]]:
    """Its edges, by Bellman and Ford's method; none if there is no such cycle."""
    nodes = len(costs)
    distance, before, changed = np.zeros(nodes), list(range(nodes)), None
    for _ in range(nodes):
        changed = None
        for node in range(nodes):
            source = int((distance + costs[:, node]).argmin())
            if (through := distance[source] + costs[source, node]) < distance[node] - _NEGLIGIBLE:
                distance[node], before[node], changed = through, source, node
        if changed is None:
            return []
    assert changed is not None
    for _ in range(nodes):
        changed = before[changed]
    cycle = [(before[changed], changed)]
    while cycle[-1][0] != changed:
        cycle.append((before[cycle[-1][0]], cycle[-1][0]))
    return cycle
