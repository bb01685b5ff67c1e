"""Rewards that are not each decision's own: copied by a join, coded as missing, or summed up."""

from collections.abc import Iterator

import numpy as np

from backtrail.audit.finding import Finding
from backtrail.audit.sample import AuditSample
from backtrail.episodes import Column
from backtrail.episodes.hashing import mix
from backtrail.spec import ReadOptions, spell

_FEWEST, _MOST_ALIKE = 30, 6


def odd_rewards(sample: AuditSample, options: ReadOptions) -> Iterator[Finding]:
    name = options.reward or "reward"
    if copies := _copies(sample, options):
        message = (
            f"{copies:.0%} of the rows repeat another exactly, {name!r} included, which chance cannot "
            "explain. A join may have multiplied them, and their rewards would count several times. "
            "Keep one row for each decision."
        )
        yield Finding("copies", (name,), message, "", undermines=True)
    if (code := _far_code(sample.reward[sample.observed])) is not None:
        logged = spell(-code if options.minimise else code)
        fix = f"--read-option missing={logged} --missing-reward unknown"
        message = (
            f"The reward {name!r} is often exactly {logged}, far from all its other values. If that "
            f"stands for 'not measured', give {fix}."
        )
        yield Finding("reward", (name,), message, fix, undermines=False)
    if _is_running_total(sample, -1 if options.minimise else 1):
        message = (
            f"The reward {name!r} never falls within an episode. If it is a running total, log what "
            "each decision adds to it, since rewards are summed."
        )
        yield Finding("reward", (name,), message, "", undermines=False)


def _copies(sample: AuditSample, options: ReadOptions) -> float:
    """The share of rows that are copies, where features nearly identify a row.

    Two users who are alike by chance would often have got different actions.
    """
    if options.episode or sample.has_steps or not sample.features:
        return 0.0
    clock = [] if sample.time is None else [sample.time]
    alike = _hashed(*(feature.values for feature in sample.features), *clock)
    _, group, sizes = np.unique(alike, return_inverse=True, return_counts=True)
    rare = sizes[group] <= _MOST_ALIKE
    if not len(sample) / 2 < len(sizes) < len(sample):
        return 0.0
    whole = mix(alike, _hashed(sample.arm * 1.0, sample.reward))
    repeats = np.unique(whole[rare], return_counts=True)[1]
    same_pairs, pairs = (x @ (x - 1) / 2 for x in (repeats, sizes[sizes <= _MOST_ALIKE]))
    chances = (np.bincount(sample.arm) / len(sample))[sample.arm]
    same = min(np.where(sample.chance <= 1, sample.chance, chances).mean(), 0.99)
    by_chance = (pairs - same_pairs + 1) * same / (1 - same)
    copies = (repeats - 1).sum() / len(sample)
    return float(copies) if same_pairs > 3 * by_chance + _FEWEST and copies > 0.01 else 0.0


def _hashed(*columns: Column) -> Column:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = mix(np.ascontiguousarray(column, float).view(np.uint64), hashes)
    return hashes


def _far_code(reward: Column) -> float | None:
    """A whole number that a few rows have, five times the range of all other values away from them."""
    values, counts = np.unique(reward, return_counts=True)
    for end, others in ((0, values[1:]), (-1, values[:-1])) if len(values) > 5 else ():
        is_code = values[end] and values[end] % 1 == 0 and 10 <= counts[end] <= len(reward) / 4
        if is_code and np.abs(others - values[end]).min() > 5 * np.ptp(others):
            return float(values[end])
    return None


def _is_running_total(sample: AuditSample, sign: int) -> bool:
    """A reward at the end alone never falls either, so rises must come before an episode's last row."""
    later = np.flatnonzero(sample.follows & sample.observed & np.roll(sample.observed, 1))
    change = sign * np.diff(sample.reward)[later - 1]
    goes_on = np.roll(sample.follows, -1)[later]
    return bool((change >= 0).all() and np.count_nonzero(goes_on & (change > 0)) >= _FEWEST)
