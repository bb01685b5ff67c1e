"""The live steps of the agents that share one policy."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from backtrail.collect.arguments import as_columns, as_ids, as_outputs, per_agent, templates_of
from backtrail.collect.chunks import RUNNING, Chunks
from backtrail.collect.outputs import (
    STATE,
    Finished,
    Inputs,
    TrainingBatch,
    batch_of,
    finished_of,
    inputs_of,
    known_when_acting,
)
from backtrail.collect.ring import Places, Ring, widened
from backtrail.collect.trajectory import Trajectory, introduce
from backtrail.episodes import Column, Columns, End, View
from backtrail.spec import LogError, LogSpec, OptionError

# A handle is a serial number above a seat, so one that has ended never reaches the seat's next agent.
_SEAT_BITS = 24
_SEAT_MASK = (1 << _SEAT_BITS) - 1
_VACANT = np.iinfo(np.int64).min


class Collector:
    """Gathers the live steps of many agents, for acting, postprocessing and training.

    `start` returns a handle for each agent, which the other calls take. With one handle, values are
    one step's; with an array of handles, values have one row per handle. An observation is an array
    (the column `obs`) or a dict of columns.

    Args:
        views: Further columns from other steps, such as `{"frames": View("obs", (-2, -1, 0))}`.
        spec: The shapes of columns that a view reads before they are written: a `LogSpec`, or a
            dict from column to a Gymnasium space or `(shape, dtype)`.
        initial_state: One agent's recurrent state at its start, by name.
        chunk_length: The most steps in one sequence of a training batch.
        slots: The number of sequences that there is room for at first. It grows as needed.
        time_major: Put time before sequences in a training batch's axes.
        keep: If false, steps are forgotten once no view needs them, as when only acting.

    Example:
        ```python
        import backtrail as bt

        collector = bt.Collector()
        agent = collector.start([0.0, 1.0], episode="first")
        collector.step(
            agent, action=1, reward=0.5, observation=[1.0, 1.0], terminated=True, truncated=False
        )
        print(collector.batch().logs())
        ```
    """

    def __init__(
        self,
        views: Mapping[str, View] | None = None,
        *,
        spec: LogSpec | Mapping[str, Any] | None = None,
        initial_state: Mapping[str, ArrayLike] | None = None,
        chunk_length: int = 64,
        slots: int = 64,
        time_major: bool = False,
        keep: bool = True,
    ) -> None:
        if chunk_length < 1 or slots < 1:
            raise OptionError("A collector's chunk_length and slots must be at least 1.")
        self._views = dict(views or {})
        self._initial = {name: np.asarray(value) for name, value in (initial_state or {}).items()}
        templates = templates_of(spec)
        templates |= {STATE + k: (v.shape, v.dtype) for k, v in self._initial.items()}
        needed = [*self._views.values(), *(View(STATE + name, -1) for name in self._initial)]
        self._chunks = Chunks(needed, chunk_length, slots, time_major, templates)
        for name, dtype in (("reward", np.float64), ("terminated", bool), ("truncated", bool)):
            self._chunks.buffers.add(name, (), dtype)
        self._input_views: dict[str, View] = {}
        self._keep = keep
        self._seats, self._slot_of = Ring(slots), np.zeros(slots, np.int64)
        self._handle_of = np.full(slots, _VACANT)
        self._handles: dict[tuple[int, Hashable, Hashable], int] = {}
        self._started = 0
        self.steps = 0
        """Steps collected since the last batch."""

    def __len__(self) -> int:
        """The number of running agents."""
        return len(self._handles)

    @property
    def nbytes(self) -> int:
        """The size of the buffers."""
        return self._chunks.buffers.nbytes

    def start(self, observation: Any, *, episode: Any, agent: Any = 0, environment: Any = 0) -> Any:
        """Begin an agent's episode, and give its handle. Lists or arrays of ids begin many at
        once.

        Args:
            observation: What the agent sees first.
            episode: The episode's id.
            agent: The agent's id within the episode.
            environment: The number of the environment, where several run side by side.
        """
        ids, single = as_ids(environment, episode, agent)
        keys = list(zip(*(column.tolist() for column in ids), strict=True))
        columns = self._observation(observation, None if single else len(keys))
        if len(set(keys)) < len(keys) or not self._handles.keys().isdisjoint(keys):
            twice = next(k for k in keys if k in self._handles or keys.count(k) > 1)
            raise LogError(f"Agent {twice[2]!r} of episode {twice[1]!r} has already started.")
        chunks = self._chunks
        if not chunks.observed:
            chunks.set_observed(columns)
            self._input_views = known_when_acting(self._views, chunks.observed)
        seats, slots = self._seats.take(len(keys)), chunks.open(len(keys))
        if added := self._seats.size - len(self._slot_of):
            self._slot_of = widened(self._slot_of, self._seats.size)
            self._handle_of = np.append(self._handle_of, np.full(added, _VACANT))
        self._slot_of[seats] = slots
        handles = np.arange(self._started + 1, self._started + 1 + len(keys)) << _SEAT_BITS | seats
        self._started += len(keys)
        self._handles.update(zip(keys, handles.tolist(), strict=True))
        chunks.handle[slots] = self._handle_of[seats] = handles
        chunks.identify(slots, *ids)
        chunks.buffers.write(columns, chunks.buffers.places(slots, chunks.origin))
        return int(handles[0]) if single else handles

    def handle(self, *, episode: Hashable, agent: Hashable = 0, environment: int = 0) -> int:
        """The handle of a running agent.

        Args:
            episode: The episode's id, as given to `start`.
            agent: The agent's id.
            environment: The number of the environment.
        """
        if (environment, episode, agent) not in self._handles:
            raise LogError(f"Agent {agent!r} of episode {episode!r} is not running.")
        return self._handles[environment, episode, agent]

    def step(
        self,
        handles: ArrayLike,
        *,
        action: Any = None,
        reward: Any = None,
        observation: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        state: Mapping[str, ArrayLike] | None = None,
        **extras: ArrayLike,
    ) -> None:
        """Add a whole step: `act`, `reward` and `observe` at once.

        Args:
            handles: The agents, from `start`.
            action: What each agent did.
            reward: What it earned.
            observation: What it saw next.
            terminated: Whether its episode reached a true end.
            truncated: Whether its episode was cut off, as by a time limit.
            state: Its recurrent state after acting, with the entries of `initial_state`.
            **extras: Further columns, such as `propensity`.
        """
        slots, count = self._running(handles, acted=False)
        outputs = self._outputs(action, state, extras, count)
        rewards = per_agent("reward", reward, len(slots), np.float64)
        outcome = self._outcome(observation, terminated, truncated, count)
        places = self._act(slots, outputs)
        np.add.at(self._chunks.buffers.flat["reward"], places, rewards)
        self._observe(slots, places, *outcome)

    def act(
        self,
        handles: ArrayLike,
        action: Any,
        *,
        state: Mapping[str, ArrayLike] | None = None,
        **extras: ArrayLike,
    ) -> None:
        """Begin a step whose outcome comes later, as when agents take turns.

        Args:
            handles: The agents, from `start`.
            action: What each agent did.
            state: Its recurrent state after acting, with the entries of `initial_state`.
            **extras: Further columns, such as `propensity`.
        """
        slots, count = self._running(handles, acted=False)
        self._act(slots, self._outputs(action, state, extras, count))
        self._chunks.acted[slots] = True

    def reward(self, handles: ArrayLike, reward: ArrayLike) -> None:
        """Add to the reward of each agent's last action, or of its first if it has yet to act.

        Args:
            handles: The agents, from `start`.
            reward: One number for each, or one for all.
        """
        chunks, (slots, _) = self._chunks, self._running(handles)
        rewards = per_agent("reward", reward, len(slots), np.float64)
        completed = ~chunks.acted[slots] & (chunks.first_step[slots] + chunks.filled[slots] > 0)
        if (completed & (chunks.filled[slots] <= chunks.handed[slots])).any():
            raise LogError(
                "This reward's action has already been handed out. Where rewards come late, "
                "add steps with act, reward and observe, which hold a step until it is complete."
            )
        times = chunks.origin + chunks.filled[slots] - completed
        chunks.buffers.flat["reward"][chunks.buffers.places(slots, times)] += rewards

    def observe(
        self, handles: ArrayLike, observation: Any, *, terminated: Any = None, truncated: Any = None
    ) -> None:
        """Complete the step that `act` began.

        Args:
            handles: The agents, from `start`.
            observation: What each agent saw next.
            terminated: Whether its episode reached a true end.
            truncated: Whether its episode was cut off, as by a time limit.
        """
        slots, count = self._running(handles, acted=True)
        outcome = self._outcome(observation, terminated, truncated, count)
        self._chunks.acted[slots] = False
        self._observe(slots, self._chunks.current(slots), *outcome)

    def leave(self, handles: ArrayLike) -> None:
        """Take agents out in mid-episode. Their episodes stay open.

        Args:
            handles: The agents, from `start`.
        """
        slots, _ = self._running(handles, acted=False if self._keep else None)
        self._finish(slots, np.full(len(slots), End.OPEN))

    def inputs(self, handles: ArrayLike | None = None) -> Inputs:
        """The observations, views and states that a policy needs for its next decisions.

        Args:
            handles: The agents. By default, all that are waiting to act.
        """
        if handles is None:
            slots = self._slot_of[self._seats.taken]
            slots = slots[~self._chunks.acted[slots]]
        else:
            slots, _ = self._running(handles, acted=False)
        return inputs_of(self._chunks, slots, self._input_views, self._initial)

    def trajectories(self, episode: Hashable | None = None) -> list[Trajectory]:
        """Each agent's steps that have not been handed out yet, for postprocessing.

        Args:
            episode: The id of one episode. By default, all.
        """
        chunks = self._chunks
        slots = chunks.in_use()
        if episode is not None:
            slots = slots[[found == episode for found in chunks.episode[slots].tolist()]]
        starts, stops = chunks.handed[slots], chunks.ready(slots)
        chunks.handed[slots] = stops
        pieces: dict[int, list[tuple[int, int, int]]] = {}
        table = np.stack([chunks.handle[slots], slots, starts, stops], axis=1)[stops > starts]
        for handle, slot, start, stop in table.tolist():
            pieces.setdefault(handle, []).append((slot, start, stop))
        found = [Trajectory(chunks, self._views, own) for own in pieces.values()]
        introduce(found)
        return found

    def batch(self) -> TrainingBatch:
        """Every collected step, in chunks. Running agents carry on, and `steps` starts again.

        A step whose views look at later steps waits for a batch in which those are known.
        """
        chunks = self._chunks
        slots = chunks.in_use()
        ready = chunks.ready(slots)
        running = (chunks.end[slots] == RUNNING) & (ready > 0)
        self._go_on(slots[running], ready[running])
        batch = batch_of(chunks, slots[ready > 0], self._views, self._initial)
        self._clear(slots[chunks.end[slots] != RUNNING])
        self.steps = 0
        return batch

    def finished(self) -> Finished:
        """Take out the steps of the agents that are done, whole and unpadded, as for recording."""
        chunks = self._chunks
        slots = chunks.in_use()
        slots = slots[np.isin(chunks.handle[slots], chunks.handle[slots[chunks.end[slots] >= 0]])]
        finished = finished_of(chunks, slots[chunks.rows[slots] > 0])
        self._clear(slots)
        self.steps = max(0, self.steps - int(finished.offsets[-1]))
        return finished

    def _clear(self, slots: Places) -> None:
        self._chunks.release(slots)
        self._chunks.clearings += 1

    def _running(self, handles: ArrayLike, acted: bool | None = None) -> tuple[Places, int | None]:
        """The agents' current slots, and their number unless one handle was given alone."""
        given = np.asarray(handles, np.int64)
        flat, chunks = given.reshape(-1), self._chunks
        seats = flat & _SEAT_MASK
        if np.count_nonzero(unknown := self._handle_of.take(seats, mode="clip") != flat):
            raise LogError(
                f"No running agent has the handle {flat[unknown][0]}; it may have ended."
            )
        if len(seats) > 1 and np.count_nonzero(np.bincount(seats)) < len(seats):
            raise LogError("One call names the same agent twice.")
        slots = self._slot_of[seats]
        if acted is not None and np.count_nonzero(chunks.acted[slots]) != acted * len(slots):
            wrong = slots[chunks.acted[slots] != acted]
            lack = "has no action yet" if acted else "lacks the observation after its last action"
            _, episode, agent = chunks.ids(wrong)[0]
            raise LogError(f"Agent {agent!r} of episode {episode!r} {lack}.")
        return slots, len(flat) if given.ndim else None

    def _observation(self, observation: Any, count: int | None) -> dict[str, Column]:
        columns, observed = as_columns(observation, count), self._chunks.observed
        if observed and columns.keys() != observed:
            raise LogError(
                f"Observations have the columns {sorted(observed)}, not {list(columns)}."
            )
        self._chunks.buffers.check(columns)
        return columns

    def _outputs(
        self, action: Any, state: Any, extras: Mapping[str, Any], count: int | None
    ) -> dict[str, Column]:
        if (state or {}).keys() != self._initial.keys():
            raise LogError(
                f"A step's state must have the entries of initial_state, {list(self._initial)}, "
                f"not {list(state or {})}."
            )
        columns = as_outputs(action, state or {}, extras, count, self._chunks.observed)
        self._chunks.buffers.check(columns)
        return columns

    def _outcome(
        self, observation: Any, terminated: Any, truncated: Any, count: int | None
    ) -> tuple[dict[str, Column], Column, Column]:
        size = 1 if count is None else count
        return (
            self._observation(observation, count),
            per_agent("terminated", terminated, size, np.bool_),
            per_agent("truncated", truncated, size, np.bool_),
        )

    def _act(self, slots: Places, outputs: Mapping[str, Column]) -> Places:
        """Returns where the steps lie. `slots` is updated for agents that move to a new chunk."""
        chunks = self._chunks
        # A full chunk closes only now, since until now its last action could earn more.
        if np.count_nonzero(full := chunks.filled[slots] == chunks.length + chunks.ahead):
            slots[full] = self._go_on(slots[full], chunks.length)
        places = chunks.current(slots)
        chunks.buffers.write(outputs, places)
        return places

    def _go_on(self, slots: Places, rows: Any) -> Places:
        new = self._chunks.cut(slots, rows)
        self._slot_of[self._chunks.handle[new] & _SEAT_MASK] = new
        if not self._keep:
            self._chunks.release(slots)
        return new

    def _observe(
        self, slots: Places, places: Places, columns: Columns, terminated: Column, truncated: Column
    ) -> None:
        chunks = self._chunks
        chunks.buffers.write(columns, places + chunks.buffers.places(0, 1))
        chunks.filled[slots] += 1
        self.steps += len(slots)
        if len(done := (terminated | truncated).nonzero()[0]):
            ended = terminated[done]
            chunks.buffers.write({"terminated": ended, "truncated": ~ended}, places[done])
            self._finish(slots[done], np.where(ended, End.TERMINATED.value, End.TRUNCATED.value))

    def _finish(self, slots: Places, ends: Column) -> None:
        chunks = self._chunks
        for key in chunks.ids(slots):
            del self._handles[key]
        seats = chunks.handle[slots] & _SEAT_MASK
        self._seats.release(seats)
        self._handle_of[seats] = _VACANT
        if self._keep:
            chunks.finish(slots, ends)
        else:
            chunks.release(slots)
