"""Episodes as the compiled loop holds them: coded, with targets worked out, and padded."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from backtrail.coding import Coding
from backtrail.episodes import Column, Episodes, View
from backtrail.episodes.targets import value_range
from backtrail.replay.targets import known_transitions
from backtrail.spec import CompositeActions


@dataclass(frozen=True)
class BatchLayout:
    """What is fixed when the loop is compiled."""

    views: tuple[tuple[str, View], ...]
    bootstraps: bool = True
    """False where no row has a future, or the algorithm ignores it; next states are then skipped."""
    sequence: int | None = None
    """For a model with memory, the rows per sequence."""
    burn_in: int = 0
    extras: tuple[str, ...] = ()


class RowRecord(NamedTuple):
    """A row's narrow values. A table keeps them side by side, so a row costs one cache miss."""

    first: Any
    last: Any
    """The first and the last row of its episode."""
    following: Any
    """The place of the next observation, or -1."""
    window_last: Any
    """The last row whose reward is part of its target."""
    has_target: Any
    trainable: Any
    reward: Any
    discount: Any

    def packed(self) -> Column:
        """One row of 32-bit integers for each; the floats keep their bits."""
        floats = [column.astype(np.float32).view(np.int32) for column in self[-2:]]
        return np.stack([*self[:-2], *floats], axis=1, dtype=np.int32)


class Table(NamedTuple):
    """Arrays longer than their content, so that logs of about one size share a compilation."""

    columns: dict[str, Any]
    extras: dict[str, Any]
    records: Any
    """Each row's `RowRecord`, packed."""
    action: Any
    allowed: Any
    weight: Any
    """Sampling weights over their mean, if the log has any."""
    value_range: Any
    """The least and the greatest value that the rewards can add up to."""
    value_offset: Any
    """What has been taken from every value, in their scaled units."""
    items: Any
    """Rows to sample; or for each sequence its first row, its first row with a loss, and its end."""
    valid: Any
    """How many of the items are real."""

    def at(self, rows: Any) -> RowRecord:
        records = self.records[rows]
        *places, has_target, trainable, reward, discount = (
            records[..., field] for field in range(len(RowRecord._fields))
        )
        floats = reward.view(np.float32), discount.view(np.float32)
        return RowRecord._make([*places, has_target > 0, trainable > 0, *floats])


def build_table(
    episodes: Episodes,
    coding: Coding,
    layout: BatchLayout,
    gamma: float,
    n_step: int | None = 1,
    capacity: int | None = None,
    slots: int = 0,
    values: tuple[float, float] = (0.0, 0.0),
    round_up: bool = True,
) -> Table:
    """The episodes must number actions as the coding does.

    Arrays get at least `slots` entries, and the range of values covers `values`.
    """
    trainable = np.ones(episodes.rows, bool) if episodes.trainable is None else episodes.trainable
    if layout.sequence is None:
        items, stops = np.flatnonzero(trainable), None
    else:
        items = cut_sequences(episodes, layout.sequence, layout.burn_in)
        stops = items[:, 2] - 1
        before = np.concatenate([[0], np.cumsum(trainable)])
        items = items[before[items[:, 2]] > before[items[:, 1]]]
    if capacity is not None and len(items) > capacity:
        rows = items if items.ndim == 1 else items[:, 1]
        age = rows if episodes.time is None else episodes.time[rows]
        items = items[np.sort(np.argsort(age, kind="stable")[-capacity:])]

    windows = known_transitions(episodes, gamma, n_step, stops)
    # Shifting every value by one constant changes no policy, and starts the networks near the truth.
    reward = (windows.reward - coding.value_offset * (1 - windows.discount)) / coding.reward_scale
    low, high = value_range(windows.reward, np.where(windows.has_target, windows.discount, gamma))
    bounds = np.array([min(low, values[0]), max(high, values[1])])
    coded, allowed = coding.encode_episodes(episodes), episodes.observations_allowed()
    slots = max(slots, episodes.rows + len(episodes.after_rows))
    slots = padded_size(slots) if round_up else slots
    weight = episodes.weight
    records = RowRecord(
        first=np.repeat(episodes.first_rows, episodes.lengths),
        last=np.repeat(episodes.last_rows, episodes.lengths),
        following=episodes.following,
        window_last=windows.last_row,
        has_target=windows.has_target,
        trainable=trainable,
        reward=reward,
        discount=windows.discount,
    )

    def padded(column: Column, dtype: Any = None) -> Column:
        result = np.zeros((slots, *column.shape[1:]), dtype or column.dtype)
        result[: len(column)] = column
        return result

    return Table(
        columns={view.column: padded(coded[view.column]) for _, view in layout.views},
        extras={name: padded(episodes.extras[name], np.float32) for name in layout.extras},
        records=padded(records.packed()),
        action=padded(_actions(episodes, coding)),
        allowed=None if allowed is None else padded(np.asarray(allowed)),
        weight=None if weight is None else padded(weight / weight.mean(), np.float32),
        value_range=((bounds - coding.value_offset) / coding.reward_scale).astype(np.float32),
        value_offset=np.float32(coding.value_offset / coding.reward_scale),
        items=padded(items, np.int32),
        valid=np.int32(len(items)),
    )


def _actions(episodes: Episodes, coding: Coding) -> Column:
    """Scaled actions. Those of several parts get their continuous entries first, as the head has them."""
    scaled, actions = coding.scale_actions(episodes.action), coding.actions
    if not isinstance(actions, CompositeActions):
        return scaled
    parts = sorted(
        zip(actions.spaces, actions.slices, strict=True), key=lambda p: p[0].kind == "discrete"
    )
    return np.concatenate([scaled[:, where] for _, where in parts], axis=1)


def padded_size(rows: int) -> int:
    """A power of two for small logs; for large ones, at most an eighth more than is needed."""
    bits = max(int(rows - 1).bit_length(), 13)
    if bits <= 17:
        return 1 << bits
    step = 1 << (bits - 4)
    return -(-rows // step) * step


def cut_sequences(episodes: Episodes, length: int, burn_in: int) -> Column:
    """Whole episodes where they fit. A longer one goes on in pieces that begin with `burn_in` rows."""
    stride = length - burn_in
    pieces = 1 + -(-np.maximum(episodes.lengths - length, 0) // stride)
    episode = np.repeat(np.arange(len(episodes)), pieces)
    piece = np.arange(len(episode)) - (np.cumsum(pieces) - pieces)[episode]
    start = episodes.first_rows[episode] + piece * stride
    stop = np.minimum(start + length, episodes.offsets[episode + 1])
    return np.stack([start, start + np.where(piece > 0, burn_in, 0), stop], axis=1)
