"""Where the log never tried an action, and so can say nothing of it."""

from dataclasses import replace

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import CodedRows
from backtrail.regression import AdditiveModel, grow_tree, weighted_sum

_SAMPLE = 20_000
_EXPECTED, _FEWEST = 20, 3
_FEWEST_IN_STATE = 10


def never_taken(rows: CodedRows) -> AdditiveModel:
    """1 for a label that no row has, and else 0."""
    return rows.constant((rows.counts == 0) * float(rows.grid is None))


def untried(rows: CodedRows, by_state: bool) -> AdditiveModel:
    """Above 0 for an action in states where it has next to no rows, and else 0.

    `by_state` asks for the stricter rule of a table, which needs `rows.states`.
    """
    never = never_taken(rows)
    if not rows.x.shape[1] or len(rows) < 4 * _EXPECTED or rows.is_evenly_randomised:
        return never
    return weighted_sum([(1, never), (1, _by_state(rows) if by_state else _by_region(rows))])


def _by_state(rows: CodedRows) -> AdditiveModel:
    """As in SPIBB: fewer than 10 rows in a state, and under a tenth of its commonest action's."""
    assert rows.states is not None
    counts = rows.states.sums(rows.group, rows.group_of.max() + 1, rows.weight > 0)
    fewest = np.minimum(_FEWEST_IN_STATE, counts.max(axis=1, keepdims=True) / 10)
    return rows.states.model((counts < fewest) * 1.0).times(_members(rows))


def _by_region(rows: CodedRows) -> AdditiveModel:
    """A tree finds the regions in which the logger acted differently.

    An action is untried in one if chance alone would have given it 20 rows, and it has under 3.
    """
    members = _members(rows)
    x, taken = rows.x[: len(rows)], np.eye(len(members), dtype=bool)[rows.group]
    sample = np.random.default_rng(0).permutation(len(rows))[:_SAMPLE]
    tree = grow_tree(
        x[sample],
        taken[sample],
        max_leaf_nodes=64,
        min_samples_leaf=2 * _EXPECTED,
        min_impurity_decrease=15 / len(sample) / len(members) ** 2,
    )
    found = np.zeros(tree.value.shape)
    np.add.at(found, (tree.leaves(x)[:, 0], rows.group), 1)
    expected = found.sum(axis=1, keepdims=True) * taken.mean(axis=0)
    is_untried = (expected >= _EXPECTED) & (found < _FEWEST)
    nothing = AdditiveModel.constant(np.zeros(rows.options), x.shape[1])
    forests = (replace(tree, value=is_untried * 1.0, loadings=members),) if is_untried.any() else ()
    return replace(nothing, forests=forests).reading(rows.lookups)


def _members(rows: CodedRows) -> Column:
    """Shape (groups, options): 1 where the option is in the group."""
    return np.eye(rows.group_of.max() + 1)[:, rows.group_of]
