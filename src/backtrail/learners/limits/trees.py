"""Rules within limits.

As a price rises, the best tree jumps from one that spends too much to one that leaves budget unused.
So one of its last splits is chosen again, to fit the budget. If no split does, one rule draws at random.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.limits.plans import Greedy, Market, Plan, Predicted
from backtrail.learners.limits.pricing import Pricing
from backtrail.learners.limits.spending import Meter
from backtrail.learners.rules.growing import Grower, leaves_of
from backtrail.learners.rules.search import cumulative
from backtrail.learners.scorers import scores_at
from backtrail.policy import Regression
from backtrail.regression import AdditiveModel, Forest

_NEAR_ENOUGH = 0.04
"""Rules that leave nothing to chance may fall short of the best mixture by this share."""


@dataclass(frozen=True, eq=False)
class RuleMarket(Market):
    """Prices make a tree: the one with the highest sum of priced scores, which its leaves hold."""

    grower: Grower
    scores: Column
    penalty: float

    def at(self, prices: Column) -> Greedy:
        return self.following(self.grower.grow(self._priced(prices), self.penalty), prices)

    def _priced(self, prices: Column) -> Column:
        return np.asarray(self.scores + self.charges(prices).at[: len(self.rows)])

    def following(self, tree: AdditiveModel, prices: Column) -> Greedy:
        taken = self.best(self.rows.predict(tree))
        return Greedy(Regression(tree), None, prices, taken, taken, self.worth(taken))

    def on_leaves(self, tree: AdditiveModel) -> Market:
        """The market in which rows of one leaf are alike."""

        def by_leaf(scores: Column) -> Predicted:
            return Predicted.of(self.rows, self.grower.filled(tree, scores[: len(self.rows)]))

        costs = [by_leaf(cost.at) for cost in self.costs]
        return Market(self.rows, by_leaf(self.scores), costs, by_leaf(self.untried.at))

    def spent(self, taken: Column) -> Column:
        """Of each limit, as predicted."""
        rows = np.arange(len(self.rows))
        return np.array([self.rows.weight @ cost.at[rows, taken[rows]] for cost in self.costs])

    def retuned(self, greedy: Greedy, most: Column) -> Iterator[Greedy]:
        """For each last split, or leaf with room for one: the best there that spends at most `most`."""
        [forest], leaf = greedy.tree.forests, leaves_of(greedy.tree, self.rows)
        for node in _last_nodes(forest, self.grower.depth):
            own = np.flatnonzero(np.isin(leaf, [forest.left[node], forest.right[node]]))
            terms = np.stack([self.scores[own].T, *(cost.at[own].T for cost in self.costs)])
            terms *= self.rows.weight[own]
            here = terms[1:, greedy.taken[own], np.arange(len(own))].sum(axis=1)
            room = most - self.spent(greedy.taken) + here
            if (best := max(self._splits(own, terms, room), default=None)) is not None:
                yield self._with_split(greedy, node, *best[1:])

    def _splits(
        self, own: Column, terms: Column, room: Column
    ) -> Iterator[tuple[float, int, float, int, int]]:
        """For each number: the best sum of scores within `room`, its split, and the two actions."""
        kinds, actions, _ = terms.shape
        differ, flat = ~np.eye(actions, dtype=bool), terms.reshape(kinds * actions, -1)
        for binned in self.grower.numbers:
            bins, width = binned.bins[own], len(binned.thresholds) + 1
            # Shape (the score and each cost, bins, actions). Of `sums`, the left and the right action.
            left = cumulative(bins, flat, (width,)).reshape(kinds, actions, width).swapaxes(1, 2)
            sums = left[..., None] + (left[:, -1:] - left)[..., None, :]
            below = np.cumsum(np.bincount(bins, minlength=width))
            fits = (sums[1:] <= room[:, None, None, None]).all(axis=0) & differ
            fits &= (np.minimum(below, len(own) - below) >= self.grower.fewest)[:, None, None]
            if fits.any() and isinstance(binned.source, int):
                at = np.unravel_index(np.where(fits, sums[0], -np.inf).argmax(), fits.shape)
                yield sums[0][at], binned.source, binned.thresholds[at[0]], int(at[1]), int(at[2])

    def _with_split(
        self, greedy: Greedy, node: int, column: int, threshold: float, left: int, right: int
    ) -> Greedy:
        forest = _split_at(greedy.tree.forests[0], node, column, threshold)
        tree = replace(greedy.tree, forests=(forest,))
        tree = self.grower.filled(tree, self._priced(greedy.prices))
        values = tree.forests[0].value
        for child, action in ((forest.left[node], left), (forest.right[node], right)):
            # The leaf pays a price of its own, just enough to put its action first.
            values[child] = np.minimum(values[child], values[child, action] - 1e-3 * self.stake)
            values[child, action] += 1e-3 * self.stake
        return self.following(tree, greedy.prices)


def _last_nodes(forest: Forest, depth: int, node: int = 0) -> Iterator[int]:
    children = int(forest.left[node]), int(forest.right[node])
    if depth and forest.is_leaf[list(children)].all():
        yield node
    for child in () if forest.is_leaf[node] else children:
        yield from _last_nodes(forest, depth - 1, child)


def _split_at(forest: Forest, node: int, column: int, threshold: float) -> Forest:
    """With this split at a node above two leaves, or at a leaf."""
    count = len(forest.value)
    added = np.arange(count, count + 2 * forest.is_leaf[node], dtype=np.int32)
    left, right = np.append(forest.left, added), np.append(forest.right, added)
    columns, thresholds = (np.pad(x, (0, len(added))) for x in (forest.column, forest.threshold))
    columns[node], thresholds[node] = column, threshold
    if len(added):
        left[node], right[node] = added
    value = np.pad(forest.value, [(0, len(added)), (0, 0)])
    return replace(
        forest, column=columns, threshold=thresholds, left=left, right=right, value=value
    )


def rules_within(market: RuleMarket, meter: Meter) -> Plan:
    pricing = Pricing(market, meter)
    if (found := pricing.search()) is not None:
        return found.plan
    shares = pricing.mixture().shares
    mixed = [(shares[at], pricing.tried[at].plan[0][1]) for at in np.flatnonzero(shares)]
    spent = np.sum([share * market.spent(greedy.taken) for share, greedy in mixed], axis=0)
    is_binding = np.any([greedy.prices > 0 for _, greedy in mixed], axis=0)
    for _, greedy in mixed:
        retuned = market.retuned(greedy, np.where(is_binding, spent, np.inf))
        for each in sorted(retuned, key=lambda each: -each.worth)[:2]:
            pricing.tried.append(meter(((1.0, each),)))
    if (found := pricing.nearly_as_good(pricing.mixture(), _NEAR_ENOUGH)) is not None:
        return found.plan
    drawing = [Pricing(market.on_leaves(greedy.tree), meter) for _, greedy in mixed]
    best = max((each.solve() for each in drawing), key=lambda x: (pricing.is_inside(x), x.worth))
    return tuple((share, _as_one_tree(market, greedy)) for share, greedy in best.plan)


def _as_one_tree(market: RuleMarket, greedy: Greedy) -> Greedy:
    priced = scores_at(market.rows, greedy.priced, slice(len(market.rows)))
    return market.following(market.grower.filled(greedy.tree, priced), greedy.prices)
