"""Functions of the action, in which the fitted models are linear."""

from itertools import combinations

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.evaluation.descriptions import Descriptions, has_many_labels
from backtrail.policy.distribution import Layout
from backtrail.spec import DiscreteActions

_JUMPS = 3
_SURPRISE = 3.2
"""Standard errors. The best of all places passes this by chance about one time in ten."""
_ROWS = 100_000


class ActionBasis:
    """Indicators of a few labels, or descriptions of many.

    Of numbers: low powers, bumps, and steps where the reward jumps.
    """

    def __init__(self, episodes: Episodes) -> None:
        self.actions = episodes.spec.actions
        self.jumps: list[tuple[int, float]] = []
        self.descriptions = Descriptions.of(episodes) if has_many_labels(episodes) else None
        if isinstance(self.actions, DiscreteActions):
            return
        self.layout = Layout.of(self.actions)
        numbers = episodes.action[:, self.layout.numbers]
        self.centre = np.nanmean(numbers, axis=0)
        self.scale = np.where((spread := np.nanstd(numbers, axis=0)) > 0, spread, 1.0)
        rows = slice(None, None, 1 + episodes.rows // _ROWS)
        action, reward = episodes.action[rows], episodes.reward[rows]
        for entry in self.layout.numbers.tolist() if len(self.layout.numbers) <= 2 else ():
            for _ in range(_JUMPS):
                if (place := _jump(action[:, entry], reward, self(action))) is None:
                    break
                self.jumps.append((entry, place))

    def __call__(self, action: Column) -> Column:
        """(rows, columns) for actions as an `Episodes` column holds them."""
        if self.descriptions is not None:
            return np.asarray(self.descriptions.values[action])
        if isinstance(self.actions, DiscreteActions):
            return np.asarray(action[:, None] == np.arange(self.actions.size), np.float32)
        scaled = (action[:, self.layout.numbers] - self.centre) / self.scale
        u = np.clip(np.nan_to_num(scaled), -4, 4)
        columns = [u, (u**2 - 1) / 2]
        if u.shape[1] <= 2:
            columns += [np.exp(-2 * (u - knot) ** 2) for knot in (-1.2, -0.4, 0.4, 1.2)]
        if u.shape[1] <= 4:
            columns += [u[:, [i]] * u[:, [j]] for i, j in combinations(range(u.shape[1]), 2)]
        # Tall, so that a penalty shared with the smooth columns does not flatten them.
        columns += [4.0 * (action[:, [entry]] > place) - 2 for entry, place in self.jumps]
        for place, labels in self.layout.parts:
            columns.append(action[:, [place]] == np.arange(min(labels.stop - labels.start, 50)))
        return np.hstack(columns, dtype=np.float32)


def _jump(number: Column, reward: Column, basis: Column) -> float | None:
    """Where a step adds most to a regression of the reward on `basis`, unless that may be chance."""
    order = np.argsort(number)
    number, x = number[order], np.column_stack([np.ones(len(order)), basis[order]])
    axes, sizes, _ = np.linalg.svd(x, full_matrices=False)
    axes = axes[:, sizes > 1e-6 * sizes[0]]
    residual = reward[order] - axes @ (axes.T @ reward[order])
    if len(number) < 200 or residual.std() <= 0.01 * reward.std() or not reward.std():
        return None
    # For a step after each row: its product with the residual, and what the basis leaves of it.
    products = np.cumsum(residual)[:-1]
    left = (np.arange(1, len(number) + 1) - (np.cumsum(axes, axis=0) ** 2).sum(axis=1))[:-1]
    usable = (np.diff(number) > 0) & (left > 5)
    surprise = usable * np.abs(products) / np.sqrt(np.maximum(left, 5)) / residual.std()
    best = int(surprise.argmax())
    return float(number[best : best + 2].mean()) if surprise[best] > _SURPRISE else None
