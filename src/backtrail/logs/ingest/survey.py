"""What the typed rows hold: categories, labels, ranges and the latest time."""

import shlex
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.logs.ingest.plan import Plan
from backtrail.logs.ingest.typed import ACTION, FEATURE, LAST, NEXT
from backtrail.spec import LogError
from backtrail.spec.limits import MAX_CATEGORIES, MAX_LABELS
from backtrail.spec.spaces import MAX_COMBINATIONS
from backtrail.tables.arrays import is_number, list_lengths, to_numpy, whole

MAX_WHOLE_NUMBERS = 100
"""Whole numbers with more distinct values than this are a continuous action."""


@dataclass
class EntrySurvey:
    """Of one number or label of the action."""

    low: float = np.inf
    high: float = -np.inf
    values: set[Any] | None = field(default_factory=set)
    """None once it is clear that there are too many for labels."""
    is_whole: bool = True
    """False if the entry's kind was open, and a fraction has made it continuous."""

    @property
    def is_discrete(self) -> bool:
        return self.values is not None and self.is_whole


@dataclass
class Survey:
    """Merge the surveys of some rows, in any order, to get that of all."""

    categories: dict[str, set[str]] = field(default_factory=dict)
    entries: dict[int, EntrySurvey] = field(default_factory=dict)
    combinations: set[tuple[Any, ...]] | None = field(default_factory=set)
    allowed: set[Any] = field(default_factory=set)
    mask_widths: set[int] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    """The files that a store's rows first came from."""
    decisions: int = 0
    without_propensity: int = 0
    has_next: bool = False
    earliest: float = np.inf
    at_earliest: int = 0
    latest: float = -np.inf

    @classmethod
    def of(cls, table: pa.Table, plan: Plan) -> "Survey":
        survey, names = cls(), dict.fromkeys(table.column_names)
        for wanted in plan.features:
            if wanted.feature.kind == "category":
                columns = [start + wanted.feature.name for start in (FEATURE, NEXT)]
                found = [_distinct(table[name]) for name in columns if name in names]
                survey.categories[wanted.feature.name] = set().union(*found)
        if "source" in names:
            survey.sources = _distinct(table["source"])
        if "time" in names:
            times = time_numbers(table)
            survey.earliest, survey.latest = times.min().item(), times.max().item()
            survey.at_earliest = int((times == survey.earliest).sum())
        for role in {"allowed", "next_allowed"}.intersection(names):
            lists = whole(table[role])
            if plan.is_mask(role):
                survey.mask_widths |= set(np.unique(list_lengths(lists)).tolist()) - {0}
            else:
                survey.allowed |= _distinct(lists.flatten()) - {""}
        if "offer" in names:
            offers = plan.catalogue.offers.take(pc.unique(table["offer"]))
            survey.allowed |= _distinct(offers.flatten())
        marks = [name for name in ("has_next", "only") if name in names]
        survey.has_next = "step_type" in names or any(pc.any(table[x]).as_py() for x in marks)

        decisions = table.select([x for x in names if x.startswith(ACTION) or x == "propensity"])
        if "only" in names:
            decisions = decisions.filter(pc.invert(table["only"]))
        elif "step_type" in names:
            decisions = decisions.filter(
                pc.and_(pc.not_equal(table["step_type"], LAST), table[f"{ACTION}0"].is_valid())
            )
        survey._add_decisions(decisions, plan)
        return survey

    def _add_decisions(self, table: pa.Table, plan: Plan) -> None:
        self.decisions = table.num_rows
        if "propensity" in table.column_names:
            self.without_propensity = int(np.isnan(to_numpy(table["propensity"])).sum())
        actions = plan.actions
        for place, (entry, part) in enumerate(
            zip(actions.entries, actions.entry_parts, strict=True)
        ):
            column, found = table[f"{ACTION}{place}"].drop_null(), EntrySurvey()
            may_be_discrete = entry.discrete is not False
            if is_number(part.type) and len(column):
                values = to_numpy(column)
                found.low, found.high = float(values.min()), float(values.max())
                if entry.discrete is None:
                    found.is_whole = bool((values == np.floor(values)).all())
                    may_be_discrete = (
                        not part.shape and len(np.unique(values[:1000])) <= MAX_WHOLE_NUMBERS
                    )
            found.values = _distinct(column) if may_be_discrete else None
            self.entries[place] = found
        self.combinations = None
        if len(self.entries) > 1 and all(x.is_discrete for x in self.entries.values()):
            names = [f"{ACTION}{place}" for place in self.entries]
            taken = table.select(names).drop_null().group_by(names, use_threads=False).aggregate([])
            if taken.num_rows <= MAX_COMBINATIONS:
                self.combinations = set(zip(*taken.to_pydict().values(), strict=True))
        self._apply_limits(plan)

    def merge(self, other: "Survey", plan: Plan) -> "Survey":
        """Take in another survey, and return this one."""
        for name, categories in other.categories.items():
            self.categories.setdefault(name, set()).update(categories)
        for place, theirs in other.entries.items():
            ours = self.entries.setdefault(place, EntrySurvey())
            ours.low, ours.high = min(ours.low, theirs.low), max(ours.high, theirs.high)
            ours.is_whole &= theirs.is_whole
            ours.values = _union(ours.values, theirs.values)
        self.combinations = _union(self.combinations, other.combinations)
        self.allowed |= other.allowed
        self.sources |= other.sources
        self.mask_widths |= other.mask_widths
        self.decisions += other.decisions
        self.without_propensity += other.without_propensity
        self.has_next |= other.has_next
        if other.earliest <= self.earliest:
            tied = self.at_earliest if other.earliest == self.earliest else 0
            self.earliest, self.at_earliest = other.earliest, other.at_earliest + tied
        self.latest = max(self.latest, other.latest)
        self._apply_limits(plan)
        return self

    def _apply_limits(self, plan: Plan) -> None:
        where, parts = plan.profile.where, plan.actions.entry_parts
        for name, categories in self.categories.items():
            if len(categories) > MAX_CATEGORIES:
                raise LogError(
                    f"{where}: the feature {name!r} has more than the limit of {MAX_CATEGORIES:,} "
                    f"different values. It looks like an id: leave it out with --ignore {shlex.quote(name)}."
                )
        for place, found in self.entries.items():
            count, part = len(found.values or ()), parts[place]
            is_open = plan.actions.entries[place].discrete is None and is_number(part.type)
            if is_open and count > MAX_WHOLE_NUMBERS:
                found.values = None
            elif max(count, len(self.allowed)) > MAX_LABELS:
                raise LogError(
                    f"{where}: the action {part.column!r} has more than the limit of "
                    f"{MAX_LABELS:,} labels. Check --action, or give --action-kind continuous."
                )
        if len(self.combinations or ()) > MAX_COMBINATIONS:
            self.combinations = None


def time_numbers(table: pa.Table) -> Any:
    """The time column as plain numbers: microseconds, for a clock."""
    times = to_numpy(table["time"])
    return times.view(np.int64) if times.dtype.kind == "M" else times


def _distinct(column: pa.Array | pa.ChunkedArray) -> set[Any]:
    return set(pc.unique(column).drop_null().to_pylist())


def _union(first: set[Any] | None, second: set[Any] | None) -> set[Any] | None:
    return None if first is None or second is None else first | second
