"""Where a log's blocks come from: memory, or another source with a change applied to each block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from backtrail.episodes import Column, Episodes, EpisodeSource
from backtrail.episodes.blocks import block_edges, episode_range, nbytes
from backtrail.episodes.hashing import unit_interval
from backtrail.spec import LogSpec, OptionError


class Blocks(EpisodeSource, Protocol):
    @property
    def episodes(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def agents(self) -> tuple[str, ...]: ...

    @property
    def has_next(self) -> bool:
        """Whether any block may have final observations or gaps."""


def _agents(episodes: Episodes) -> tuple[str, ...]:
    return () if episodes.agent is None else tuple(np.unique(episodes.agent).tolist())


class Held:
    """Episodes in memory."""

    def __init__(self, whole: Episodes) -> None:
        self.whole, self.spec = whole, whole.spec
        self.episodes, self.nbytes = len(whole), nbytes(whole)
        self.has_next = bool(len(whole.after_rows))
        self._edges: list[int] = block_edges(whole).tolist()
        self.block_rows: list[int] = np.diff(whole.offsets[self._edges]).tolist()

    @cached_property
    def agents(self) -> tuple[str, ...]:
        return _agents(self.whole)

    def block(self, index: int) -> Episodes:
        index = range(len(self.block_rows))[index]
        return episode_range(self.whole, self._edges[index], self._edges[index + 1])


@dataclass(frozen=True)
class _Census:
    spec: LogSpec
    kept: list[int]
    block_rows: list[int]
    episodes: int
    nbytes: int
    agents: tuple[str, ...]
    has_next: bool


class Changed:
    """Each block is changed as it is read. What that leaves is counted once, when first asked."""

    def __init__(self, source: Blocks, change: Callable[[Episodes], Episodes]) -> None:
        self._source, self._change = source, change

    @cached_property
    def _census(self) -> _Census:
        spec, rows, agents = self._source.spec, {}, set[str]()
        episodes = size = after = 0
        for index in range(len(self._source.block_rows)):
            if len(block := self._change(self._source.block(index))):
                spec, rows[index] = block.spec, block.rows
                episodes, size, after = (
                    episodes + len(block),
                    size + nbytes(block),
                    after + len(block.after_rows),
                )
                agents.update(_agents(block))
        return _Census(
            spec, [*rows], [*rows.values()], episodes, size, (*sorted(agents),), bool(after)
        )

    @property
    def spec(self) -> LogSpec:
        return self._census.spec

    @property
    def block_rows(self) -> Sequence[int]:
        return self._census.block_rows

    @property
    def episodes(self) -> int:
        return self._census.episodes

    @property
    def nbytes(self) -> int:
        return self._census.nbytes

    @property
    def agents(self) -> tuple[str, ...]:
        return self._census.agents

    @property
    def has_next(self) -> bool:
        return self._census.has_next

    def block(self, index: int) -> Episodes:
        return self._change(self._source.block(self._census.kept[index]))

    def nothing(self) -> Episodes:
        """No episodes, with the columns that these would have."""
        source = self._source
        if isinstance(source, Changed) and not source.block_rows:
            return source.nothing()
        return source.block(0).take(np.zeros(0, np.intp))


def selected(choose: Callable[[Episodes], Column], episodes: Episodes) -> Episodes:
    mask = np.asarray(choose(episodes))
    if mask.shape != (len(episodes),) or mask.dtype != bool:
        raise OptionError(
            f"select needs one True or False for each of {len(episodes):,} episodes, but got "
            f"{mask.dtype} values of shape {mask.shape}."
        )
    return episodes if mask.all() else episodes.take(mask)


def on_side(share: float, seed: int, first: bool, episodes: Episodes) -> Column:
    return np.asarray((unit_interval(episodes.key_hash, seed) < share) == first)
