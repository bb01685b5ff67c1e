"""Live steps to finished episodes, a block at a time."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from backtrail.collect.collector import Collector
from backtrail.collect.router import Router
from backtrail.episodes import Column, Columns, Episodes
from backtrail.policy.live import NEW
from backtrail.rollouts.blocks import ALLOWED, block_of, join_blocks
from backtrail.rollouts.copies import Turn
from backtrail.rollouts.environments import Spaces

FILE_ROWS = 100_000
_FILE_BYTES = 1 << 26
# A short run's first files come soon, and a long one does not leave thousands of small ones.
_FIRST_WAIT, _LONGEST_WAIT = 2.0, 60.0


class Recorder:
    """Hands finished episodes to `sink` every `file_rows` steps, or sooner if those take long."""

    def __init__(
        self,
        spaces: Mapping[Any, Spaces],
        sink: Callable[[Episodes], object],
        file_rows: int = FILE_ROWS,
    ) -> None:
        self._of_agent, self._sink = spaces, sink
        distinct = list(dict.fromkeys(spaces.values()))
        self._spaces = {str(number): own for number, own in enumerate(distinct)}
        self._router = Router(
            {name: Collector(chunk_length=32, slots=16) for name in self._spaces},
            {agent: str(distinct.index(own)) for agent, own in spaces.items()},
        )
        row_bytes = max(4 * sum(f.size for f in own.observations.features) for own in distinct)
        self._file_rows = max(1, min(file_rows, _FILE_BYTES // max(row_bytes, 1)))
        self._masked = False
        self._unwritten, self._wait, self._written_at = 0, _FIRST_WAIT, time.monotonic()

    def see(
        self,
        handles: Column,
        episodes: Sequence[int],
        turns: Sequence[Turn],
        columns: Columns,
        masks: Column | None,
        rewards: Column,
    ) -> Column:
        """Take in turns of agents with equal spaces; those with the handle `NEW` begin here."""
        spaces, router = self._of_agent[turns[0].agent], self._router
        seen = {feature.name: columns[feature.name] for feature in spaces.observations.features}
        if (table := spaces.actions.table) is not None:
            self._masked |= masks is not None
            # Until a mask shows up, the column only notes that there was none.
            seen[ALLOWED] = (
                np.zeros((len(turns), len(table)), bool)
                if masks is None
                else spaces.actions.allowed(masks, table)
            )
        new, handles = handles == NEW, handles.copy()
        if new.any():
            rows = np.flatnonzero(new).tolist()
            handles[new] = router.start(
                {name: column[new] for name, column in seen.items()},
                episode=[episodes[row] for row in rows],
                agent=[turns[row].agent for row in rows],
            )
        router.reward(handles, rewards)
        if not new.all():
            flags = np.array([(turn.terminated, turn.truncated) for turn in turns], bool)[~new]
            later = {name: column[~new] for name, column in seen.items()}
            router.observe(handles[~new], later, terminated=flags[:, 0], truncated=flags[:, 1])
            self._unwritten += len(flags)
            if flags.any() and self._is_due():
                self.flush()
        return handles

    def act(self, handles: Sequence[int], entries: Column, propensity: Column) -> None:
        self._router.act(handles, entries, propensity=propensity)

    def leave(self, handles: Sequence[int]) -> None:
        self._router.leave(handles)
        if self._is_due():
            self.flush()

    def flush(self) -> None:
        """Hand over every episode that has ended."""
        blocks = []
        for name, collector in self._router.collectors.items():
            if len(finished := collector.finished()):
                blocks.append(block_of(finished, self._spaces[name], self._masked))
        if blocks:
            self._sink(join_blocks(blocks, list(self._spaces.values())))
        self._unwritten, self._written_at = 0, time.monotonic()
        self._wait = min(2 * self._wait, _LONGEST_WAIT)

    def _is_due(self) -> bool:
        return (
            self._unwritten >= self._file_rows or time.monotonic() - self._written_at > self._wait
        )
