import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.replay.stream import BlockPlan, prefetched
from backtrail.spec import OptionError
from tests.builders import make_episodes
from tests.replay.sources import Blocks

lengths = st.lists(st.integers(1, 12), min_size=3, max_size=40)


def owned(block):
    x = block.features["x"]
    return (x if block.trainable is None else x[block.trainable]).tolist()


@given(lengths, st.integers(1, 5), st.integers(1, 60), st.integers(1, 3))
def test_an_epoch_of_all_shards_holds_every_row_once(lengths, parts, block_rows, shards):
    episodes = make_episodes(lengths)
    source, starts = Blocks(episodes, parts), dict(zip(episodes.first_rows, lengths, strict=True))
    for epoch in range(2):
        seen = []
        for index in range(shards):
            plan = BlockPlan(source, block_rows=block_rows, seed=index, shard=(index, shards))
            seen.append([])
            for k in range(epoch * plan.blocks_per_epoch, (epoch + 1) * plan.blocks_per_epoch):
                block = plan.block(k)
                assert 0 < block.rows <= plan.rows(k) <= plan.max_rows
                firsts = block.features["x"][block.first_rows]
                assert [starts[x] for x in firsts] == block.lengths.tolist()
                seen[-1] += owned(block)
        assert sorted(x for shard in seen for x in shard) == list(range(episodes.rows))
        assert np.ptp([len(shard) for shard in seen]) <= 1


def test_a_block_depends_only_on_seed_and_number():
    source = Blocks(make_episodes([2] * 200), 20)

    def block(seed, k):
        return owned(BlockPlan(source, block_rows=100, seed=seed).block(k))

    plan = BlockPlan(source, block_rows=100, seed=1)
    assert [owned(plan.block(k)) for k in range(7)][6] == block(1, 6)
    assert block(1, 6) != block(2, 6)
    assert block(1, 0) != block(1, plan.blocks_per_epoch)


def test_blocks_mix_the_sources_and_read_each_once():
    source = Blocks(make_episodes([2] * 200), 20)
    plan = BlockPlan(source, block_rows=100, seed=0)
    assert (plan.blocks_per_epoch, plan.max_rows, source.reads) == (4, 100, 0)
    blocks = [plan.block(k) for k in range(4)]
    assert source.reads == 20
    assert all(np.ptp(block.features["x"]) > 200 for block in blocks)


def test_one_long_episode_does_not_inflate_other_blocks():
    plan = BlockPlan(
        Blocks(make_episodes([1] * 300 + [500] + [1] * 300), 1), block_rows=100, seed=0
    )
    sizes = sorted(plan.rows(k) for k in range(plan.blocks_per_epoch))
    assert 500 <= sizes[-1] <= 600
    assert sizes[-2] <= 100


@pytest.mark.parametrize("shard", [(2, 2), (-1, 2), (0, 0), 1, (0.5, 2), (0, 9)])
def test_impossible_shards_are_refused(shard):
    with pytest.raises(OptionError, match="shard"):
        BlockPlan(Blocks(make_episodes([2, 2]), 1), block_rows=10, seed=0, shard=shard)


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_prefetching_keeps_order_and_hands_over_errors(depth):
    def items():
        yield from range(5)
        raise KeyError("broken")

    assert list(prefetched(range(5), depth)) == [0, 1, 2, 3, 4]
    stream = prefetched(items(), depth)
    assert [next(stream) for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(KeyError, match="broken"):
        next(stream)


def test_prefetching_stays_within_its_depth_and_ends_its_thread():
    made, third = [], threading.Event()

    def items():
        for number in range(100):
            made.append(number)
            if number == 2:
                third.set()
            yield number

    before = set(threading.enumerate())
    stream = prefetched(items(), 2)
    assert next(stream) == 0
    assert third.wait(30)
    stream.close()
    assert made == [0, 1, 2]
    assert set(threading.enumerate()) <= before
