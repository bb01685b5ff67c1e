"""As many users as can be learned from in memory."""

import numpy as np

from backtrail.episodes import Column, Episodes, concatenate
from backtrail.episodes.hashing import mix, unit_interval
from backtrail.learners.rows import MOST_INDICATORS, MOST_PERSONALISED
from backtrail.logs import Logs
from backtrail.spec import parse_size

_MOST_ROWS = 1_000_000
_BYTES = 2_000_000_000


def sample_users(logs: Logs, memory: str | None) -> Logs:
    """The logs in memory: whole if they fit, or else the users whose hashes come first."""
    limit = row_limit(logs, memory)
    if logs.rows <= limit:
        return logs if logs.in_memory else Logs.from_episodes(logs.load(), logs.options)
    share = max(limit / logs.rows, min(_lot(block).min() for block in logs.blocks()))
    parts = (block.take(_lot(block) <= share) for block in logs.blocks())
    return Logs.from_episodes(concatenate([part for part in parts if len(part)]), logs.options)


def _lot(episodes: Episodes) -> Column:
    return unit_interval(mix(episodes.key_hash, 0x5A3B))


def row_limit(logs: Logs, memory: str | None) -> int:
    """How many rows can be learned from in that much memory."""
    spec = logs.spec
    columns = sum(
        min(len(feature.categories), MOST_INDICATORS) if feature.categories else feature.size
        for feature in spec.features
    )
    actions = min(spec.actions.size, MOST_PERSONALISED) if spec.actions.kind == "discrete" else 16
    if logs.action_table is not None and spec.actions.size > MOST_PERSONALISED:
        columns, actions = columns // 2, 0
    per_row = 400 + 40 * columns + 120 * actions
    budget = _BYTES if memory is None else parse_size(memory)
    return int(np.clip(budget // per_row, 1000, _MOST_ROWS))
