"""The rows that the audit tests, with every column cut into a few levels."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from backtrail.episodes import Allowed, Column, Episodes, EpisodeSource, concatenate
from backtrail.episodes.hashing import mix, unit_interval
from backtrail.spec import ContinuousActions, DiscreteActions, LogSpec, spell

MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 100_000, 2000, 3_000_000
_MOST_BLOCKS, _MOST_ENTRIES = 16, 256
_BINS, _COMMONEST, _DOSE_BANDS = 16, 30, 4


@dataclass(frozen=True, eq=False)
class Variable:
    """A column, or one entry of a vector."""

    name: str
    values: Column
    """Floats with NaN for missing. A category's are whole numbers that stand for its levels."""
    kind: Literal["number", "category", "time"] = "number"
    is_feature: bool = True
    is_entry: bool = False

    @cached_property
    def present(self) -> Column:
        return np.asarray(~np.isnan(self.values))

    @cached_property
    def distinct(self) -> Column:
        return np.unique(self.values[self.present])

    @cached_property
    def groups(self) -> Column:
        """A number from 1 for each distinct value, and 0 for a missing one."""
        return np.where(self.present, 1 + np.searchsorted(self.distinct, self.values), 0)

    @cached_property
    def levels(self) -> Column:
        """0 for a missing value, then quantile bins in order, or the commonest categories."""
        if self.kind == "category":
            counts = np.bincount(self.groups)
            rank = np.argsort(np.argsort(-counts[1:], kind="stable"))
            return np.append(0, 1 + np.minimum(rank, _COMMONEST))[self.groups]
        present = self.values[self.present]
        if not len(present):
            return np.zeros(len(self.values), np.intp)
        ordered = np.sort(present[:: 1 + len(present) // 4000])
        edges, repeats = np.unique(
            ordered[len(ordered) * np.arange(1, _BINS) // _BINS], return_counts=True
        )
        # A value that fills several bins, as zero often does, gets one to itself.
        edges = np.union1d(edges, np.nextafter(edges[repeats > 1], -np.inf))
        return np.where(self.present, 1 + np.searchsorted(edges, self.values), 0)

    @cached_property
    def is_whole(self) -> bool:
        present = self.values[self.present]
        return bool((present == np.floor(present)).all())

    def take(self, rows: Column) -> "Variable":
        return replace(self, values=self.values[rows])


@dataclass(frozen=True, kw_only=True, eq=False)
class AuditSample:
    """Decisions in the log's order, each field with one entry per row."""

    spec: LogSpec
    variables: tuple[Variable, ...]
    action: Column
    arm: Column
    """The label's position, or the band in which a continuous action lies."""
    chance: Column
    """The logged chance of that arm, NaN where there is none."""
    allowed: Allowed | None
    reward: Column
    observed: Column
    weight: Column
    episode: Column
    user: Column
    """Rows of different users are independent."""
    step: Column
    time: Column | None
    source: Column | None

    def __len__(self) -> int:
        return len(self.arm)

    @cached_property
    def arms(self) -> int:
        actions = self.spec.actions
        return actions.size if isinstance(actions, DiscreteActions) else _DOSE_BANDS

    @cached_property
    def arms_taken(self) -> int:
        return int(np.count_nonzero(np.bincount(self.arm)))

    @cached_property
    def features(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.is_feature]

    @cached_property
    def has_chances(self) -> bool:
        return bool(np.isfinite(self.chance).any())

    @property
    def has_steps(self) -> bool:
        return bool(self.step.any())

    @cached_property
    def follows(self) -> Column:
        """Whether the row before is the step before."""
        return np.append(False, (np.diff(self.episode) == 0) & (np.diff(self.step) == 1))

    def name_of(self, arm: int) -> str:
        if isinstance(actions := self.spec.actions, DiscreteActions):
            return repr(spell(actions.labels[arm]))
        doses = self.action[self.arm == arm, 0]
        return f"{np.nanmin(doses):.3g} to {np.nanmax(doses):.3g}"

    def take(self, rows: Column) -> "AuditSample":
        if rows.dtype == bool and rows.all():
            return self
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        taken: dict[str, Any] = {
            k: x.take(rows, axis=0) for k, x in columns.items() if hasattr(x, "shape")
        }
        return replace(self, variables=tuple(each.take(rows) for each in self.variables), **taken)

    def without(self, names: Collection[str]) -> "AuditSample":
        return replace(self, variables=tuple(x for x in self.variables if x.name not in names))

    def bare(self) -> "AuditSample":
        """Without its variables, which makes it cheap to take rows from."""
        return replace(self, variables=())

    def by_episode(self) -> "AuditSample":
        """Each episode's first row and total reward, with the columns that stay the same in it."""
        if not self.has_steps:
            return self
        first = np.flatnonzero(np.diff(self.episode, prepend=-1))
        start = np.repeat(first, np.diff(first, append=len(self)))
        steady = [
            x for x in self.variables if np.array_equal(x.values, x.values[start], equal_nan=True)
        ]
        starts = replace(self, variables=tuple(steady)).take(first)
        return replace(starts, reward=np.add.reduceat(self.reward, first), step=starts.step * 0)


def draw(logs: EpisodeSource | Episodes) -> tuple[Episodes, int] | None:
    """Whole users from all over the log, and how many of their rows to test."""
    width = sum(min(f.size, _MOST_ENTRIES) for f in logs.spec.features if f.kind != "image")
    wanted = int(np.clip(_MOST_CELLS // max(width, 1), _FEWEST_ROWS, MOST_ROWS))
    sizes = [logs.rows] if isinstance(logs, Episodes) else logs.block_rows
    if not sum(sizes):
        return None
    places = np.unique(np.linspace(0, len(sizes) - 1, _MOST_BLOCKS).round().astype(int))
    share = wanted / max(sum(sizes[place] for place in places), 1)
    parts = []
    for place in places:
        block = _without_images(logs if isinstance(logs, Episodes) else logs.block(place))
        lot = unit_interval(mix(block.key_hash, 0xA0D17))
        parts.append(block if share >= 1 else block.take(lot <= max(share, lot.min(initial=1))))
    return concatenate(parts), 2 * wanted


def _without_images(episodes: Episodes) -> Episodes:
    kept = [feature.name for feature in episodes.spec.features if feature.kind != "image"]
    return episodes.replace(
        features={name: episodes.features[name] for name in kept},
        after_rows=episodes.after_rows[:0],
        after={},
        after_allowed=None,
        extras={},
    )


def sample_of(episodes: Episodes, most_rows: int) -> AuditSample:
    """Episodes too long for `most_rows` keep their first steps."""
    arm, chance = _arms(episodes)
    everywhere = np.ones(episodes.rows, bool)
    sample = AuditSample(
        spec=episodes.spec,
        variables=tuple(_variables(episodes)),
        action=episodes.action,
        arm=arm,
        chance=chance,
        allowed=episodes.allowed,
        reward=episodes.reward,
        observed=everywhere if episodes.observed is None else episodes.observed,
        weight=everywhere * 1.0 if episodes.weight is None else episodes.weight,
        episode=episodes.episode_of_row,
        user=np.unique(episodes.key_hash, return_inverse=True)[1][episodes.episode_of_row],
        step=episodes.step,
        time=None if episodes.time is None else _as_numbers(episodes.time),
        source=episodes.source,
    )
    kept = everywhere if episodes.trainable is None else episodes.trainable
    if episodes.rows > most_rows:
        kept = kept & (episodes.step <= np.partition(episodes.step, most_rows)[most_rows])
    return sample.take(kept)


def _variables(episodes: Episodes) -> Iterator[Variable]:
    for feature in episodes.spec.features:
        if (column := episodes.features.get(feature.name)) is None:
            continue
        if feature.kind == "category":
            yield Variable(feature.name, np.where(column < 0, np.nan, column), "category")
            continue
        for entry in column.reshape(episodes.rows, -1).T[:_MOST_ENTRIES]:
            yield Variable(feature.name, _as_numbers(entry), is_entry=feature.size > 1)
    for name, column in episodes.unused.items():
        if column.dtype == np.uint64:
            values = np.where(column == 0, np.nan, column >> np.uint64(11))
            yield Variable(name, values, "category", is_feature=False)
        else:
            kind: Literal["time", "number"] = "time" if column.dtype.kind == "M" else "number"
            yield Variable(name, _as_numbers(column), kind, is_feature=False)


def _as_numbers(column: Column) -> Column:
    if column.dtype.kind == "M":
        return np.where(np.isnat(column), np.nan, column.view(np.int64))
    # The bound keeps sums of squares finite.
    return np.asarray(np.clip(column.astype(float), -1e100, 1e100))


def _arms(episodes: Episodes) -> tuple[Column, Column]:
    """Each row's arm and its logged chance. A continuous action's arms are bands of its first entry."""
    actions, unknown = episodes.spec.actions, np.full(episodes.rows, np.nan)
    logged = unknown if episodes.propensity is None else episodes.propensity
    if isinstance(actions, DiscreteActions):
        return episodes.action.astype(np.intp), logged
    dose = np.nan_to_num(episodes.action[:, 0].astype(float))
    distinct = np.unique(dose)
    if len(distinct) < 4 * _DOSE_BANDS:
        return np.searchsorted(distinct, dose) * _DOSE_BANDS // len(distinct), unknown
    # Edges lie between logged values, so that a band's width is right for rounded actions too.
    below = np.searchsorted(distinct, np.quantile(dose, np.linspace(0.02, 0.98, _DOSE_BANDS + 1)))
    below = np.minimum(below, len(distinct) - 2)
    edges = (distinct[below] + distinct[below + 1]) / 2
    band = np.searchsorted(edges[1:-1], dose)
    if not isinstance(actions, ContinuousActions) or actions.size > 1:
        return band, unknown
    # Clipped actions pile up at the ends, where a density means nothing: those rows weigh nothing.
    inside = (edges[0] < dose) & (dose < edges[-1])
    return band, np.where(inside | np.isnan(logged), logged * np.diff(edges)[band], np.inf)
