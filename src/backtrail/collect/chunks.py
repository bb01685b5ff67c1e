"""Which agent's steps lie in which slot, and how views read them.

A slot's timeline is one place that stays zero, room for the earlier steps that views need, the
chunk itself, and room for later steps and the next observation.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from backtrail.collect.buffers import Buffers, Template
from backtrail.collect.ring import Places, Ring, widened
from backtrail.episodes import Column, End, View, gather

RUNNING, CONTINUED = -2, -1
"""What a chunk's `end` can be besides an `End`: still being filled, or followed by another."""

_FIELDS: dict[str, Any] = {
    "handle": np.int64,
    "episode": np.int64,
    "agent": np.int64,
    "environment": np.int64,
    "first_step": np.int64,
    "filled": np.int64,
    "rows": np.int64,
    "handed": np.int64,
    "acted": bool,
    "end": np.int8,
}


class Chunks:
    """The buffers, and one entry per slot in each of the arrays below."""

    handle: Column
    episode: Column
    agent: Column
    environment: Column
    first_step: Column
    """The position in its episode of the chunk's first step."""
    filled: Column
    """Complete steps from there on, including those that are only there for views to look at."""
    rows: Column
    """The steps that a closed chunk owns."""
    handed: Column
    """The steps that have been handed out in a trajectory."""
    acted: Column
    """Whether an action waits for its next observation."""
    end: Column

    def __init__(
        self,
        views: Collection[View],
        length: int,
        slots: int,
        time_major: bool,
        templates: Mapping[str, Template],
    ) -> None:
        self.length = length
        self.observed: frozenset[str] = frozenset()
        self.ahead = 0
        """The later steps that must be known before a step's views are."""
        self.clearings = 0
        self._views = views
        self.origin = 1 + max((view.before for view in views), default=0)
        width = self.origin + length + max((view.after for view in views), default=0) + 1
        self.buffers = Buffers(slots, width, time_major, templates)
        self._timeline = np.arange(width)
        self._times: dict[int | tuple[int, ...], Column] = {}
        self._ring = Ring(slots)
        for name, dtype in _FIELDS.items():
            setattr(self, name, np.zeros(slots, dtype))

    def set_observed(self, columns: Collection[str]) -> None:
        """Name the observation columns, which run one step further than the others."""
        self.observed = frozenset(columns)
        reach = [view.after - (view.column in self.observed) for view in self._views]
        self.ahead = max([0, *reach])

    def open(self, count: int) -> Places:
        """Empty slots for running chunks."""
        slots = self._ring.take(count)
        if self._ring.size > self.buffers.slots:
            self.buffers.grow(self._ring.size)
            self._times.clear()
            for name in _FIELDS:
                setattr(self, name, widened(getattr(self, name), self._ring.size))
        self.buffers.clear(slots)
        self.first_step[slots] = self.filled[slots] = self.handed[slots] = 0
        self.acted[slots] = False
        self.end[slots] = RUNNING
        return slots

    def identify(self, slots: Places, environment: Column, episode: Column, agent: Column) -> None:
        """Ids are whole numbers until one comes that is not."""
        self.environment[slots] = environment
        for name, ids in (("episode", episode), ("agent", agent)):
            if ids.dtype == object:
                setattr(self, name, getattr(self, name).astype(object, copy=False))
            getattr(self, name)[slots] = ids

    def ids(self, slots: Places) -> list[tuple[int, Any, Any]]:
        columns = self.environment[slots], self.episode[slots], self.agent[slots]
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def release(self, slots: Places) -> None:
        self._ring.release(slots)

    def cut(self, slots: Places, rows: Any) -> Places:
        """Close these chunks after `rows` steps, and return the chunks in which they go on."""
        new = self.open(len(slots))
        carried = self._timeline[1 : self.origin + self.ahead + 1]
        rows = np.broadcast_to(rows, slots.shape)
        self.buffers.copy(
            self.buffers.places(slots[:, None], carried + rows[:, None]),
            self.buffers.places(new[:, None], carried),
        )
        for name in ("handle", "episode", "agent", "environment", "acted"):
            getattr(self, name)[new] = getattr(self, name)[slots]
        self.first_step[new] = self.first_step[slots] + rows
        self.filled[new] = self.filled[slots] - rows
        self.rows[slots], self.end[slots] = rows, CONTINUED
        return new

    def finish(self, slots: Places, ends: Column) -> None:
        """Close the last chunks of agents that are done."""
        while self.ahead and (over := self.filled[slots] > self.length).any():
            slots = slots.copy()
            slots[over] = self.cut(slots[over], self.length)
        self.rows[slots], self.end[slots] = self.filled[slots], ends

    def in_use(self) -> Places:
        """Every taken slot: agents in the order in which they started, chunks in time order."""
        slots = np.flatnonzero(self._ring.taken)
        return slots[np.lexsort((self.first_step[slots], self.handle[slots]))]

    def of_agent(self, handle: int) -> Places:
        return np.flatnonzero(self._ring.taken & (self.handle == handle))

    def ready(self, slots: Places) -> Column:
        """The steps of each chunk whose views are all known."""
        known = np.maximum(self.filled[slots] - self.ahead, 0)
        return np.where(self.end[slots] == RUNNING, known, self.rows[slots])

    def ends(self, slots: Places) -> Column:
        """How the episode stands after each chunk."""
        return np.where(self.end[slots] < 0, End.OPEN, self.end[slots]).astype(np.int8)

    def current(self, slots: Places) -> Places:
        """Where the step that is being made lies."""
        places: Places = self.buffers.places(slots, self.filled[slots] + self.origin)
        return places

    def read(self, view: View, slots: Places, steps: Column) -> Column:
        """A view at these steps of these chunks; the two broadcast against each other."""
        return self.buffers.read(view.column, self.locate(view, slots, steps))

    def locate(self, view: View, slots: Places, steps: Column) -> Places:
        """The room around a chunk is zero outside its episode, so one table serves every slot."""
        if view.shift not in self._times:
            own = self._timeline[self.origin :]
            times = gather(self._timeline, view.shift, own, 1, own[-1])
            self._times[view.shift] = self.buffers.places(0, times)
        times = self._times[view.shift].take(steps, axis=0)
        starts = self.buffers.places(slots, 0)
        return np.asarray(times + (starts if times.ndim == steps.ndim else starts[..., None]))
