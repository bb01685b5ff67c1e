"""The first pass: what the columns hold, and what the formats say about them."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from os.path import dirname
from typing import Any

import pyarrow as pa

from backtrail.episodes import ActionTable
from backtrail.logs.ingest.column_profile import ColumnProfile
from backtrail.logs.ingest.episode_rows import StepLists
from backtrail.logs.ingest.flatten import Shapes, flat_table, leaves_of
from backtrail.logs.ingest.inputs import (
    PLAIN_FORMATS,
    Input,
    InputBatch,
    Request,
    joined_batches,
    named_errors,
    with_partitions,
)
from backtrail.logs.ingest.names import ColumnNames, fold
from backtrail.spec import LogError
from backtrail.tables.arrays import whole
from backtrail.tables.format import Content
from backtrail.tables.options import TableOptions

BY_POLICY = "by_policy"
"""Among a format's roles: its propensities are the chances of the actions taken, for certain."""
_MOST_SOURCES = 1000


@dataclass
class Profile:
    """Add the profiles of some inputs, in their order, to get that of all."""

    rows: int = 0
    sources: dict[int, str] = field(default_factory=dict)
    """The name of each input that has rows."""
    formats: dict[str, None] = field(default_factory=dict)
    columns: dict[str, ColumnProfile] = field(default_factory=dict)
    partitions: set[str] = field(default_factory=set)
    roles: dict[str, Any] = field(default_factory=dict)
    shapes: Shapes = field(default_factory=dict)
    action_space: Any = None
    observation_space: Any = None
    action_tables: dict[int, ActionTable] = field(default_factory=dict)
    """Of the inputs that bring their own."""
    offers: dict[int, list[pa.Array]] = field(default_factory=dict)
    is_sparse: bool = False
    once_per: tuple[str, ...] = ()
    repeats_episodes: bool = False
    by_policy: set[int] = field(default_factory=set)
    """The inputs that a policy wrote."""
    empty: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def where(self) -> str:
        """The inputs in a few words, for messages."""
        first, *others = self.sources.values()
        return f"{first} and {len(others):,} more" if others else first

    @cached_property
    def names(self) -> ColumnNames:
        return ColumnNames(self.columns)

    @cached_property
    def decimals(self) -> dict[int, set[str]]:
        """For each input, the decimal marks that some cell of its numeric columns proves."""
        found: dict[int, set[str]] = {}
        for column in self.columns.values():
            for source, marks in column.decimals.items() if column.kind == "number" else ():
                found.setdefault(source, set()).update(marks)
        return found

    def source_of_input(self) -> dict[int, str]:
        """Each input's file or, where files are many or make up partitions, its folder."""
        if "table" in self.formats:
            return {}
        if self.partitions or len(self.sources) > _MOST_SOURCES:
            return {number: dirname(name) for number, name in self.sources.items()}
        return self.sources

    def locate(self, source: int, row: int, column: str) -> str:
        return f"{self.sources[source]}: column {column!r}, row {row + 1}"

    def __add__(self, other: "Profile") -> "Profile":
        total = deepcopy(self)
        total.rows += other.rows
        total.sources |= other.sources
        total.formats |= other.formats
        total.partitions |= other.partitions
        total.by_policy |= other.by_policy
        total.action_tables |= other.action_tables
        total.offers |= other.offers
        total.empty += other.empty
        for ours, theirs in zip(total._columns(other.columns), other.columns.values(), strict=True):
            ours.merge(theirs)
        total._take_details(other)
        return total

    def scan(self, inputs: Iterable[Input], request: Request) -> Iterator[InputBatch]:
        """Read the inputs, adding each batch to this profile before it is handed on."""
        for input in inputs:
            start = 0
            with named_errors(input.name):
                content = input.read(request.stated)
            for batch in read_batches(input, content, self.shapes, request):
                self.sources[input.number] = input.name
                self._add(batch)
                start += batch.table.num_rows
                yield batch
            if start:
                self.formats[input.format] = None
                self.partitions |= set(input.file.partitions if input.file else ())
            else:
                self.empty.append(input.name)
            self.take_content(input.number, content)

    def take_content(self, source: int, content: Content) -> None:
        """What a format says of one input, once its batches are used up."""
        if content.roles.get(BY_POLICY):
            self.by_policy.add(source)
        if content.action_table:
            self.action_tables[source] = content.action_table
        if content.offers:
            self.offers[source] = content.offers
        self._take_details(content)

    def _columns(self, names: Collection[str]) -> list[ColumnProfile]:
        """One file's columns. `Age` is another file's `age`, unless its own file has both."""
        for outdated in ("names", "decimals"):
            self.__dict__.pop(outdated, None)
        own = set(names)
        others = {fold(known): known for known in self.columns if known not in own}
        spelled = [x if x in self.columns else others.get(fold(x), x) for x in names]
        return [self.columns.setdefault(name, ColumnProfile()) for name in spelled]

    def _add(self, batch: InputBatch) -> None:
        self.rows += batch.table.num_rows
        names = batch.table.column_names
        if len(set(names)) < len(names):
            [(twice, _)] = Counter(names).most_common(1)
            raise LogError(f"{self.sources[batch.source]}: two columns are named {twice!r}.")
        profiles = self._columns(names)
        for profile, column, values in zip(
            profiles, batch.table.schema, batch.table.columns, strict=True
        ):

            def locate(row: int, name: str = column.name) -> str:
                return self.locate(batch.source, batch.start + row, name)

            profile.add(whole(values), batch.source, column, locate)

    def _take_details(self, other: "Content | Profile") -> None:
        self.roles = {**other.roles, **self.roles}
        self.shapes.update(other.shapes)
        self.once_per = self.once_per or other.once_per
        self.repeats_episodes |= other.repeats_episodes
        self.is_sparse |= other.is_sparse
        self.warnings += other.warnings
        for space in ("action_space", "observation_space"):
            if getattr(self, space) is None:
                setattr(self, space, getattr(other, space))


def read_batches(
    input: Input, content: Content, shapes: Shapes, request: Request
) -> Iterator[InputBatch]:
    """One input's rows, flat. The shapes of nested lists are put in `shapes`."""
    content.wanted = request.wanted
    is_table = input.format in PLAIN_FORMATS
    missing = (
        TableOptions.of(request.stated, strict=False).missing if input.format != "store" else ()
    )
    start, rows_before, step_lists = 0, 0, None
    with named_errors(input.name):
        for table in joined_batches(content.batches):
            leaves = leaves_of(with_partitions(table, input), shapes, missing)
            if is_table and not rows_before:
                step_lists = StepLists.find(leaves, request)
            if step_lists:
                leaves = step_lists.as_steps(leaves, input.name, rows_before)
            rows_before += table.num_rows
            flat = flat_table(leaves, shapes)
            if flat.num_rows:
                yield InputBatch(flat, input.number, start)
            start += flat.num_rows
    if input.file:
        input.file.release()
