"""The episodes that an evaluation uses, and a count of those that it leaves out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
from backtrail.evaluation.descriptions import has_many_labels
from backtrail.evaluation.seen import SEEN_BY_ALL, among, seen_by
from backtrail.evaluation.tables import with_actions_of
from backtrail.policy import Policy
from backtrail.spec import parse_size

_ROWS = 1_000_000
_BYTES = 2_000_000_000
_WORKING_BYTES = 1500
"""Per row, for the bases, weights and values."""
_DESCRIPTION_COLUMNS = 96
"""Descriptions and pooled weights take as much room as this many labels with a column each."""


@dataclass(frozen=True, eq=False)
class Sample:
    episodes: Episodes | None
    """None if no episode is left."""
    left_out: dict[str, int] = field(
        default_factory=lambda: {"trained_on": 0, "not_starts": 0, "not_sampled": 0}
    )
    acting: Mapping[Policy, Column] = field(default_factory=dict)
    """For each policy whose stages stand in: `Seen.acting`."""
    unchecked: bool = False
    """Whether rows that a policy learned from might be among these, unrecognised."""

    @property
    def staged(self) -> int:
        """On how many episodes a stage stands in."""
        counts = (np.count_nonzero(own < len(p.stages)) for p, own in self.acting.items())
        return int(max(counts, default=0))


def sample_of(
    logs: EpisodeSource | Episodes,
    policies: Sequence[Policy] = (),
    seed: int = 0,
    memory: str | None = None,
    every_row: bool = False,
) -> Sample:
    """Whole users, as many as fit, less the episodes that a policy and all its stages have seen.

    Episodes that began before the logs are left out too, unless `every_row` counts on its own.
    """
    earliest = [policy.stages[0] if policy.stages else policy for policy in policies]
    spent = np.unique(np.concatenate([np.zeros(0, np.uint64), *(p.trained_on for p in earliest)]))
    limit = min(_row_limit(logs, memory), _ROWS)
    left_out = Counter({"trained_on": 0, "not_starts": 0, "not_sampled": 0})
    kept: list[Episodes] = []
    share = 1.0
    for index in range(1 if isinstance(logs, Episodes) else len(logs.block_rows)):
        block = logs if isinstance(logs, Episodes) else logs.block(index)
        fresh = ~among(block.identity, spent)
        usable = fresh if block.is_start is None or every_row else fresh & block.is_start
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
    if not kept:
        return Sample(None, dict(left_out))
    return _without_seen(_as_policies_act(concatenate(kept), policies), policies, dict(left_out))


def _without_seen(
    episodes: Episodes, policies: Sequence[Policy], left_out: dict[str, int]
) -> Sample:
    seen = {policy: seen_by(policy, episodes) for policy in policies}
    fresh = np.ones(len(episodes), bool)
    for each in seen.values():
        fresh &= each.acting != SEEN_BY_ALL
    left_out["trained_on"] += int(np.count_nonzero(~fresh))
    if not fresh.any():
        return Sample(None, left_out)
    acting = {
        policy: each.acting[fresh]
        for policy, each in seen.items()
        if (each.acting[fresh] < len(policy.stages)).any()
    }
    unchecked = not all(each.checked for each in seen.values())
    return Sample(episodes if fresh.all() else episodes.take(fresh), left_out, acting, unchecked)


def _lot(episodes: Episodes, seed: int) -> Column:
    """Unrelated to the hash that splits go by."""
    return unit_interval(mix(episodes.key_hash, 0x5A3), seed)


def _share_that_fits(parts: Sequence[Episodes], limit: int, seed: int) -> float:
    lots = np.concatenate([_lot(part, seed) for part in parts])
    order = np.argsort(lots)
    rows = np.cumsum(np.concatenate([part.lengths for part in parts])[order])
    return float(lots[order[max(int(np.searchsorted(rows, limit, "right")) - 1, 0)]])


def _row_limit(logs: EpisodeSource | Episodes, memory: str | None) -> int:
    spec = logs.spec
    columns = _DESCRIPTION_COLUMNS if has_many_labels(logs) else spec.actions.size
    features = sum(f.size * (2 if f.kind == "image" else 12) for f in spec.features)
    per_row = _WORKING_BYTES + features + 40 * columns
    return max((_BYTES if memory is None else parse_size(memory)) // per_row, 1000)


def _as_policies_act(episodes: Episodes, policies: Sequence[Policy]) -> Episodes:
    """Whole numbers may have been read as labels, and composite parts numbered otherwise."""
    if not policies:
        return episodes
    for policy in policies:
        episodes = with_actions_of(policy, episodes)
    own, logged = next(iter(policies[0].subpolicies.values())).coding.actions, episodes.spec.actions
    if own.kind == logged.kind == "composite":
        return with_actions(episodes, extend_actions(own, logged))
    if {own.kind, logged.kind} == {"discrete", "continuous"}:
        return with_actions(episodes, own)
    return episodes
