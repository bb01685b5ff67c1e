"""Where a log's blocks come from: memory, or another source with a change applied to each block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from backtrail.episodes import ActionTable, Column, Episodes, EpisodeSource
from backtrail.episodes.blocks import block_edges, episode_range, nbytes
from backtrail.episodes.hashing import unit_interval
from backtrail.spec import LogSpec, OptionError


class Blocks(EpisodeSource, Protocol):
    @property
    def action_table(self) -> ActionTable | None: ...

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
        self.whole, self.spec, self.action_table = whole, whole.spec, whole.action_table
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


@dataclass
class _Census:
    spec: LogSpec
    action_table: ActionTable | None
    kept: list[int] = field(default_factory=list)
    block_rows: list[int] = field(default_factory=list)
    episodes: int = 0
    nbytes: int = 0
    agents: tuple[str, ...] = ()
    has_next: bool = False


class Changed:
    """Each block is changed as it is read. What that leaves is counted once, when first asked."""

    def __init__(self, source: Blocks, change: Callable[[Episodes], Episodes]) -> None:
        self._source, self._change = source, change

    @cached_property
    def _census(self) -> _Census:
        census = _Census(self._source.spec, self._source.action_table)
        for index in range(len(self._source.block_rows)):
            if len(block := self._change(self._source.block(index))):
                census.spec, census.action_table = block.spec, block.action_table
                census.kept.append(index)
                census.block_rows.append(block.rows)
                census.episodes += len(block)
                census.nbytes += nbytes(block)
                census.agents = tuple(sorted({*census.agents, *_agents(block)}))
                census.has_next |= bool(len(block.after_rows))
        return census

    def __getattr__(self, name: str) -> Any:
        if name not in _Census.__annotations__:
            raise AttributeError(name)
        return getattr(self._census, name)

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
