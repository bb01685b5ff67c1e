"""Where the log never tried an action, and so can say nothing of it."""

from dataclasses import replace

import numpy as np

from backtrail.learners.rows import CodedRows
from backtrail.regression import Model, grow_tree

_SAMPLE = 20_000
_EXPECTED, _FEWEST = 20, 3


def untried(rows: CodedRows) -> Model:
    """1 for an action in states where it has next to no rows, and else 0.

    A tree finds the regions in which the logger acted differently. An action is untried in one if
    chance alone would have given it 20 rows there, and it has fewer than 3.
    """
    never = rows.constant((rows.counts == 0) * float(rows.grid is None))
    if not rows.x.shape[1] or len(rows) < 4 * _EXPECTED or _is_evenly_randomised(rows):
        return never
    group_of = rows.group_of
    x, taken = rows.x[: len(rows)], np.eye(group_of.max() + 1, dtype=bool)[group_of[rows.action]]
    sample = np.random.default_rng(0).permutation(len(rows))[:_SAMPLE]
    tree = grow_tree(
        x[sample],
        taken[sample],
        max_leaf_nodes=64,
        min_samples_leaf=2 * _EXPECTED,
        min_impurity_decrease=15 / len(sample) / taken.shape[1] ** 2,
    )
    leaf, nodes = tree.leaves(x)[:, 0], len(tree.value)
    found = np.zeros((nodes, taken.shape[1]))
    np.add.at(found, (leaf, group_of[rows.action]), 1)
    expected = found.sum(axis=1, keepdims=True) * taken.mean(axis=0)
    is_untried = ((expected >= _EXPECTED) & (found < _FEWEST))[:, group_of]
    if not is_untried.any():
        return never
    used = np.flatnonzero(is_untried.any(axis=0))
    tree = replace(tree, value=is_untried[:, used] * 1.0, loadings=np.eye(rows.options)[used])
    return Model(never.intercept, np.zeros((x.shape[1], rows.options)), (tree,)).reading(
        rows.lookups
    )


def _is_evenly_randomised(rows: CodedRows) -> bool:
    """Whether logged propensities show that each label had the same chance in every state."""
    propensity = rows.episodes.propensity
    if propensity is None or rows.grid is not None or not (propensity < 1).all():
        return False
    any_of_label = np.zeros(rows.options)
    any_of_label[rows.action] = propensity
    return bool(np.allclose(propensity, any_of_label[rows.action]) and any_of_label.sum() < 1.01)
