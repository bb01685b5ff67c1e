"""Deciding every row of a table or file."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.coding import REWARD
from backtrail.episodes import Column
from backtrail.logs.destination import check_not_read, column_names
from backtrail.logs.ingest.names import match_group
from backtrail.logs.ingest.roles import NONE
from backtrail.logs.rows import Rows, read_rows
from backtrail.policy.act_options import ActOptions, Part
from backtrail.policy.agents import Agents
from backtrail.policy.decisions import Decisions, OutputColumns, is_set, label_places, own_places
from backtrail.policy.history import decide
from backtrail.spec import DiscreteActions, LogError, OptionError, ReadOptions, spell, warn
from backtrail.storage import Location

_BLOCK_CELLS = 1 << 24
"""Pairs of a row and a label whose scores or probabilities are held at one time."""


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


@dataclass(frozen=True)
class Acted:
    rows: Rows
    decisions: Decisions
    output: OutputColumns
    notes: RowWarnings
    by_label: Callable[[slice], dict[str, Column]] | None = None
    """Makes the arrays by label for some rows, if `decisions` leaves them out."""

    def blocks(self, table: Any) -> Iterator[Any]:
        """The rows' Arrow table with the decisions as its last columns, in one or more parts."""
        if self.by_label is None:
            yield with_columns(table, self.output, self.decisions)
            return
        size = max(_BLOCK_CELLS // 2 // self.output.actions.size, 1)
        for start in range(0, len(table), size):
            part = self.decisions.take(block := slice(start, min(start + size, len(table))))
            part.by_label = self.by_label(block)
            yield with_columns(table[block], self.output, part)

    def counts(self) -> dict[str, int]:
        """How often each label was chosen. Empty unless actions are discrete."""
        if not isinstance(actions := self.output.actions, DiscreteActions):
            return {}
        counts = np.bincount(self.decisions.action, minlength=actions.size).tolist()
        return dict(zip(map(spell, actions.labels), counts, strict=True))


def act_on_table(
    policy: Agents, source: Any, given: ReadOptions, asked: ActOptions, in_blocks: bool = False
) -> Acted:
    """Decide each row of whatever `read` takes. `given` overrides the roles that the policy remembers.

    With `in_blocks`, large arrays by label are left out of the decisions, for `Acted.blocks` to make.
    """
    spec, notes = policy.spec, RowWarnings()
    rows = read_rows(source, policy.read_options, spec, _for_reading(policy, given))
    output = OutputColumns(spec.actions, policy.read_options, given)
    if not rows.rows:
        return Acted(rows, asked.gather(0, []), output, notes)
    if policy.has_memory:
        _check_history(policy, given, rows)
    if is_set(policy.read_options.allowed) and rows.allowed is None and not given.allowed:
        notes.unmasked = policy.read_options.allowed

    def decided(block: slice, asked: ActOptions, notes: RowWarnings) -> Decisions:
        groups = _groups(policy, rows, block)
        parts = (
            part for own in groups for part in _decide(policy, rows, block, *own, asked, notes)
        )
        return asked.gather(block.stop - block.start, parts)

    def by_label(block: slice) -> dict[str, Column]:
        return decided(block, asked.only_columns(), RowWarnings()).by_label

    # With memory a row's scores depend on the other rows, so a block cannot be decided alone.
    is_large = rows.rows * spec.actions.size * len(asked.columns) > _BLOCK_CELLS
    later = in_blocks and is_large and not policy.has_memory
    decisions = decided(slice(0, rows.rows), asked.without_columns() if later else asked, notes)
    notes.warn()
    return Acted(rows, decisions, output, notes, by_label if later else None)


def check_output(policy: Agents, sources: Sequence[str], out: str, given: ReadOptions) -> None:
    """Decisions may replace earlier decisions, but neither their own input nor a log."""
    storage, remembered = given.storage_option, policy.read_options
    if not (location := Location(out, storage)).is_file():
        return
    check_not_read(sources, out, given)
    names = _parquet_names(location) or column_names(out, given)
    roles = (*remembered.action, remembered.reward or NONE)
    is_log = all(match_group(role, names) for role in roles)
    if is_log and not OutputColumns(policy.spec.actions, remembered, given).wrote(names):
        raise OptionError(
            f"{location} holds logged actions and rewards, so it is left as it is. "
            "Choose another --out."
        )


def _parquet_names(location: Location) -> list[str]:
    """Reading a large file's first batch would add a third to the time of replacing it."""
    import pyarrow.parquet as pq

    with suppress(OSError, ValueError), location.open() as file:
        return list(pq.read_schema(file).names)
    return []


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
