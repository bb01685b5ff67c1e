"""Which episodes a policy has learned from, even in another file or with another reward.

An episode's identity finds it in the log that it came from. Its fingerprint, a hash of its features,
finds it elsewhere, but only where features nearly identify an episode. Actions and outcomes never
enter: to leave out the rows that match by chance would then bias the rest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.episodes.hashing import hash_text, mix
from backtrail.policy import Policy

SEEN_BY_ALL = -1
_MOST_CHANCE_MATCHES = 1 / 3
_ENTRIES = 256
"""Of a vector or image, evenly spaced."""


@dataclass(frozen=True, eq=False)
class Seen:
    acting: Column
    """For each episode: the position, in `[*stages, policy]`, of the last that has not seen it."""
    checked: bool
    """False if too many of the rows that it learned from were alike to know them by features."""


def remember(policy: Policy, blocks: Iterable[Episodes]) -> Policy:
    """The policy with the fingerprints of these episodes added, unless it has them already."""
    names = _feature_names(policy)
    new = np.concatenate([np.zeros(0, np.uint64), *(fingerprints(b, names) for b in blocks)])
    kept = policy.fingerprints[~np.isin(policy.fingerprints, new)]
    return policy.replace(fingerprints=np.sort(np.concatenate([kept, new])))


def fingerprints(episodes: Episodes, names: Sequence[str]) -> Column:
    """One per episode: of its rows' features in order, and of its key and first time if it has a key."""
    hashes = _row_hashes(episodes, names)
    hashes = np.where(episodes.step > 0, mix(hashes, episodes.step), hashes)
    whole = np.add.reduceat(hashes, episodes.first_rows) if len(episodes) else hashes
    if episodes.key is None:
        return whole
    whole = mix(whole, episodes.key_hash)
    if episodes.time is None:
        return whole
    return mix(whole, episodes.time[episodes.first_rows].astype(float).view(np.uint64))


def seen_by(policy: Policy, episodes: Episodes) -> Seen:
    known = np.isin(episodes.identity, policy.trained_on)
    chance = _chance_of_match(policy.fingerprints)
    checked = chance <= _MOST_CHANCE_MATCHES or bool(known.all())
    matching = None
    if checked and not known.all() and len(policy.fingerprints):
        matching = _Matching(episodes, _feature_names(policy))
        matches = matching.of(policy)[~known]
        noise = np.sqrt(chance * (1 / len(matches) + 2 / len(policy.fingerprints)))
        if matches.mean() <= chance + 4 * noise:
            matching = None
    acting = np.full(len(episodes), SEEN_BY_ALL)
    for place, fit in enumerate([*policy.stages, policy]):
        seen = np.isin(episodes.identity, fit.trained_on)
        if matching is not None:
            seen |= ~known & matching.of(fit)
        acting[~seen] = place
    return Seen(acting, checked)


def among(hashes: Column, known: Column) -> Column:
    """`known` is sorted."""
    if not len(known):
        return np.zeros(len(hashes), bool)
    places = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
    return np.asarray(known[places] == hashes)


class _Matching:
    """By whole episodes, and by rows too, since a policy may have learned them without their key."""

    def __init__(self, episodes: Episodes, names: Sequence[str]) -> None:
        self.starts = episodes.first_rows
        self.whole, self.rows = fingerprints(episodes, names), _row_hashes(episodes, names)

    def of(self, policy: Policy) -> Column:
        by_row = np.logical_or.reduceat(among(self.rows, policy.fingerprints), self.starts)
        return np.asarray(among(self.whole, policy.fingerprints) | by_row)


def _feature_names(policy: Policy) -> list[str]:
    return [feature.name for feature in policy.spec.features]


def _chance_of_match(known: Column) -> float:
    """That a new episode equals one of these: the share that have a twin (Good and Turing)."""
    counts = np.unique(known, return_counts=True)[1]
    return float(counts[counts > 1].sum() / max(len(known), 1))


def _row_hashes(episodes: Episodes, names: Sequence[str]) -> Column:
    """The same for a row however its file orders columns and categories, or rounds to 32 bits."""
    hashes = np.zeros(episodes.rows, np.uint64)
    for feature in sorted(episodes.spec.features, key=lambda feature: feature.name):
        if feature.name not in names:
            continue
        column = episodes.features[feature.name]
        if feature.kind == "category":
            hashes = mix(hashes, hash_text([*feature.categories, ""])[column])
            continue
        entries = column.reshape(episodes.rows, feature.size)[:, :: 1 + feature.size // _ENTRIES]
        with np.errstate(over="ignore"):
            numbers = np.nan_to_num(entries.astype(np.float32), nan=-1.2345e30) + np.float32(0)
        for bits in numbers.view(np.uint32).T:
            hashes = mix(hashes, bits)
    return hashes
