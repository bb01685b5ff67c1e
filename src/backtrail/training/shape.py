"""What kind of task a log is from, judged by its shape and never by a name."""

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.logs import Logs
from backtrail.replay.stream import BlockPlan
from backtrail.spec import LogSpec

FEW_DIMENSIONS = 12
"""Of state and action together. Up to this, a log can cover the states that policies reach."""
_SHORTEST_EPISODES = 5
_LEAST_PREDICTABLE = 0.75
_MOST_ROWS_LOOKED_AT = 5000
_SAMPLE_BYTES = 50_000_000


def is_control(logs: Logs) -> bool:
    """Whether it takes a network: for images, actions of several numbers, or a physical system."""
    actions, kinds = logs.spec.actions, {feature.kind for feature in logs.spec.features}
    if "image" in kinds or (actions.kind != "discrete" and actions.size > 1):
        return True
    if "category" in kinds or not has_episodes(logs):
        return False
    return _moves_predictably(logs.block(0))


def _moves_predictably(episodes: Episodes) -> bool:
    """Whether most features change by a smooth function of state and action, as customers do not."""
    rows = np.flatnonzero(episodes.following >= 0)
    rows = rows[:: 1 + len(rows) // _MOST_ROWS_LOOKED_AT]
    seen = [column.reshape(len(column), -1) for column in episodes.observations().values()]
    if not seen or len(rows) < 100:
        return False
    state, after = (
        np.nan_to_num(np.hstack([column[at] for column in seen], dtype=float))
        for at in (rows, episodes.following[rows])
    )
    inputs = _standardised(np.column_stack([state, episodes.action[rows]]))
    terms = np.column_stack([np.ones(len(rows)), inputs])
    if inputs.shape[1] <= FEW_DIMENSIONS:
        first, second = np.triu_indices(terms.shape[1])
        terms = terms[:, first] * terms[:, second]
    if len(rows) < 5 * terms.shape[1]:
        return False
    change = _standardised(after - state)
    unexplained = (change - terms @ np.linalg.lstsq(terms, change)[0]).var(axis=0)
    is_smooth = np.array([len(np.unique(column)) > 20 for column in change.T])
    return bool(np.mean(is_smooth & (unexplained < 1 - _LEAST_PREDICTABLE)) >= 0.5)


def _standardised(values: Column) -> Column:
    return np.asarray((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12))


def sample(logs: Logs) -> Episodes:
    """Whole episodes from all over the logs, whose files may each be from one logger."""
    if logs.in_memory:
        return logs.load()
    rows = max(logs.rows * _SAMPLE_BYTES // max(logs.nbytes, 1), 1)
    return BlockPlan(logs, block_rows=rows, seed=0).block(0)


def dimensions(spec: LogSpec) -> int:
    action = 1 if spec.actions.kind == "discrete" else spec.actions.size
    return action + sum(feature.size for feature in spec.features)


def has_episodes(logs: Logs) -> bool:
    return logs.rows >= _SHORTEST_EPISODES * logs.episodes
