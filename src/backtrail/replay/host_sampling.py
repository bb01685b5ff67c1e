"""The training loop's samplers, driven one batch at a time from Python."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from backtrail.episodes import Column
from backtrail.replay.gathering import Gatherer, NumpyBatch, reweighted
from backtrail.replay.samplers import SAMPLERS, Prioritised, Sampler, check_pure
from backtrail.spec import OptionError, suggest

_ADMITTED_AT_ONCE = 1024


class HostSampler:
    """A sampler and its state. `sampler` is a name, a class or an instance."""

    def __init__(self, sampler: Any, generator: np.random.Generator) -> None:
        if isinstance(sampler, str):
            if sampler not in SAMPLERS:
                hint = suggest(sampler, SAMPLERS, "samplers")
                raise OptionError(f"There is no sampler {sampler!r}. {hint}")
            sampler = SAMPLERS[sampler]
        sampler = sampler() if isinstance(sampler, type) else sampler
        if not isinstance(sampler, Sampler):
            raise OptionError(f"sampler must be a name or a Sampler, not {sampler!r}.")
        check_pure(sampler)
        self.capacity, self._sampler = sampler.capacity, sampler
        self._key = jax.random.key(int(generator.integers(2**31)))
        self._state: Any = None
        self._step = 0

        def sample(state: Any, count: Any, size: int, step: Any, key: Any) -> Any:
            return sampler.sample(state, count, size, step, jax.random.fold_in(key, step))

        def observe(state: Any, items: Any, losses: Any) -> Any:
            return sampler.observe(state, items, losses)

        def admit(state: Any, items: Any) -> Any:
            assert isinstance(sampler, Prioritised)
            return sampler.assign(state, items, jnp.full(len(items), state.largest))

        # Donating the state lets a large tree of priorities change in place.
        self._sample = jax.jit(sample, static_argnums=2, donate_argnums=0)
        self._observe = jax.jit(observe, donate_argnums=0)
        self._admit = jax.jit(admit, donate_argnums=0)

    def restart(self, slots: int, count: int) -> None:
        self._state = jax.tree.map(jnp.array, self._sampler.init(slots, count))

    def admit(self, items: Column, slots: int, count: int) -> None:
        """New rows fill these items. They get the top priority; other samplers start anew."""
        if self._state is None or not isinstance(self._sampler, Prioritised):
            self.restart(slots, count)
            return
        for start in range(0, len(items), _ADMITTED_AT_ONCE):
            some = np.resize(items[start : start + _ADMITTED_AT_ONCE], _ADMITTED_AT_ONCE)
            self._state = self._admit(self._state, some.astype(np.int32))

    def sample(self, count: int, size: int) -> tuple[Column, Column]:
        """Items below `count`, and their weights."""
        self._state, items, weights = self._sample(self._state, count, size, self._step, self._key)
        self._step += 1
        items = np.asarray(items).astype(np.int64)
        if items.shape != (size,) or items.min() < 0 or items.max() >= count:
            raise OptionError(f"The sampler must give {size} items in 0..{count - 1}.")
        return items, np.array(weights, np.float32)

    def observe(self, items: Column, losses: Any, current: Column) -> None:
        """Only `current` items count: the others' rows have left since they were drawn."""
        losses = np.asarray(losses, np.float32)
        if losses.shape != items.shape or not np.isfinite(losses).all():
            raise OptionError(
                f"Report one finite loss for each of the {len(items)} rows; these have shape "
                f"{losses.shape}, and {np.count_nonzero(~np.isfinite(losses))} are not finite."
            )
        if current.any():
            # Repeating entries keeps the shape, and so the compiled function.
            kept = np.resize(np.flatnonzero(current), len(items))
            self._state = self._observe(self._state, items[kept].astype(np.int32), losses[kept])


class BlockSampler:
    """Draws from one block at a time. A batch's `index` counts on from block to block."""

    def __init__(self, sampler: Any, size: int, generator: np.random.Generator) -> None:
        self._sampler, self._size = HostSampler(sampler, generator), size
        self._block: Gatherer | None = None
        self._rows: Column = np.zeros(0, np.int64)
        self._first_index = 0

    def draw(self, block: Gatherer) -> NumpyBatch:
        if block is not self._block:
            self._first_index += len(self._rows)
            self._block, self._rows = block, block.rows[-(self._sampler.capacity or 0) :]
            # Blocks of about one size then share a compiled function.
            self._sampler.restart(1 << (len(self._rows) - 1).bit_length(), len(self._rows))
        items, weights = self._sampler.sample(len(self._rows), self._size)
        index = self._first_index + items
        return reweighted(block.take(self._rows[items]), weights) | {"index": index}

    def report(self, index: Column, losses: Any) -> None:
        items = np.asarray(index) - self._first_index
        self._sampler.observe(items, losses, items >= 0)
