"""Which episodes training holds at each step: all of them, or one shuffled block after another."""

from collections.abc import Iterator, Mapping
from itertools import count

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.episodes.hashing import unit_interval
from backtrail.logs import Logs
from backtrail.logs.memory import memory_budget
from backtrail.replay.groups import PolicyAgents
from backtrail.replay.stream import BlockPlan
from backtrail.replay.transforms import PolicyGetter, Transforms
from backtrail.spec import LogError, TrainOptions, warn
from backtrail.training.best_episodes import best_rows
from backtrail.training.parallel import ProcessGroup
from backtrail.training.settings import CommonSettings
from backtrail.training.statistics import LogStatistics

_COPIES_HELD_WHOLE = 4
"""Raw rows, coded columns, their padded table and the device's copy."""
_COPIES_STREAMED = 16
"""The same for the block in use and the next one, with the pieces that it is joined from."""
_LARGEST_BLOCK = 1_000_000
_PASSES_PER_BLOCK = 2
_HELD_OUT_SEED = 0x4E1D
_MOST_HELD_OUT_ROWS = 10_000


class TrainingData:
    def __init__(
        self,
        logs: Logs,
        options: TrainOptions,
        common: CommonSettings,
        transforms: Transforms,
        processes: ProcessGroup,
    ) -> None:
        self._logs, self._transforms, self._processes = logs, transforms, processes
        budget = memory_budget(options.memory)
        fits = logs.nbytes * _COPIES_HELD_WHOLE <= budget * processes.size
        hold = options.hold
        if hold == "auto":
            whole = fits and not common.block_rows
            hold = "nothing" if not whole else "raw" if transforms.needs_policy else "transformed"
        if hold == "transformed" and transforms.needs_policy:
            warn(
                "Transformed data is held in memory, so transforms see only the first weights. "
                "Use hold='raw' to refresh them."
            )
        if hold == "raw" and not logs.in_memory:
            self._logs = Logs.from_episodes(logs.load(), logs.options)
        self.streams = hold == "nothing" or (hold == "raw" and (bool(transforms) or not fits))
        self.follows_policy = self.streams and transforms.needs_policy

        block_rows = logs.rows
        if self.streams:
            room = budget * logs.rows // (_COPIES_STREAMED * max(logs.nbytes, 1))
            block_rows = common.block_rows or max(min(room, _LARGEST_BLOCK), 1000)
        self._plan = None
        if self.streams or processes.size > 1:
            shard = (processes.rank, processes.size)
            self._plan = BlockPlan(
                self._logs, block_rows=block_rows, seed=options.seed, shard=shard
            )
        self.max_rows = max(processes.gather(self._plan.max_rows if self._plan else logs.rows))
        self.updates_per_block: int | None = None
        if self.streams:
            passes = -(-_PASSES_PER_BLOCK * self.max_rows * processes.size // options.batch_size)
            self.updates_per_block = (
                min(passes, common.refresh_every) if self.follows_policy else passes
            )
        self._held: Episodes | None = None
        self._best_share = common.best_episodes
        self._held_out_below = 0.0

    def statistics(
        self, groups: Mapping[str, PolicyAgents], gamma: float
    ) -> dict[str, LogStatistics]:
        """Transforms that need a policy cannot run yet, so scalers see the logs without them."""
        found: dict[str, list[LogStatistics]] = {name: [] for name in groups}
        for block in self._one_pass():
            for name, group in groups.items():
                if len(own := group.select(block)):
                    found[name].append(LogStatistics.of(own, group.spec, gamma))
        merged = self._processes.gather(
            {name: [sum(s[1:], s[0])] for name, s in found.items() if s}
        )
        statistics = {}
        for name in groups:
            parts = [part for worker in merged for part in worker.get(name, [])]
            if not any(part.trainable for part in parts):
                raise LogError("No rows are left to learn from. Check the logs, and any filters.")
            statistics[name] = sum(parts[1:], parts[0])
        return statistics

    def _one_pass(self) -> Iterator[Episodes]:
        plan, logs = self._plan, self._logs
        if not self.streams:
            self._held = plan.block(0) if plan else logs.load()
            if not self._transforms.needs_policy:
                self._held = self._transforms(self._held)
            return iter([self._held])
        if plan and self._processes.size > 1:
            blocks = map(plan.block, range(plan.blocks_per_epoch))
        else:
            blocks = map(logs.block, range(len(logs.block_rows)))
        return blocks if self._transforms.needs_policy else self._transforms.map(blocks, None)

    def hold_out(self, share: float, policy: PolicyGetter) -> Episodes | None:
        """Set a few episodes aside, if there are enough to spare one. Every worker picks the same."""
        whole = (
            self._held is not None
            and self._processes.size == 1
            and not self._transforms.needs_policy
        )
        first = self._held if whole and self._held is not None else self._logs.block(0)
        share = min(share, _MOST_HELD_OUT_ROWS / self._logs.rows)
        places = unit_interval(first.key_hash, _HELD_OUT_SEED)
        distinct = np.unique(places)
        if len(distinct) < 20 or not share:
            return None
        below = distinct[max(int(len(distinct) * share), 1)]
        chosen = self._best(first).take(places < below)
        if chosen.rows > 4 * max(share, 0.05) * first.rows:
            return None
        self._held_out_below = below
        return chosen if whole else next(iter(self._transforms.map([chosen], policy)))

    def blocks(self, first: int, policy: PolicyGetter) -> Iterator[Episodes]:
        """From block number `first` on; just one if nothing is streamed."""
        if self._plan and self.streams:
            blocks = self._transforms.map(map(self._plan.block, count(first)), policy)
        else:
            assert self._held is not None
            held, self._held = [self._held], None
            blocks = (
                self._transforms.map(held, policy) if self._transforms.needs_policy else iter(held)
            )
        return map(self._without_held_out, map(self._best, blocks))

    def _best(self, episodes: Episodes) -> Episodes:
        if self._best_share == 1 or not len(episodes):
            return episodes
        return _only(episodes, best_rows(episodes, self._best_share))

    def _without_held_out(self, episodes: Episodes) -> Episodes:
        if not self._held_out_below:
            return episodes
        kept = unit_interval(episodes.key_hash, _HELD_OUT_SEED) >= self._held_out_below
        return _only(episodes, np.repeat(kept, episodes.lengths))


def _only(episodes: Episodes, rows: Column) -> Episodes:
    """The other rows still serve as history and as next states."""
    return episodes.replace(
        trainable=rows if episodes.trainable is None else rows & episodes.trainable
    )
