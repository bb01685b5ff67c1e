"""Episodes in memory: flat columns plus offsets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from backtrail.episodes.action_table import ActionTable
from backtrail.episodes.allowed import Allowed, AllowedSets
from backtrail.episodes.hashing import Hashes, unit_interval
from backtrail.episodes.views import gather
from backtrail.spec import LogSpec, OptionError, suggest

Column = NDArray[Any]
Columns = Mapping[str, Column]

_PER_ROW = (
    "features", "action", "reward", "time", "propensity", "allowed", "discount", "elapsed",
    "trainable", "extras", "observed", "outcomes", "weight", "source", "unused",
)  # fmt: skip
_PER_EPISODE = ("ends", "key_hash", "identity", "key", "agent", "is_start")
_PER_AFTER = ("after", "after_allowed")
_WHEN_ABSENT = {
    "trainable": True, "is_start": True, "observed": True, "weight": 1.0, "propensity": np.nan,
}  # fmt: skip


class End(IntEnum):
    """How an episode ends. Only a terminated one is worth zero afterwards."""

    TERMINATED = 0
    TRUNCATED = 1
    OPEN = 2


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Episodes:
    """Decisions in episode order. Episode e is rows `offsets[e]:offsets[e + 1]`, never empty.

    The observation after a row is the next row's, unless the row is listed in `after_rows`: then
    it is the matching entry of `after`. That holds final observations, and logged next
    observations that differ from the next row (gaps). `Feature` and the action classes say what
    their columns hold.
    """

    spec: LogSpec
    """The kinds of the features, and the actions."""
    action_table: ActionTable | None = None
    """A row for each of the spec's labels, in their order."""
    offsets: NDArray[np.int64]
    """Each episode's first row, and then the number of rows."""

    features: Columns
    """A column for each feature, by name."""
    action: Column
    """Positions in `spec.actions.labels`, or numbers of shape (rows, size)."""
    reward: NDArray[np.float64]
    """Finite, net of any cost, and more is better. `sign * reward` is in the user's terms."""
    minimise: bool = False
    """Whether less was better in the log, so that `reward` holds its negative."""
    observed: NDArray[np.bool_] | None = None
    """False where the reward is unknown. It is 0 there."""
    outcomes: Columns = field(default_factory=dict)
    """Further results by name, `cost` among them, as logged. NaN where one is unknown."""
    weight: NDArray[np.float64] | None = None
    """A sampling weight above 0: how many rows like it each row stands for."""
    time: Column | None = None
    """Numbers, or `datetime64[us]` in UTC."""
    propensity: NDArray[np.float64] | None = None
    """The chance, or density, of the action taken. NaN on rows that have none."""
    allowed: Allowed | None = None
    """Shape (rows, labels). With many labels, index it by a block of rows to get a plain mask."""
    discount: Column | None = None
    """A logged factor on gamma, for the step that follows each row."""
    elapsed: Column | None = None
    """The power of gamma for that step, where time between decisions counts."""
    trainable: NDArray[np.bool_] | None = None
    """False for rows that only serve as history or as a next state."""
    extras: Columns = field(default_factory=dict)
    """Columns that are carried along, and are no features."""
    source: NDArray[np.int32] | None = None
    """Each row's file, as a position in `source_names`, if there were several."""
    source_names: tuple[str, ...] = ()
    unused: Columns = field(default_factory=dict)
    """For the audit, columns without a role: floats, times, or hashes of text with 0 for none."""

    ends: NDArray[np.int8]
    """How each episode ends: 0 terminated, 1 truncated, 2 still open."""
    key_hash: Hashes
    """Of the key without the agent, or else of the file and position. Decides splits."""
    identity: Hashes
    """Of key, first time and first row; or else of file content and position."""
    key: Column | None = None
    """Each episode's value in the episode column."""
    agent: Column | None = None
    """Each episode's agent, as text."""
    is_start: NDArray[np.bool_] | None = None
    """False for episodes whose real beginning lies before these rows."""

    after_rows: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """Ascending."""
    after: Columns = field(default_factory=dict)
    """The features that follow each of `after_rows`."""
    after_allowed: Allowed | None = None
    """Where this is unknown, the mask of the row before stands in."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"<Episodes: {len(self):,} episodes, {self.rows:,} rows>"

    @property
    def rows(self) -> int:
        """The number of decisions. `len` gives that of episodes."""
        return int(self.offsets[-1])

    @property
    def sign(self) -> int:
        return -1 if self.minimise else 1

    def as_logged(self, values: Column) -> Column:
        """Rewards, or sums of them, in the user's sign."""
        return 0.0 - values if self.minimise else values

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The number of rows in each episode."""
        return np.diff(self.offsets)

    @property
    def first_rows(self) -> NDArray[np.int64]:
        return self.offsets[:-1]

    @property
    def last_rows(self) -> NDArray[np.int64]:
        return self.offsets[1:] - 1

    @cached_property
    def episode_of_row(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def step(self) -> NDArray[np.int64]:
        """Each row's position in its episode."""
        return np.arange(self.rows) - self.first_rows[self.episode_of_row]

    @cached_property
    def terminated(self) -> NDArray[np.bool_]:
        """True on the last row of each terminated episode."""
        return self._flag(End.TERMINATED)

    @cached_property
    def truncated(self) -> NDArray[np.bool_]:
        """True on the last row of each episode that was cut off."""
        return self._flag(End.TRUNCATED)

    def _flag(self, end: End) -> NDArray[np.bool_]:
        flag = np.zeros(self.rows, bool)
        flag[self.last_rows[self.ends == end]] = True
        return flag

    @cached_property
    def following(self) -> NDArray[np.int64]:
        """Where in `observations` the state after each row is, or -1 if it is unknown."""
        following = np.arange(1, self.rows + 1)
        following[self.last_rows] = -1
        following[self.after_rows] = self.rows + np.arange(len(self.after_rows))
        return following

    @property
    def has_target(self) -> NDArray[np.bool_]:
        """Whether a row has a temporal-difference target: it terminates, or its next state is known."""
        return self.terminated | (self.following >= 0)

    def observations(self) -> dict[str, Column]:
        """Each feature for every row, followed by the entries of `after`."""
        if not len(self.after_rows):
            return dict(self.features)
        return {k: np.concatenate([v, self.after[k]]) for k, v in self.features.items()}

    def observations_allowed(self) -> Allowed | None:
        """The mask for each entry of `observations`."""
        if self.allowed is None:
            return None
        if not len(self.after_rows):
            return self.allowed
        after = self.after_allowed
        after = _pick(self.allowed, self.after_rows) if after is None else after
        return np.concatenate([self.allowed, after])

    def returns(self) -> NDArray[np.float64]:
        """Each episode's plain sum of rewards."""
        return np.add.reduceat(self.reward, self.first_rows) if len(self) else np.zeros(0)

    def view(self, column: str, shift: int | Sequence[int] = 0) -> Column:
        """A feature, `action`, `reward`, an outcome or an extra column at each row plus `shift`.

        Args:
            column: Its name.
            shift: How many steps later, such as -1 for the step before, or several of these.
                Beyond the episode's edge the values are 0.
        """
        known = {**self.outcomes, **self.extras, "action": self.action, "reward": self.reward}
        known |= self.features
        if column not in known:
            raise OptionError(f"There is no column {column!r}. {suggest(column, known, 'columns')}")
        values, following = known[column], None
        if column in self.features:
            following = self.following
            values = np.concatenate([values, self.after[column]]) if self.after else values
        first, last = self.first_rows[self.episode_of_row], self.last_rows[self.episode_of_row]
        shifts = shift if isinstance(shift, int) else tuple(shift)
        return np.asarray(gather(values, shifts, np.arange(self.rows), first, last, following))

    def replace(self, **changes: Any) -> "Episodes":
        """A copy with some columns changed.

        Args:
            **changes: New values by attribute, such as `reward=2 * episodes.reward`.
        """
        return replace(self, **changes)

    def take(self, episodes: Column) -> "Episodes":
        """The episodes at these positions, in that order, or those that a mask marks.

        Args:
            episodes: An array of positions, or one True or False for each episode.
        """
        chosen = np.flatnonzero(episodes) if episodes.dtype == bool else episodes
        lengths = self.lengths[chosen]
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[chosen] - offsets[:-1], lengths)
        following = self.following[rows]
        after_rows = np.flatnonzero(following >= self.rows)
        picked: dict[str, Any] = {}
        for names, index in (
            (_PER_ROW, rows),
            (_PER_EPISODE, chosen),
            (_PER_AFTER, following[after_rows] - self.rows),
        ):
            picked |= {name: _pick(getattr(self, name), index) for name in names}
        return self.replace(offsets=offsets, after_rows=after_rows, **picked)

    def split(self, share: float, seed: int = 0) -> tuple["Episodes", "Episodes"]:
        """About `share` of the episodes, and the rest. Only an episode's key and the seed decide.

        Args:
            share: The share that goes to the first part, in 0..1.
            seed: Another seed gives another split.
        """
        if not 0 <= share <= 1:
            raise OptionError(f"The share to split off must lie in 0..1, not {share}.")
        first = unit_interval(self.key_hash, seed) < share
        return self.take(first), self.take(~first)


