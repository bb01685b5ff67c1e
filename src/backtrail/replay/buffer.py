"""A replay buffer for a learner of your own, which keeps the newest rows of added episodes."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from backtrail.episodes import Column, Episodes, EpisodeSource, View, with_actions
from backtrail.replay.batch_options import BatchOptions
from backtrail.replay.gathering import BatchContents, Gatherer, NumpyBatch, reweighted
from backtrail.replay.observations import ObservationLayout
from backtrail.replay.sources import HasLogs, as_source
from backtrail.spec import LogError, LogSpec, OptionError

_OPTIONAL = {"propensity": np.nan, "weight": 1}
"""Columns that only some episodes may have, and what stands in for them in the others."""


class ReplayBuffer:
    """Holds the newest rows of added episodes, and draws batches like those of `batches`.

    Each row is stored with its next observation and views, so it outlives its neighbours.

    Args:
        capacity: The most rows that it holds. The oldest go first.
        sampler: "prioritised" or a `Sampler`. By default all rows are equally likely.
        n_step: The most rewards that are summed into `reward`.
        gamma: The discount for each step.
        seed: Fixes the draws.
        rows: "transitions" leaves out rows whose reward or next state is unknown; "all" keeps them.
        missing: What stands in for a missing number. By default 0, with a warning.
        views: Further columns from other rows of the episode, by name.
        spec: The features and action labels. By default, those of the first episodes.

    Example:
        ```python
        import backtrail as bt

        logs = bt.read("decisions.csv", episode="user", time="sent_at", action="offer",
        reward="spend")
        buffer = bt.ReplayBuffer(1000)
        buffer.add(logs)
        print(buffer.sample(32)["obs"].shape)
        ```
    """

    def __init__(
        self,
        capacity: int,
        *,
        sampler: Any = None,
        n_step: int = 1,
        gamma: float = 0.99,
        seed: int = 0,
        rows: Literal["transitions", "all"] = "transitions",
        missing: float | None = None,
        views: Mapping[str, View] | None = None,
        spec: LogSpec | None = None,
    ) -> None:
        self._options = BatchOptions.parse(
            {"capacity": capacity, "n_step": n_step, "gamma": gamma, "seed": seed}
            | {"rows": rows, "missing": missing}
        )
        self.capacity, self.spec, self._views = int(capacity), spec, views or {}
        self._generator = np.random.default_rng(seed)
        self._sampler = None
        if sampler is not None:
            from backtrail.replay.host_sampling import HostSampler  # Only this needs JAX.

            self._sampler = HostSampler(sampler, self._generator)
            self.capacity = min(self.capacity, self._sampler.capacity or self.capacity)
        self._contents: BatchContents | None = None
        self._columns: dict[str, Column] = {}
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, episodes: Episodes | EpisodeSource | HasLogs) -> None:
        """Store more rows.

        Args:
            episodes: Episodes or logs, a rollout, or a collector's batch.
        """
        if not isinstance(episodes, Episodes):
            source = as_source(episodes)
            for block in map(source.block, range(len(source.block_rows))):
                self.add(block)
            return
        gatherer = self._prepare(episodes) if len(episodes) else None
        if gatherer is None or not len(gatherer.rows):
            return
        rows = gatherer.rows[-self.capacity :]
        index = self._added + len(gatherer.rows) - len(rows) + np.arange(len(rows))
        self._store(gatherer.take(rows) | {"index": index}, index % self.capacity)
        self._added += len(gatherer.rows)
        if self._sampler is not None:
            self._sampler.admit(index % self.capacity, self.capacity, len(self))

    def _prepare(self, episodes: Episodes) -> Gatherer:
        spec = self.spec = self.spec or episodes.spec
        shapes = {feature.name: (feature.kind, feature.shape) for feature in episodes.spec.features}
        for feature in spec.features:
            if shapes.get(feature.name) != (feature.kind, feature.shape):
                raise LogError(
                    f"The buffer needs the feature {feature.name!r}, a {feature.kind} of shape "
                    f"{feature.shape}, which these episodes lack."
                )
        if self._contents is None:
            options = self._options
            layout = ObservationLayout(spec.features, missing=options.missing)
            every_row = options.rows == "all"
            self._contents = BatchContents(
                layout, options.gamma, options.n_step, every_row, self._views
            )
        return Gatherer(with_actions(episodes, spec.actions), self._contents)

    def _store(self, batch: NumpyBatch, slots: Column) -> None:
        if not self._columns:
            self._columns = {
                name: np.zeros((self.capacity, *values.shape[1:]), _lasting_type(values))
                for name, values in batch.items()
            }
        held = {(name, column.shape[1:]) for name, column in self._columns.items()}
        given = {(name, values.shape[1:]) for name, values in batch.items()}
        if differing := (held ^ given) - {(name, ()) for name in _OPTIONAL}:
            raise LogError(
                f"These episodes differ from those in the buffer in the column {min(differing)[0]!r}."
            )
        for name, neutral in _OPTIONAL.items():
            if name in batch and name not in self._columns:
                self._columns[name] = np.full(self.capacity, neutral, np.float32)
            elif name in self._columns and name not in batch:
                batch[name] = np.full(len(slots), neutral, np.float32)
        for name, values in batch.items():
            # An extra column may hold whole numbers at first and fractions later.
            wide = np.result_type(self._columns[name], _lasting_type(values))
            self._columns[name] = self._columns[name].astype(wide, copy=False)
            self._columns[name][slots] = values

    def sample(self, size: int = 256) -> NumpyBatch:
        """A batch drawn with replacement, with each row's `weight` and `index`.

        Args:
            size: The number of rows.
        """
        if not len(self):
            raise OptionError("The buffer is empty. Add episodes before sampling.")
        if size < 1:
            raise OptionError(f"size must be at least 1, not {size}.")
        if self._sampler is None:
            slots, weights = self._generator.integers(len(self), size=size), np.ones(size, "f4")
        else:
            slots, weights = self._sampler.sample(len(self), size)
        batch = {name: column.take(slots, axis=0) for name, column in self._columns.items()}
        return reweighted(batch, weights)

    def report(self, batch: Mapping[str, Any], losses: Any) -> None:
        """Tell the sampler each row's loss. Rows evicted since the batch was drawn are ignored.

        Args:
            batch: What `sample` gave.
            losses: One number for each of its rows.
        """
        if self._sampler is None:
            raise OptionError("Only a sampler takes losses. Pass sampler='prioritised'.")
        index = np.asarray(batch["index"])
        self._sampler.observe(index % self.capacity, losses, index >= self._added - self.capacity)


def _lasting_type(values: Column) -> np.dtype[Any]:
    """Text of a fixed width would cut longer text short."""
    return np.dtype(object) if values.dtype.kind in "SU" else values.dtype
