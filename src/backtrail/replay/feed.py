"""From a plan of blocks to batches of an exact size, for one policy."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import count, groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from backtrail.episodes import Column, Episodes, concatenate
from backtrail.replay.batch_options import BatchOptions
from backtrail.replay.gathering import BatchContents, Gatherer, NumpyBatch, join
from backtrail.replay.stream import BlockPlan, prefetched
from backtrail.replay.transforms import Transforms
from backtrail.spec import LogError

if TYPE_CHECKING:
    from backtrail.replay.host_sampling import BlockSampler


class LatestPolicy:
    """The policy that transforms see, fetched again once `interval` batches have gone by."""

    def __init__(self, policy: Any, interval: int) -> None:
        fixed = hasattr(policy, "act") or not callable(policy)
        self._fetch = (lambda: policy) if fixed else policy
        self._interval, self._batches, self._due, self._policy = interval, 0, 0, None

    def tick(self) -> None:
        self._batches += 1

    def __call__(self) -> Any:
        if self._batches >= self._due:
            self._policy = self._fetch()
            self._due = (self._batches // self._interval + 1) * self._interval
        return self._policy


class EpochBlocks:
    """A shard's transformed episodes. They are held, or made anew each epoch."""

    def __init__(
        self, plan: BlockPlan, transforms: Transforms, options: BatchOptions, hold: bool
    ) -> None:
        self._plan, self._transforms, self._options, self._hold = plan, transforms, options, hold

    @cached_property
    def _held(self) -> Episodes:
        blocks = map(self._plan.block, range(self._plan.blocks_per_epoch))
        parts = [self._transforms(block) for block in blocks]
        return concatenate([part for part in parts if len(part)] or parts[:1])

    def epochs(
        self, prepare: Callable[[Episodes], Gatherer | None]
    ) -> Generator[tuple[Iterable[Gatherer | None], bool], None, None]:
        """For each block, its prepared parts and whether it ends an epoch."""
        if self._hold:
            prepared = [prepare(self._held)]
            while True:
                yield prepared, True
        blocks = map(self._plan.block, count())
        ends = ((k + 1) % self._plan.blocks_per_epoch == 0 for k in count())
        depth = self._options.prefetch
        if not self._transforms.needs_policy:
            made = ([prepare(self._transforms(block))] for block in blocks)
            with closing(prefetched(made, depth)) as ready:
                yield from zip(ready, ends, strict=False)
        # The policy is the caller's, and changes between batches, so only reading runs ahead.
        with closing(prefetched(blocks, depth)) as read:
            for k, block in enumerate(read):
                parts = (prepare(self._transforms(part)) for part in self._divide(block, k))
                yield parts, next(ends)

    def _divide(self, block: Episodes, k: int) -> Iterator[Episodes]:
        """Random parts that each last about as long as the policy stays fresh."""
        order = np.random.default_rng([self._options.seed, k, 1]).permutation(len(block))
        starts = np.cumsum(block.lengths[order]) - block.lengths[order]
        part = starts // (self._options.refresh_every * self._options.size)
        return map(block.take, np.split(order, np.flatnonzero(np.diff(part)) + 1))


class Feed:
    """Shuffles each block's rows, or lets a sampler draw as many. Leftovers join the next batch."""

    def __init__(
        self,
        blocks: EpochBlocks,
        select: Callable[[Episodes], Episodes],
        contents: BatchContents,
        options: BatchOptions,
        generator: np.random.Generator,
        sampler: "BlockSampler | None",
    ) -> None:
        self._blocks, self._select, self._contents = blocks, select, contents
        self._options, self._generator, self.sampler = options, generator, sampler

    def _prepare(self, episodes: Episodes) -> Gatherer | None:
        chosen = self._select(episodes)
        return Gatherer(chosen, self._contents) if len(chosen) else None

    def batches(self, epochs: int | None) -> Generator[NumpyBatch, None, None]:
        size, drop_last = self._options.size, self._options.drop_last
        waiting: list[tuple[Gatherer, Column]] = []
        lacking, epoch, seen = size, 0, 0
        with closing(self._blocks.epochs(self._prepare)) as blocks:
            for parts, ends_epoch in blocks:
                for gatherer in filter(None, parts):
                    order, start = self._generator.permutation(gatherer.rows), 0
                    seen += len(order)
                    while start + lacking <= len(order):
                        yield self._batch([*waiting, (gatherer, order[start : start + lacking])])
                        if epochs is not None and epoch >= epochs:
                            return
                        waiting, start, lacking = [], start + lacking, size
                    if start < len(order):
                        waiting.append((gatherer, order[start:].copy()))
                        lacking -= len(order) - start
                if ends_epoch:
                    if not seen:
                        raise LogError(no_rows(self._contents))
                    epoch, seen = epoch + 1, 0
                    if epoch == epochs and (drop_last or not waiting):
                        return

    def _batch(self, parts: list[tuple[Gatherer, Column]]) -> NumpyBatch:
        if self.sampler is not None:
            # The shuffled rows only set the pace: a block gives batches in proportion to its size.
            return self.sampler.draw(parts[-1][0])
        if len(parts) == 1:
            return parts[0][0].take(parts[0][1])
        batch: NumpyBatch = join([
            gatherer.take(np.concatenate([rows for _, rows in run]))
            for gatherer, run in groupby(parts, lambda part: part[0])
        ])  # fmt: skip
        return batch


def no_rows(contents: BatchContents) -> str:
    advice = "" if contents.every_row else " Pass rows='all' to draw those with no next state too."
    return f"No rows are left to make batches of, in this shard and after any transforms.{advice}"
