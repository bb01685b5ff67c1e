"""Deciding every row of a table or file."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.coding import REWARD
from backtrail.episodes import Column
from backtrail.logs.ingest.roles import NONE
from backtrail.logs.rows import Rows, read_rows
from backtrail.policy.act_options import ActOptions, Part
from backtrail.policy.agents import Agents
from backtrail.policy.decisions import Decisions, OutputColumns, is_set, label_places, own_places
from backtrail.policy.history import decide
from backtrail.spec import DiscreteActions, LogError, ReadOptions, warn

_BLOCK_ROWS, _BLOCK_CELLS = 1 << 17, 1 << 23
"""The most rows in a block, and the most scores and probabilities."""


@dataclass(slots=True)
class RowWarnings:
    """What the user should hear about the rows."""

    unseen: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    """Values that training never met, by feature."""
    unknown: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    """Labels that were allowed, but that the policy does not have."""
    unmasked: str | None = None
    """The column of allowed actions, if the logs had one and these rows do not."""

    def messages(self) -> Iterator[str]:
        if self.unseen:
            total = sum(self.unseen.values())
            where = ", ".join(f"{count:,} in {name!r}" for name, count in self.unseen.items())
            yield (
                f"{total:,} unseen value{'s' * (total != 1)} ({where}): categories that training "
                "never met count as unknown."
            )
        if self.unknown:
            labels = ", ".join(sorted(self.unknown)[:10])
            yield f"Some rows allow actions that the policy does not have, and never takes: {labels}."
        if self.unmasked:
            yield (
                f"The policy's logs had allowed actions in {self.unmasked!r}, but these rows do "
                "not, so every action is allowed."
            )

    def warn(self) -> None:
        if self.unseen or self.unknown or self.unmasked:
            for message in self.messages():
                warn(message)


class ActingOnTable:
    """The rows of whatever `read` takes. `given` overrides the roles that the policy remembers.

    Deciding draws at random, so ask for either `decisions` or `blocks`, once.
    """

    def __init__(self, policy: Agents, source: Any, given: ReadOptions, asked: ActOptions) -> None:
        reading, known = _for_reading(policy, given), policy.action_table
        rows = read_rows(source, policy.read_options, policy.spec, reading, known_actions=known)
        actions = policy.spec.actions
        if (brought := rows.action_table) is not None:
            asked = asked.for_policy(policy := policy.over(brought))
            actions = DiscreteActions(labels=brought.labels)
        self.policy, self.rows, self.asked, self.notes = policy, rows, asked, RowWarnings()
        self.output = OutputColumns(actions, policy.read_options, given, brought and brought.ids)
        if rows.rows and policy.has_memory:
            _check_history(policy, given, rows)
        lacks_mask = rows.rows and rows.allowed is None and not given.allowed
        if lacks_mask and is_set(policy.read_options.allowed):
            self.notes.unmasked = policy.read_options.allowed

    def decisions(self) -> Decisions:
        return self._all(self.asked)

    def blocks(self) -> Iterator[tuple[slice, Decisions]]:
        """The decisions of a few rows at a time, so that no array by label is held whole."""
        asked, blocks = self.asked, self.slices
        if len(blocks) < 2:
            yield slice(0, self.rows.rows), self.decisions()
        elif asked.has_quotas:  # They need every row, before any is written.
            settled = self._all(asked.without_columns())
            for block in blocks:
                part = settled.take(block)
                if asked.columns:
                    part.by_label = self._of(block, asked.only_columns(), RowWarnings()).by_label
                yield block, part
        else:
            yield from ((block, self._of(block, asked, self.notes)) for block in blocks)

    @cached_property
    def slices(self) -> list[slice]:
        """With memory, a row depends on other rows, so all are one block."""
        count, cells = self.rows.rows, self.output.actions.size * len(self.asked.columns)
        size = max(
            count if self.policy.has_memory else min(_BLOCK_ROWS, _BLOCK_CELLS // max(cells, 1)), 1
        )
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def _all(self, asked: ActOptions) -> Decisions:
        parts = (
            (_moved(where, block.start), name, part)
            for block in self.slices
            for where, name, part in self._parts(block, asked, self.notes)
        )
        return asked.gather(self.rows.rows, parts)

    def _of(self, block: slice, asked: ActOptions, notes: RowWarnings) -> Decisions:
        return asked.gather(block.stop - block.start, self._parts(block, asked, notes))

    def _parts(self, block: slice, asked: ActOptions, notes: RowWarnings) -> Iterator[Part]:
        for group in _groups(self.policy, self.rows, block):
            yield from _decide(self.policy, self.rows, block, *group, asked, notes)


def _moved(where: Column | slice, by: int) -> Column | slice:
    return slice(where.start + by, where.stop + by) if isinstance(where, slice) else where + by


def _for_reading(policy: Agents, given: ReadOptions) -> ReadOptions:
    """Roles that no decision depends on are switched off, which spares parsing and sorting."""
    subpolicies, values = policy.subpolicies.values(), given.given()
    unused = ["propensity"]
    if not any(subpolicy.sees_actions for subpolicy in subpolicies):
        unused.append("action")
    if not any(subpolicy.sees_rewards for subpolicy in subpolicies):
        unused.append("reward")
    # The action and the propensity may name output columns that the input does not have.
    values |= dict.fromkeys(unused, NONE)
    if not policy.has_memory:
        values = dict.fromkeys(("episode", "time", "terminated", "truncated"), NONE) | values
    if len(subpolicies) == 1 and not policy.has_memory:
        values.setdefault("agent", NONE)
    return ReadOptions.parse(values)


def _check_history(policy: Agents, given: ReadOptions, rows: Rows) -> None:
    remembered, found = policy.read_options, rows.options
    if rows.rows == 1:
        return
    if remembered.episode not in ((), (NONE,)) and not (found.episode or given.episode):
        raise LogError(
            "This policy has memory, so it must know which rows belong together, but there is no "
            f"column {', '.join(map(repr, remembered.episode))}. Add it, name another with "
            "--episode, or give `--episode none`."
        )
    if rows.offsets is None and not given.episode:
        warn("This policy has memory, but without --episode each row counts as an episode's first.")
    elif is_set(remembered.time) and not found.time:
        warn(f"There is no column {remembered.time!r}, so rows are taken in the order they come.")
    if rows.reward is None and any(
        subpolicy.sees_rewards for subpolicy in policy.subpolicies.values()
    ):
        warn("This policy sees its last reward, but the rows have none, so each counts as 0.")


def _groups(
    policy: Agents, rows: Rows, block: slice
) -> Iterator[tuple[str, Column | slice, Column | None]]:
    """Each subpolicy with its rows of a block, and where they are in episode order, their offsets."""
    order, offsets = (rows.order, rows.offsets) if policy.has_memory else (None, None)
    if len(policy.subpolicies) == 1 or rows.agent is None:
        yield policy.name_for(), slice(None) if order is None else order, offsets
        return
    for name, places in policy.route(rows.agent[block].tolist()).items():
        if order is None or offsets is None:
            yield name, np.array(places), None
        else:
            mine = np.isin(order, places)
            yield name, order[mine], np.append(0, np.diff(offsets)[mine[offsets[:-1]]].cumsum())


def _decide(
    policy: Agents,
    rows: Rows,
    block: slice,
    name: str,
    chosen: Column | slice,
    offsets: Column | None,
    asked: ActOptions,
    notes: RowWarnings,
) -> Iterator[Part]:
    """For the `chosen` rows of a block."""
    subpolicy, joint = policy.subpolicies[name], policy.spec.actions
    coding, where = subpolicy.coding, np.arange(block.start, block.stop)[chosen]
    columns = {
        feature.name: rows.columns[feature.name][block][chosen] for feature in coding.features
    }
    coded, taken = coding.encode(columns, len(where), rows.features, notes.unseen), None
    if rows.action is not None and subpolicy.sees_actions:
        if isinstance(joint, DiscreteActions):
            places = label_places(coding.actions, joint)
            taken = own_places(places, joint.size + 1, -1)[rows.action[where]]
        else:
            taken = rows.action[where][:, : coding.actions.size]
    if rows.reward is not None and subpolicy.sees_rewards:
        coded[REWARD] = coding.reward_inputs(np.nan_to_num(rows.reward[where]))
    allowed = None
    if rows.allowed is not None:
        allowed = partial(_allowed, rows.allowed, where, policy.label_places[name])
    for entries, part in decide(subpolicy, coded, allowed, offsets, taken, asked.rng, asked.wanted):
        yield entries if isinstance(chosen, slice) else chosen[entries], name, part


def _allowed(masks: Any, where: Column, places: Column | None, entries: Column | slice) -> Column:
    mask: Column = masks[where[entries]] if places is None else masks[where[entries]][:, places]
    if not (some := mask.any(axis=1)).all():
        raise LogError(
            f"Row {where[entries][some.argmin()] + 1} allows none of its agent's actions."
        )
    return mask


def with_columns(table: Any, output: OutputColumns, decisions: Decisions) -> Any:
    """An Arrow table or batch with the decisions as its last columns."""
    added = output.arrow(decisions)
    moved = output.renames(set(table.column_names), added)
    fields = [own.with_name(moved.get(own.name, own.name)) for own in table.schema]
    fields += [pa.field(name, column.type) for name, column in added.items()]
    schema = pa.schema(fields, None if moved else table.schema.metadata)
    return table.from_arrays([*table.columns, *added.values()], schema=schema)
