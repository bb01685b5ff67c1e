"""Logs of any size as an endless series of shuffled blocks of whole episodes."""

import queue
import sys
import threading
from collections.abc import Generator, Iterable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from backtrail.episodes import Column, Episodes, EpisodeSource, concatenate
from backtrail.spec import OptionError

Item = TypeVar("Item")

_PIECES_PER_BLOCK = 16
"""How finely episodes that are already in memory are mixed."""


class _Piece(NamedTuple):
    """Rows `start:stop` of one of the source's blocks."""

    block: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class BlockPlan:
    """Block k is a pure function of the seed and k, so a resumed run sees the same blocks.

    Each epoch deals the shard's pieces into `blocks_per_epoch` blocks. None has more than
    `max_rows` rows, which exceeds `block_rows` only to fit a longer episode.

    Shards own equal numbers of rows, whatever their seeds. An episode that lies across two shards
    is whole in both, and `trainable` marks the rows that each owns.
    """

    def __init__(
        self, source: EpisodeSource, *, block_rows: int, seed: int, shard: tuple[int, int] = (0, 1)
    ) -> None:
        check_shard(shard)
        self._source, self._seed = source, seed
        self._sizes = [int(rows) for rows in source.block_rows]
        self._latest: tuple[int, Episodes] | None = None
        if sum(self._sizes) < shard[1]:
            raise OptionError(
                f"The logs have {sum(self._sizes)} rows, too few for {shard[1]} shard(s)."
            )
        pieces = _shard_of(self._cut(block_rows, shard[1]), *shard)
        sized = sorted(((self._rows_read(p), p) for p in pieces), key=lambda pair: -pair[0])
        self._piece_rows = np.array([rows for rows, _ in sized])
        self._pieces = [piece for _, piece in sized]
        self.blocks_per_epoch = _count_blocks(self._piece_rows, block_rows)
        self.max_rows = int(self._piece_rows[:: self.blocks_per_epoch].sum())
        self._latest = None
        self._dealt: tuple[int, Column] | None = None

    def rows(self, k: int) -> int:
        """The number of rows in block k, without reading it."""
        return int(self._piece_rows[self._members(k)].sum())

    def block(self, k: int) -> Episodes:
        pieces = sorted(self._pieces[member] for member in self._members(k))
        parts = [self._load(piece) for piece in _merged(pieces)]
        self._latest = None
        return concatenate(parts)

    def _members(self, k: int) -> Column:
        """Each block gets one of the largest pieces, one of the next largest, and so on."""
        epoch, place = divmod(k, self.blocks_per_epoch)
        dealt = self._dealt
        if dealt is None or dealt[0] != epoch:
            rounds = -(-len(self._pieces) // self.blocks_per_epoch)
            slots = np.arange(rounds * self.blocks_per_epoch).reshape(rounds, -1)
            generator = np.random.default_rng([self._seed, epoch])
            dealt = self._dealt = epoch, generator.permuted(slots, axis=1)
        members = dealt[1][:, place]
        return np.asarray(members[members < len(self._pieces)])

    def _cut(self, block_rows: int, shards: int) -> list[_Piece]:
        """Cutting a block on disk means reading it once per piece, so that is done only if need be."""
        total = sum(self._sizes)
        cheap = getattr(self._source, "in_memory", len(self._sizes) == 1)
        pieces = []
        for index, rows in enumerate(self._sizes):
            edges = [0, rows]
            if cheap or rows > block_rows:
                step = min(block_rows, total // shards) // _PIECES_PER_BLOCK
                marks = np.arange(0, rows, max(step if cheap else block_rows // 2, 1))
                edges = np.unique([*_edges_around(self._offsets(index), marks), rows]).tolist()
            pieces += [_Piece(index, *span) for span in pairwise(edges) if rows]
        return pieces

    def _read(self, index: int) -> Episodes:
        latest = self._latest
        if latest is None or latest[0] != index:
            latest = self._latest = index, self._source.block(index)
        return latest[1]

    def _offsets(self, index: int) -> Column:
        return self._read(index).offsets

    def _is_whole(self, piece: _Piece) -> bool:
        return piece.rows == self._sizes[piece.block]

    def _rows_read(self, piece: _Piece) -> int:
        if self._is_whole(piece):
            return piece.rows
        offsets = self._offsets(piece.block)
        first, stop = _episodes_of(piece, offsets)
        return int(offsets[stop] - offsets[first])

    def _load(self, piece: _Piece) -> Episodes:
        block = self._read(piece.block)
        if self._is_whole(piece):
            return block
        first, stop = _episodes_of(piece, block.offsets)
        episodes = block.take(np.arange(first, stop))
        if episodes.rows == piece.rows:
            return episodes
        rows = np.arange(block.offsets[first], block.offsets[stop])
        owned = (rows >= piece.start) & (rows < piece.stop)
        trainable = episodes.trainable
        return episodes.replace(trainable=owned if trainable is None else owned & trainable)


def check_shard(shard: Any) -> None:
    whole = isinstance(shard, tuple | list) and all(isinstance(n, int | np.integer) for n in shard)
    if not (whole and len(shard) == 2 and 0 <= shard[0] < shard[1]):
        raise OptionError(f"shard must be (i, n) with 0 <= i < n, such as (0, 2), not {shard!r}.")


def _edges_around(offsets: Column, marks: Column) -> Column:
    """The start of the episode at each mark, and its end too if it runs past the next mark."""
    episode = np.searchsorted(offsets, marks, side="right") - 1
    long = episode[1:][episode[1:] == episode[:-1]]
    return np.concatenate([offsets[episode], offsets[long + 1]])


def _episodes_of(piece: _Piece, offsets: Column) -> tuple[int, int]:
    first = np.searchsorted(offsets, piece.start, side="right") - 1
    return int(first), int(np.searchsorted(offsets, piece.stop))


def _shard_of(pieces: list[_Piece], index: int, count: int) -> list[_Piece]:
    """An equal share of the rows, from all over the logs rather than from one stretch of time."""
    total = sum(piece.rows for piece in pieces)
    low, high = total * index // count, total * (index + 1) // count
    owned, passed = [], 0
    for piece in (piece for turn in range(count) for piece in pieces[turn::count]):
        start, stop = max(low - passed, 0), min(high - passed, piece.rows)
        if start < stop:
            owned.append(_Piece(piece.block, piece.start + start, piece.start + stop))
        passed += piece.rows
    return owned


def _count_blocks(descending: Column, block_rows: int) -> int:
    """The fewest blocks among which the pieces can be dealt without overfilling one."""
    largest = int(descending[0])
    limit = block_rows if largest <= block_rows else largest + block_rows
    count = min(-(-int(descending.sum()) // block_rows), len(descending))
    while descending[::count].sum() > limit:
        count += 1
    return count


def _merged(pieces: list[_Piece]) -> list[_Piece]:
    """Join neighbours, so that a block which is wanted whole is not copied."""
    merged = pieces[:1]
    for piece in pieces[1:]:
        if (merged[-1].block, merged[-1].stop) == (piece.block, piece.start):
            merged[-1] = merged[-1]._replace(stop=piece.stop)
        else:
            merged.append(piece)
    return merged


def prefetched(items: Iterable[Item], depth: int) -> Generator[Item, None, None]:
    """The same items, made on a thread at most `depth` ahead of the one in use.

    An error is raised where its item would have come. Closing the generator ends the thread.
    """
    if depth < 1:
        yield from items
        return
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(depth), threading.Event()

    def produce() -> None:
        try:
            iterator = iter(items)
            while room.acquire() and not closed.is_set():
                ready.put((next(iterator), None))
        except BaseException as error:
            ready.put((None, error))

    def consume() -> Item:
        item, error = ready.get()
        if error is not None:
            raise error
        room.release()
        return item  # type: ignore[no-any-return]

    thread = threading.Thread(target=produce, name="backtrail-prefetch", daemon=True)
    thread.start()
    try:
        # No name holds the item here, so a block is freed as soon as the caller drops it.
        while True:
            yield consume()
    except StopIteration:
        return
    finally:
        closed.set()
        room.release()
        # The garbage collector may close a generator on any thread, or after threads have stopped.
        if thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join()
