"""What comes out of a collector as arrays."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from backtrail.collect.chunks import Chunks
from backtrail.collect.ring import Places
from backtrail.episodes import Column, Columns, View
from backtrail.spec import LogError

if TYPE_CHECKING:
    from backtrail.logs import Logs

STATE = "state."
"""The prefix of the columns that hold a recurrent policy's state after each step."""
_ROLES = (
    "episode", "action", "reward", "terminated", "truncated", "propensity", "allowed", "next_allowed",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True, eq=False)
class _Rows:
    columns: dict[str, Column]
    episode: Column
    agent: Column
    environment: Column

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self.agent)


@dataclass(frozen=True, kw_only=True, eq=False)
class Inputs(_Rows):
    """The next forward pass: one row per waiting agent."""

    state: dict[str, Column]
    handles: Column
    step: Column
    """How many steps each agent has made."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingBatch(_Rows):
    """Chunks, zero-padded: (chunks, time, ...), or (time, chunks, ...) if time-major."""

    lengths: Column
    mask: Column
    """True for real steps, laid out as the columns are."""
    state: dict[str, Column]
    """The recurrent state before each chunk's first step."""
    first_step: Column
    final: dict[str, Column]
    """The observation after each chunk's last step."""
    time_major: bool = False

    def logs(self, **options: Any) -> "Logs":
        """These steps as `Finished.logs` gives them, with each agent's chunks joined."""
        goes_on = self.first_step[1:] == (self.first_step + self.lengths)[:-1]
        for ids in (self.episode, self.agent, self.environment):
            goes_on &= ids[1:] == ids[:-1]
        last = np.flatnonzero(np.append(~goes_on, True)[: len(self)])
        mask = self.mask.T if self.time_major else self.mask
        columns = {
            name: (column.swapaxes(0, 1) if self.time_major else column)[mask]
            for name, column in self.columns.items()
        }
        final = {name: column[last] for name, column in self.final.items()}
        return _as_logs(columns, final, np.cumsum(self.lengths)[last], self.agent[last], options)


@dataclass(frozen=True, kw_only=True, eq=False)
class Finished(_Rows):
    """Whole trajectories as flat columns. Number i is rows `offsets[i]:offsets[i + 1]`."""

    offsets: Column
    final: dict[str, Column]
    """The observation after each one's last step."""
    ends: Column

    def logs(self, **options: Any) -> "Logs":
        """These steps, ready to train on. The options are those of `read`.

        The observation's columns are the features, and any others are extras. With
        `agent="agent"`, episodes keep their agents.
        """
        return _as_logs(self.columns, self.final, self.offsets[1:], self.agent, options)


def _as_logs(
    columns: Columns, final: Columns, stops: Column, agents: Column, options: dict[str, Any]
) -> "Logs":
    from backtrail.logs import read

    if not len(stops):
        raise LogError("The collector has handed out no steps, so there are no logs.")
    episode = np.repeat(np.arange(len(stops)), np.diff(stops, prepend=0))
    table = {**columns, "episode": episode}
    if "agent" in options:
        table[options["agent"]] = agents[episode]
    for name, after_last in final.items():
        table[f"next_{name}"] = np.roll(columns[name], -1, axis=0)
        table[f"next_{name}"][stops - 1] = after_last
    roles = {name: name for name in _ROLES if name in table}
    features = [name for name in final if name not in roles]
    taken = {*roles, *final, *(f"next_{name}" for name in final)}
    reading: dict[str, Any] = {
        "features": features,
        "next_features": [f"next_{name}" for name in features],
        "extras": [name for name in columns if name not in taken],
    }
    return read(table, **{**roles, **reading, **options})


def known_when_acting(views: Mapping[str, View], observed: Collection[str]) -> dict[str, View]:
    """The observation, and the views that need neither this step's action nor anything later."""
    wanted = {name: View(name) for name in sorted(observed)} | dict(views)
    return {k: view for k, view in wanted.items() if max(view.shifts) < (view.column in observed)}


def inputs_of(
    chunks: Chunks, slots: Places, views: Mapping[str, View], initial: Mapping[str, Column]
) -> Inputs:
    steps = chunks.filled[slots]
    return Inputs(
        columns={name: chunks.read(view, slots, steps) for name, view in views.items()},
        state=_state_before(chunks, slots, steps, initial),
        handles=chunks.handle[slots],
        step=chunks.first_step[slots] + steps,
        **_identities(chunks, slots),
    )


def batch_of(
    chunks: Chunks, slots: Places, views: Mapping[str, View], initial: Mapping[str, Column]
) -> TrainingBatch:
    lengths, steps = chunks.rows[slots], np.arange(chunks.length)
    if chunks.buffers.time_major:
        grid, steps, mask = slots[None, :], steps[:, None], steps[:, None] < lengths
    else:
        grid, steps, mask = slots[:, None], steps[None, :], steps < lengths[:, None]
    padding = np.flatnonzero(~mask)

    def places_of(view: View) -> Places:
        places = np.ascontiguousarray(chunks.locate(view, grid, steps))
        # Place 0 is the start of a timeline in either layout, so padding reads zeros.
        places.reshape(mask.size, len(view.shifts))[padding] = 0
        return places

    plain = places_of(View(""))
    columns = {name: chunks.buffers.read(name, plain) for name in _stored(chunks)}
    for name, view in views.items() if chunks.observed else ():
        columns[name] = chunks.buffers.read(view.column, places_of(view))
    return TrainingBatch(
        columns=columns,
        lengths=lengths,
        mask=mask,
        state=_state_before(chunks, slots, np.zeros(len(slots), np.int64), initial),
        first_step=chunks.first_step[slots],
        final=_final_observations(chunks, slots),
        time_major=chunks.buffers.time_major,
        **_identities(chunks, slots),
    )


def finished_of(chunks: Chunks, slots: Places) -> Finished:
    """`slots` are the chunks of finished agents in order, none of them empty."""
    rows, buffers = chunks.rows[slots], chunks.buffers
    stops = np.cumsum(rows)
    steps = np.arange(rows.sum()) - np.repeat(stops - rows, rows)
    places = buffers.places(np.repeat(slots, rows), steps + chunks.origin)
    is_last = np.diff(chunks.handle[slots], append=-1) != 0
    last = slots[is_last]
    return Finished(
        columns={name: buffers.read(name, places) for name in _stored(chunks)},
        offsets=np.concatenate([[0], stops[is_last]]).astype(np.int64),
        final=_final_observations(chunks, last),
        ends=chunks.ends(last),
        **_identities(chunks, last),
    )


def _final_observations(chunks: Chunks, slots: Places) -> dict[str, Column]:
    after = chunks.buffers.places(slots, chunks.rows[slots] + chunks.origin)
    return {name: chunks.buffers.read(name, after) for name in sorted(chunks.observed)}


def _stored(chunks: Chunks) -> list[str]:
    return [name for name in chunks.buffers.arrays if not name.startswith(STATE)]


def _identities(chunks: Chunks, slots: Places) -> dict[str, Any]:
    return {name: getattr(chunks, name)[slots] for name in ("episode", "agent", "environment")}


def _state_before(
    chunks: Chunks, slots: Places, steps: Column, initial: Mapping[str, Column]
) -> dict[str, Column]:
    state = {}
    for name, value in initial.items():
        state[name] = chunks.read(View(STATE + name, -1), slots, steps)
        if value.any():
            state[name][chunks.first_step[slots] + steps == 0] = value
    return state