class EpisodeSource(Protocol):
    """Episodes in blocks that share one spec, and need not fit in memory together."""

    @property
    def spec(self) -> LogSpec: ...

    @property
    def block_rows(self) -> Sequence[int]:
        """The number of rows in each block."""

    def block(self, index: int) -> Episodes:
        """Read one block, which holds whole episodes."""


def concatenate(parts: Sequence[Episodes]) -> Episodes:
    """Join episodes that share one spec and the same optional columns."""
    if len(parts) == 1:
        return parts[0]
    if len({(part.source_names, *part.unused) for part in parts}) > 1:
        parts = [part.replace(source=None, source_names=(), unused={}) for part in parts]
    starts = np.cumsum([0, *(part.rows for part in parts)])
    placed = list(zip(parts, starts, strict=False))
    if len({part.minimise for part in parts}) > 1:
        raise OptionError("Episodes whose reward is minimised cannot be joined with others.")
    joined = {name: _join(parts, name) for name in _PER_ROW + _PER_EPISODE}
    if with_after := [part for part in parts if len(part.after_rows)]:
        joined |= {name: _join(with_after, name) for name in _PER_AFTER}
    return parts[0].replace(
        offsets=np.concatenate([*(part.first_rows + start for part, start in placed), starts[-1:]]),
        after_rows=np.concatenate([part.after_rows + start for part, start in placed]),
        **joined,
    )


def _pick(value: Any, index: Column) -> Any:
    if isinstance(value, Mapping):
        return {name: column[index] for name, column in value.items()}
    if isinstance(value, AllowedSets):
        return value.take(index)
    return None if value is None else value[index]


def _join(parts: Sequence[Episodes], name: str) -> Any:
    values = [getattr(part, name) for part in parts]
    if all(value is None for value in values):
        return None
    if isinstance(values[0], Mapping):
        return {key: np.concatenate([value[key] for value in values]) for key in values[0]}
    for place, part in enumerate(parts):
        if values[place] is None and name in _WHEN_ABSENT:
            size = part.rows if name in _PER_ROW else len(part)
            values[place] = np.full(size, _WHEN_ABSENT[name])
    return np.concatenate(values)
