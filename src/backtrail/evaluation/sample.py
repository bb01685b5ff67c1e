"""The episodes that an evaluation uses, and a count of those that it leaves out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backtrail.episodes import (
    Column,
    Episodes,
    EpisodeSource,
    concatenate,
    extend_actions,
    with_actions,
)
from backtrail.episodes.hashing import mix, unit_interval
from backtrail.policy import Policy
from backtrail.spec import LogSpec, parse_size

_ROWS = 1_000_000
_BYTES = 2_000_000_000
_WORKING_BYTES = 1500
"""Per row, for the bases, weights and values."""


@dataclass(frozen=True, eq=False)
class Sample:
    episodes: Episodes | None
    """None if no episode is left."""
    left_out: dict[str, int]


def sample_of(
    logs: EpisodeSource | Episodes,
    policies: Sequence[Policy] = (),
    seed: int = 0,
    memory: str | None = None,
    most_rows: int = _ROWS,
) -> Sample:
    """Whole users, as many as fit, less the episodes that any of the policies learned from."""
    trained_on = np.unique(
        np.concatenate([np.zeros(0, np.uint64), *(p.trained_on for p in policies)])
    )
    limit = min(_row_limit(logs.spec, memory), most_rows)
    left_out = Counter({"trained_on": 0, "not_starts": 0, "not_sampled": 0})
    kept: list[Episodes] = []
    share = 1.0
    for index in range(1 if isinstance(logs, Episodes) else len(logs.block_rows)):
        block = logs if isinstance(logs, Episodes) else logs.block(index)
        fresh = ~_among(block.identity, trained_on)
        usable = fresh if block.is_start is None else fresh & block.is_start
        left_out["trained_on"] += int(np.count_nonzero(~fresh))
        left_out["not_starts"] += int(np.count_nonzero(fresh & ~usable))
        left_out["not_sampled"] += int(np.count_nonzero(usable))
        chosen = usable & (_lot(block, seed) <= share)
        kept.append(block if chosen.all() else block.take(chosen))
        if sum(part.rows for part in kept) > limit:
            share = _share_that_fits(kept, limit, seed)
            kept = [part.take(_lot(part, seed) <= share) for part in kept]
    kept = [part for part in kept if len(part)]
    left_out["not_sampled"] -= sum(map(len, kept))
    return Sample(_as_policies_act(concatenate(kept), policies) if kept else None, dict(left_out))


def _among(identities: Column, known: Column) -> Column:
    if not len(known):
        return np.zeros(len(identities), bool)
    places = np.minimum(np.searchsorted(known, identities), len(known) - 1)
    return np.asarray(known[places] == identities)


def _lot(episodes: Episodes, seed: int) -> Column:
    """Unrelated to the hash that splits go by."""
    return unit_interval(mix(episodes.key_hash, 0x5A3), seed)


def _share_that_fits(parts: Sequence[Episodes], limit: int, seed: int) -> float:
    lots = np.concatenate([_lot(part, seed) for part in parts])
    order = np.argsort(lots)
    rows = np.cumsum(np.concatenate([part.lengths for part in parts])[order])
    return float(lots[order[max(int(np.searchsorted(rows, limit, "right")) - 1, 0)]])


def _row_limit(spec: LogSpec, memory: str | None) -> int:
    features = sum(f.size * (2 if f.kind == "image" else 12) for f in spec.features)
    per_row = _WORKING_BYTES + features + 40 * spec.actions.size
    return max((_BYTES if memory is None else parse_size(memory)) // per_row, 1000)


def _as_policies_act(episodes: Episodes, policies: Sequence[Policy]) -> Episodes:
    """Whole numbers may have been read as labels, and composite parts numbered otherwise."""
    if not policies:
        return episodes
    own, logged = next(iter(policies[0].deciders.values())).coding.actions, episodes.spec.actions
    if own.kind == logged.kind == "composite":
        return with_actions(episodes, extend_actions(own, logged))
    if {own.kind, logged.kind} == {"discrete", "continuous"}:
        return with_actions(episodes, own)
    return episodes
