"""Some episodes, prepared so that a NumPy batch of any of their rows is a few gathers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes, View, gather
from backtrail.replay.observations import ObservationLayout
from backtrail.replay.targets import has_known_target, known_transitions
from backtrail.spec import DiscreteActions, OptionError, suggest

NumpyBatch = dict[str, Any]

KEYS = (
    "obs", "action", "reward", "next_obs", "terminated", "truncated", "n_step", "discount",
    "allowed", "next_allowed", "propensity", "has_target", "weight", "index",
)  # fmt: skip
_SEQUENCE_KEYS = ("lengths", "mask", "first_step")


@dataclass(frozen=True)
class BatchContents:
    """What a batch holds."""

    layout: ObservationLayout
    gamma: float
    n_step: int
    every_row: bool
    views: Mapping[str, View] = field(default_factory=dict)
    sequence_length: int | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        """The names that a view or an extra column cannot have."""
        return KEYS + _SEQUENCE_KEYS if self.sequence_length else KEYS

    def __post_init__(self) -> None:
        for name, view in self.views.items():
            if name in self.keys:
                raise OptionError(f"Batches already have {name!r}. Give the view another name.")
            if not isinstance(view, View):
                raise OptionError(f"views[{name!r}] must be like View('obs', -1), not {view!r}.")


def drawable(episodes: Episodes, contents: BatchContents) -> tuple[Column, Column | None]:
    """The rows that may be drawn; or each sequence's first row, and the sequences' lengths."""
    usable = np.ones(episodes.rows, bool) if contents.every_row else has_known_target(episodes)
    rows = np.flatnonzero(usable if episodes.trainable is None else usable & episodes.trainable)
    if contents.sequence_length is None:
        return rows, None
    begins_run = (episodes.step[rows] == 0) | (np.diff(rows, prepend=-2) > 1)
    run_start = np.maximum.accumulate(np.where(begins_run, rows, 0))
    begins = np.flatnonzero((rows - run_start) % contents.sequence_length == 0)
    return rows[begins], np.diff(begins, append=len(rows))


class Gatherer:
    """`take` gives a batch of some of `rows`, or of the sequences that begin at them."""

    def __init__(self, episodes: Episodes, contents: BatchContents) -> None:
        self.rows, self._lengths = drawable(episodes, contents)
        self._sequence_length = contents.sequence_length
        self._step = episodes.step if contents.sequence_length else None
        self._observations = contents.layout.of(episodes)
        steps = known_transitions(episodes, contents.gamma, contents.n_step)
        discrete = isinstance(episodes.spec.actions, DiscreteActions)
        self._action = episodes.action.astype(np.int64 if discrete else np.float32)
        narrow = {
            "reward": steps.reward.astype(np.float32),
            "discount": steps.discount.astype(np.float32),
            "n_step": steps.n_step.astype(np.int32),
            "terminated": episodes.terminated[steps.last_row],
            "truncated": episodes.truncated[steps.last_row],
        }
        if episodes.propensity is not None:
            narrow["propensity"] = episodes.propensity.astype(np.float32)
        if episodes.weight is not None:
            narrow["weight"] = (episodes.weight / episodes.weight.mean()).astype(np.float32)
        if contents.every_row:
            narrow["has_target"] = steps.has_target
        self._records = _records({"following": steps.following, "action": self._action, **narrow})
        self._allowed = episodes.observations_allowed()
        self._extras = {
            f"logged_{name}" if name in contents.keys else name: column
            for name, column in episodes.extras.items()
        }
        self._views = contents.views
        if self._views:
            self._prepare_views(episodes)

    def _prepare_views(self, episodes: Episodes) -> None:
        # Counted from 1, so that the zero which a view gives outside the episode becomes index -1.
        places = np.arange(1, episodes.rows + len(episodes.after_rows) + 1)
        viewed = {view.column for view in self._views.values()}
        features = episodes.observations() if viewed & episodes.features.keys() else {}
        self._observed = {**features, "obs": places}
        reward = episodes.reward.astype(np.float32)
        self._columns = {**episodes.extras, "action": self._action, "reward": reward}
        known = [*self._columns, "obs", *episodes.features]
        for column in sorted(viewed.difference(known)):
            raise OptionError(f"There is no column {column!r}. {suggest(column, known, 'columns')}")
        self._edges = episodes.offsets, episodes.episode_of_row, episodes.following

    def take(self, rows: Column) -> NumpyBatch:
        if self._lengths is None or self._step is None:
            return self._take_rows(rows)
        lengths = self._lengths[np.searchsorted(self.rows, rows)]
        steps = np.arange(self._sequence_length or 0)
        mask = steps < lengths[:, None]
        batch: NumpyBatch = _padded(self._take_rows((rows[:, None] + steps)[mask]), mask)
        return batch | {"lengths": lengths, "mask": mask, "first_step": self._step[rows]}

    def _take_rows(self, rows: Column) -> NumpyBatch:
        records = self._records.take(rows)
        batch: NumpyBatch = {name: records[name].copy() for name in records.dtype.names or ()}
        following = batch.pop("following")
        batch["obs"] = self._observations.take(rows)
        batch["next_obs"] = self._observations.take(following)
        if self._allowed is not None:
            batch["allowed"] = self._allowed[rows]
            # With no next state everything is allowed, so that a masked maximum stays finite.
            batch["next_allowed"] = self._allowed[following] | (following < 0)[:, None]
        for name, column in self._extras.items():
            batch[name] = column.take(rows, axis=0)
        for name, view in self._views.items():
            batch[name] = self._view(view, rows)
        return batch

    def _view(self, view: View, rows: Column) -> Any:
        offsets, episode_of_row, following = self._edges
        episode = episode_of_row[rows]
        first, last = offsets[episode], offsets[episode + 1] - 1
        if view.column not in self._observed:
            return gather(self._columns[view.column], view.shift, rows, first, last)
        values = gather(self._observed[view.column], view.shift, rows, first, last, following)
        return self._observations.take(values - 1) if view.column == "obs" else values


def _padded(rows: Any, mask: Column) -> Any:
    """Rows laid out where the mask is true, with zeros elsewhere."""
    if isinstance(rows, Mapping):
        return {name: _padded(column, mask) for name, column in rows.items()}
    padded = np.zeros(mask.shape + rows.shape[1:], rows.dtype)
    padded[mask] = rows
    return padded


def reweighted(batch: NumpyBatch, weights: Column) -> NumpyBatch:
    """The batch with a sampler's weight for each row or sequence, times the log's own."""
    weights = weights[:, None] if batch["reward"].ndim > 1 else weights
    return batch | {"weight": weights * batch.get("weight", 1)}


def _records(columns: Mapping[str, Column]) -> Column:
    """Narrow columns side by side, so that a random row costs one cache miss and not one each."""
    fields = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    records = np.empty(len(columns["action"]), np.dtype(fields, align=True))
    for name, column in columns.items():
        records[name] = column
    return records


def join(parts: Sequence[Any]) -> Any:
    """Several batches as one."""
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], Mapping):
        return np.concatenate(parts)
    for part in parts:
        if differing := part.keys() ^ parts[0].keys():
            raise OptionError(
                f"Only some blocks have the column {min(differing)!r}. A transform must give the "
                "same columns every time."
            )
    return {name: join([part[name] for part in parts]) for name in parts[0]}
