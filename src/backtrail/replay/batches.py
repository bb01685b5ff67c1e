"""NumPy batches for a learner of your own."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import count
from typing import Any, Literal, Self

import numpy as np

from backtrail.coding import Coding, coding_of
from backtrail.episodes import Episodes, EpisodeSource, View
from backtrail.replay.batch_options import BatchOptions
from backtrail.replay.feed import EpochBlocks, Feed, LatestPolicy, no_rows
from backtrail.replay.gathering import BatchContents, drawable
from backtrail.replay.groups import DEFAULT, PolicyAgents, find_groups
from backtrail.replay.observations import ObservationLayout
from backtrail.replay.sources import HasLogs, as_source
from backtrail.replay.stream import BlockPlan, check_shard
from backtrail.replay.transforms import Transform, Transforms
from backtrail.spec import LogError, LogSpec, OptionError, warn

_BLOCK_BYTES = 128_000_000


def batches(
    logs: EpisodeSource | Episodes | HasLogs,
    size: int = 256,
    *,
    sequence_length: int | None = None,
    n_step: int = 1,
    gamma: float = 0.99,
    seed: int = 0,
    epochs: int | None = None,
    drop_last: bool = False,
    shard: tuple[int, int] = (0, 1),
    rows: Literal["transitions", "all"] = "transitions",
    observations: Literal["joined", "named", "scaled"] = "joined",
    missing: float | None = None,
    views: Mapping[str, View] | None = None,
    transforms: Sequence[Transform] | Transform = (),
    policy: Any = None,
    refresh_every: int = 100,
    sampler: Any = None,
    policy_of: Mapping[str, str] | None = None,
    block_rows: int | None = None,
    prefetch: int = 1,
    hold: Literal["auto", "nothing", "raw", "transformed"] = "auto",
) -> "Batches":
    """Shuffled NumPy batches for a learner of your own, for ever unless `epochs` is given.

    Each is a dict with `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, `n_step`
    and `discount`, so that a target is `reward + discount * V(next_obs)`. Masks, propensities,
    extra columns and `views` follow where there are any.

    Args:
        logs: What `read` returns, a rollout, or a collector's batch.
        size: The rows, or sequences, in every batch.
        sequence_length: Give zero-padded sequences of this length, with their `lengths`, `mask` and
            `first_step`.
        n_step: The most rewards that are summed into `reward`.
        gamma: The discount for each step.
        seed: Fixes the order.
        epochs: End after every row has come this many times.
        drop_last: Leave out a last batch that is short, instead of filling it from the next epoch.
        shard: `(i, n)` gives part i of n. The parts share no row, and have equally many batches.
        rows: "transitions" leaves out rows whose reward or next state is unknown. "all" keeps them,
            and adds the mask `has_target`.
        observations: "joined" is one array in the log's units, "named" a dict by feature, and
            "scaled" one array as backtrail's own models see it.
        missing: What stands in for a missing number. By default 0, with a warning.
        views: Further columns from other rows of the episode, by name.
        transforms: Functions that filter or change each block of episodes.
        policy: What a transform's `policy` parameter gets, or a function that gives it.
        refresh_every: The batches between calls of that function.
        sampler: "prioritised" or a `Sampler`. It draws with replacement, and adds `weight` and
            `index`.
        policy_of: From agent to policy name. Each result is then a dict of batches by policy.
        block_rows: The rows that are read and shuffled together. By default all, if they are in
            memory, and else about 128 MB.
        prefetch: The blocks that a thread prepares ahead; 0 for no thread.
        hold: What stays in memory: "nothing", "raw" or "transformed" episodes.

    Example:
        ```python
        import backtrail as bt

        logs = bt.read("decisions.csv", episode="user", time="sent_at", action="offer",
        reward="spend")
        for batch in bt.batches(logs, size=256, epochs=1):
            print(batch["obs"].shape, batch["reward"].mean())
        ```
    """
    options = BatchOptions.parse(
        {"size": size, "n_step": n_step, "gamma": gamma, "seed": seed, "epochs": epochs}
        | {"drop_last": drop_last, "rows": rows, "observations": observations, "missing": missing}
        | {"refresh_every": refresh_every, "block_rows": block_rows, "prefetch": prefetch}
        | {"sequence_length": sequence_length}
        | {"hold": hold, "policy_of": {str(k): v for k, v in (policy_of or {}).items()}}
    )
    check_shard(shard)
    return Batches(as_source(logs), options, shard, views or {}, transforms, policy, sampler)


class PolicyBatches(dict[str, Any]):
    """One batch for each policy, by its name."""

    @property
    def steps(self) -> int:
        """The rows of all of them together."""
        return sum(len(batch["reward"]) for batch in self.values())


class Batches(Iterator[dict[str, Any]]):
    """The iterator that `batches` gives. `close`, or leaving its `with`, ends its thread."""

    def __init__(
        self,
        source: EpisodeSource,
        options: BatchOptions,
        shard: tuple[int, int],
        views: Mapping[str, View],
        transforms: Sequence[Transform] | Transform,
        policy: Any,
        sampler: Any,
    ) -> None:
        latest = LatestPolicy(policy, options.refresh_every)
        steps = Transforms(transforms, None if policy is None else latest)
        hold = _what_to_hold(options.hold, source, steps)
        if hold == "raw" and not _in_memory(source):
            source = _Held(source)
        block_rows = options.block_rows or _default_block_rows(source)
        plan = BlockPlan(source, block_rows=block_rows, seed=options.seed, shard=shard)
        blocks = EpochBlocks(plan, steps, options, hold == "transformed")
        groups = find_groups(source, options.policy_of)

        self.specs: dict[str, LogSpec] = {name: group.spec for name, group in groups.items()}
        """By policy name, or under "default": the features in `obs`, and the action labels."""
        self.codings: dict[str, Coding] = {}
        """Likewise, how `observations="scaled"` scales."""
        self._feeds, self._several = {}, bool(options.policy_of)
        for place, (name, group) in enumerate(groups.items()):
            if options.observations == "scaled":
                self.codings[name] = coding_of(group.blocks(source), group.spec, options.gamma)
            layout = ObservationLayout(
                group.spec.features,
                joined=options.observations != "named",
                missing=options.missing,
                coding=self.codings.get(name),
            )
            contents = BatchContents(
                layout,
                options.gamma,
                options.n_step,
                options.rows == "all",
                views,
                options.sequence_length,
            )
            generator = np.random.default_rng([options.seed, shard[0], place, 2])
            drawing = _block_sampler(sampler, options.size, generator)
            self._feeds[name] = Feed(blocks, group.select, contents, options, generator, drawing)

        limit = None
        if options.epochs and (shard[1] > 1 or len(groups) > 1):
            limit = _common_length(source, groups, options, block_rows, shard[1], contents)
        epochs = options.epochs if limit is None else None
        streams = {name: feed.batches(epochs) for name, feed in self._feeds.items()}
        self._batches = _together(streams, limit, latest, self._several)

    def __next__(self) -> dict[str, Any]:
        return next(self._batches)

    def report(self, batch: Mapping[str, Any], losses: Any) -> None:
        """Tell the sampler each row's loss on a batch; with several policies, keyed by name."""
        if not self._several:
            batch, losses = {DEFAULT: batch}, {DEFAULT: losses}
        for name, values in losses.items():
            if (sampler := self._feeds[name].sampler) is None:
                raise OptionError("Only a sampler takes losses. Pass sampler='prioritised'.")
            sampler.report(batch[name]["index"], values)

    def close(self) -> None:
        self._batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _together(
    streams: Mapping[str, Generator[dict[str, Any], None, None]],
    limit: int | None,
    latest: LatestPolicy,
    several: bool,
) -> Generator[dict[str, Any], None, None]:
    with ExitStack() as stack:
        for stream in streams.values():
            stack.enter_context(closing(stream))
        for _, *parts in zip(count() if limit is None else range(limit), *streams.values()):  # noqa: B905
            latest.tick()
            yield PolicyBatches(zip(streams, parts, strict=True)) if several else parts[0]


def _common_length(
    source: EpisodeSource,
    groups: Mapping[str, PolicyAgents],
    options: BatchOptions,
    block_rows: int,
    shards: int,
    contents: BatchContents,
) -> int:
    """The number of batches that every shard and policy gives.

    Rows are counted before transforms, which may not give the same answer in every process.
    """
    counts = np.zeros((shards, len(groups)), np.int64)
    for index in range(shards):
        plan = BlockPlan(source, block_rows=block_rows, seed=0, shard=(index, shards))
        for block in map(plan.block, range(plan.blocks_per_epoch)):
            episode = block.episode_of_row[drawable(block, contents)[0]]
            counts[index] += [group.members(block)[episode].sum() for group in groups.values()]
    if not counts.all():
        raise LogError(no_rows(contents))
    rows = counts * (options.epochs or 1)
    return int(rows.min() // options.size if options.drop_last else -(-rows.max() // options.size))


def _what_to_hold(hold: str, source: EpisodeSource, transforms: Transforms) -> str:
    if hold == "auto":
        return "transformed" if _in_memory(source) and not transforms.needs_policy else "nothing"
    if hold == "transformed" and transforms.needs_policy:
        warn(
            "Transformed data is held in memory, so transforms see the policy only once, with "
            "frozen weights. Use hold='raw' to refresh them."
        )
    return hold


def _default_block_rows(source: EpisodeSource) -> int:
    if _in_memory(source):
        return max(sum(source.block_rows), 1)
    row_bytes = 100 + 8 * sum(feature.size for feature in source.spec.features)
    return max(_BLOCK_BYTES // row_bytes, 2 * max(source.block_rows, default=1))


def _in_memory(source: EpisodeSource) -> bool:
    return bool(getattr(source, "in_memory", False))


def _block_sampler(sampler: Any, size: int, generator: np.random.Generator) -> Any:
    if sampler is None:
        return None
    from backtrail.replay.host_sampling import BlockSampler  # Only this needs JAX.

    return BlockSampler(sampler, size, generator)


class _Held:
    """A source whose blocks stay in memory once they have been read."""

    def __init__(self, source: EpisodeSource) -> None:
        self.spec, self.block_rows, self.block = source.spec, source.block_rows, cache(source.block)
