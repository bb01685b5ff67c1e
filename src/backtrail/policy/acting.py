"""`Policy.act`: rows of any kind in, and the same kind out.

Row dicts and a few rows of arrays are decided without building a table, which would take longer
than the decision.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.policy.act_options import ActOptions, Part
from backtrail.policy.agents import Agents
from backtrail.policy.decisions import Decisions, OutputColumns, is_set
from backtrail.policy.history import Allowed, decide
from backtrail.policy.parser import Row, RowError, RowParser
from backtrail.policy.plain import ABSENT, SEQUENCES, lookup
from backtrail.policy.tables import ActingOnTable, RowWarnings, with_columns
from backtrail.spec import Feature, ReadOptions

_FEW_ROWS = 256


class Acting:
    """What `act` works out once for a policy."""

    def __init__(self, policy: Agents) -> None:
        self.policy, options, subpolicies = policy, policy.read_options, policy.subpolicies.values()
        self.output = OutputColumns(policy.spec.actions, options, ReadOptions())
        self.has_memory, self.first = policy.has_memory, next(iter(policy.subpolicies))
        self.features = policy.spec.features
        self.names = {feature.name for feature in self.features}
        self.agent = (options.agent or "agent") if len(subpolicies) > 1 else None
        self.expects_mask = is_set(options.allowed)
        self.allowed = options.allowed if self.expects_mask else None
        # As in a table, a field named after the role needs no flag.
        is_free = "allowed" not in (*self.names, *options.ignore, *options.extras)
        if options.allowed is None and is_free and self.output.actions.kind == "discrete":
            self.allowed = "allowed"
        self.fields = [*self.names, *filter(None, (self.agent, self.allowed))]
        self.needed = set(self.fields) - (set() if self.expects_mask else {self.allowed})
        self.few = 1 if self.has_memory else _FEW_ROWS

    def __call__(self, rows: Any, asked: ActOptions) -> Any:
        if type(rows) is dict or isinstance(rows, Mapping):
            if self._is_one_row(rows):
                return self._on_rows([rows], asked)[0]
            return self._on_arrays(rows, asked)
        if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
            return self._on_rows(rows, asked)
        return self._on_frame(rows, asked)

    def _is_one_row(self, given: Row) -> bool:
        for feature in self.features:
            if (value := lookup(given, feature.name)) is not ABSENT:
                return _is_one_value(value, feature)
        return not given or not all(map(_is_column, given.values()))

    def _on_rows(self, rows: Sequence[Row], asked: ActOptions) -> list[dict[str, Any]]:
        if self.has_memory and len(rows) > 1:
            decisions = self._on_table(rows, asked)[1]
        else:
            decisions = self._decide(rows, asked)
        added = self.output.arrays(decisions)
        answers = [self._kept(row, added) for row in rows]
        for name, column in added.items():
            for answer, value in zip(answers, column.tolist(), strict=True):
                answer[name] = value if value == value else None
        return answers

    def _on_arrays(self, columns: Row, asked: ActOptions) -> dict[str, Any]:
        if (rows := self._few_rows(columns)) is None:
            decisions = self._on_table(columns, asked)[1]
        else:
            decisions = self._decide(rows, asked)
        added = self.output.arrays(decisions)
        return self._kept(columns, added) | added

    def _few_rows(self, columns: Row) -> list[dict[str, Any]] | None:
        """Short columns under the features' own names as row dicts; anything else as None."""
        count = -1
        for values in columns.values():
            if not isinstance(values, SEQUENCES) or count not in (-1, len(values)):
                return None
            count = len(values)
        if not 0 <= count <= self.few or not columns.keys() >= self.needed:
            return None
        rows: list[dict[str, Any]] = [{} for _ in range(count)]
        for name in self.fields:
            values = columns.get(name, ())
            if isinstance(values, np.ndarray) and values.ndim < 3:
                if values.dtype.kind in "mM":
                    return None
                values = values.tolist()
            for place, value in enumerate(values):
                rows[place][name] = value
        return rows

    def _on_frame(self, frame: Any, asked: ActOptions) -> Any:
        library, output = type(frame).__module__.partition(".")[0], self.output
        if library == "polars" and hasattr(frame, "collect"):
            return self._on_frame(frame.collect(), asked).lazy()
        if library in ("pandas", "polars", "pyarrow") and getattr(frame, "shape", (1,))[0] == 0:
            decisions = self._decide([], asked)
        else:
            acted, decisions = self._on_table(frame, asked)
            output = acted.output
        if library == "pandas":
            added = output.arrays(decisions)
            kept = frame.rename(columns=output.renames(frame.columns, added))
            columns = {name: own if own.ndim == 1 else list(own) for name, own in added.items()}
            if not decisions.by_label:
                return kept.assign(**columns)
            import pandas  # Thousands of columns are added at once.

            beside = pandas.DataFrame(columns, frame.index, copy=False)
            return pandas.concat([kept, beside], axis=1).__finalize__(frame)
        if library == "polars":
            import polars

            columns = output.arrow(decisions)
            kept = frame.rename(output.renames(frame.columns, columns))
            return kept.with_columns(polars.Series(k, v) for k, v in columns.items())
        table = frame if isinstance(frame, pa.Table | pa.RecordBatch) else acted.rows.table
        return with_columns(table, output, decisions)

    def _on_table(self, table: Any, asked: ActOptions) -> tuple[ActingOnTable, Decisions]:
        acting = ActingOnTable(self.policy, table, ReadOptions(), asked)
        decisions = acting.decisions()
        acting.notes.warn()
        return acting, decisions

    def _kept(self, given: Row, added: Mapping[str, Any]) -> dict[str, Any]:
        moved = self.output.renames(given, added)
        if not moved:
            return dict(given)
        return {moved.get(name, name): value for name, value in given.items()}

    def _decide(self, rows: Sequence[Row], asked: ActOptions) -> Decisions:
        """Each row as the start of an episode."""
        notes = RowWarnings()
        if self.agent is None and not (asked.wanted or self.has_memory or len(rows) > _FEW_ROWS):
            subpolicy, parser = self.policy.subpolicies[self.first], self.policy.parsers[self.first]
            coded, allowed = parser.encode(rows, notes.unseen), self._mask(parser, rows, notes)
            inputs = subpolicy.inputs_of(coded)
            decisions = subpolicy.decide(inputs, {}, allowed and allowed(slice(None)), asked.rng)[0]
        else:
            decisions = asked.gather(len(rows), self._parts(rows, asked, notes))
        notes.warn()
        return decisions

    def _parts(self, rows: Sequence[Row], asked: ActOptions, notes: RowWarnings) -> Iterator[Part]:
        routes = {self.first: list(range(len(rows)))}
        if self.agent is not None:
            found = (lookup(row, self.agent) for row in rows)
            routes = self.policy.route(None if agent is ABSENT else agent for agent in found)
        for name, places in routes.items():
            parser, own, where = (
                self.policy.parsers[name],
                [rows[at] for at in places],
                np.array(places, int),
            )
            try:
                coded, allowed = parser.encode(own, notes.unseen), self._mask(parser, own, notes)
            except RowError as error:
                raise RowError(places[error.row], error.field, error.problem) from None
            subpolicy = self.policy.subpolicies[name]
            for entries, part in decide(
                subpolicy, coded, allowed, None, None, asked.rng, asked.wanted
            ):
                yield where[entries], name, part

    def _mask(self, parser: RowParser, rows: Sequence[Row], notes: RowWarnings) -> Allowed | None:
        if self.allowed is None:
            return None
        if len(rows) == 1 and not self.expects_mask and self.allowed not in rows[0]:
            return None
        if self.expects_mask:
            values = [lookup(row, self.allowed) for row in rows]
        else:
            values = [row.get(self.allowed) for row in rows]
        if any(value is ABSENT for value in values):
            notes.unmasked = self.allowed
            values = [None if value is ABSENT else value for value in values]
        named = parser.allowed(values, self.allowed, notes.unknown)
        return None if named is None else named.masks


def _is_one_value(value: Any, feature: Feature) -> bool:
    """Whether this is the feature of one row, and not a column, which has one axis more."""
    if type(value) is np.ndarray and value.dtype != object:
        return value.shape == feature.shape or (
            value.shape == (feature.size,) and bool(feature.shape)
        )
    if type(value) is list and feature.shape and value:
        if type(value[0]) is float:
            return True
        depth, inner = 1, next((entry for entry in value if entry is not None), None)
        while isinstance(inner, SEQUENCES) and len(inner):
            depth, inner = depth + 1, inner[0]
        return depth == len(feature.shape) or (depth == 1 and len(value) == feature.size)
    if isinstance(value, tuple) and feature.shape:
        return _is_one_value(list(value), feature)
    return not _is_column(value)


def _is_column(value: Any) -> bool:
    return (
        hasattr(value, "__len__")
        and not isinstance(value, str | bytes)
        and getattr(value, "ndim", 1) > 0
    )
