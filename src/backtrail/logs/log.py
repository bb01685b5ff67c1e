"""`Logs`: episodes that have been read, in memory or on disk, and how they were read."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from backtrail.episodes import ActionTable, Column, Episodes, concatenate
from backtrail.episodes.windows import windows
from backtrail.logs.blocks import Blocks, Changed, Held, on_side, selected
from backtrail.logs.store import Header, write_store
from backtrail.spec import LogSpec, OptionError, ReadOptions, warn
from backtrail.spec.plain import fact_table
from backtrail.storage import AnyPath, Location, StorageOptions

if TYPE_CHECKING:
    from backtrail.audit import Finding


@dataclass(frozen=True, eq=False, repr=False)
class Logs:
    """Logged decisions as episodes. `backtrail.read` makes them."""

    _blocks: Blocks
    options: ReadOptions
    """The roles that were taken, and the other options on how to read. A policy remembers them."""
    format: str
    """The name of the format that was read, such as `csv`."""
    warnings: list[str] = field(default_factory=list)
    """What reading found doubtful, or left out."""
    unflagged: Literal["terminated", "truncated", "open"] | None = None
    """What a last row without an end flag was taken to be."""
    stated: dict[str, Any] = field(default_factory=dict)
    """The options that are true of these logs alone: stated chances, and `propensity_of`."""

    @classmethod
    def from_episodes(cls, episodes: Episodes, options: ReadOptions | None = None) -> "Logs":
        options = options or ReadOptions.parse({})
        if episodes.minimise:
            options = options.replace(minimise=True)
        return cls(Held(episodes), options, "episodes")

    def __repr__(self) -> str:
        where = "in memory" if self.in_memory else "on disk"
        return (
            f"<Logs: {self.rows:,} rows in {self.episodes:,} episodes, from {self.format}, {where}>"
        )

    def _repr_html_(self) -> str:
        features = ", ".join(f"{feature.name} ({feature.kind})" for feature in self.spec.features)
        facts = {
            "rows": f"{self.rows:,}, from {self.format}",
            "episodes": f"{self.episodes:,}",
            "features": features,
            "actions": f"{self.spec.actions.size}, {self.spec.actions.kind}",
        }
        return fact_table([*facts.items(), *(("warning", text) for text in self.warnings)])

    @property
    def spec(self) -> LogSpec:
        """The kinds of the features, and the actions."""
        return self._blocks.spec

    @property
    def action_table(self) -> ActionTable | None:
        """What describes each action, in the order of `spec.actions.labels`."""
        return self._blocks.action_table

    @property
    def rows(self) -> int:
        """The number of decisions."""
        return sum(self.block_rows)

    @property
    def episodes(self) -> int:
        """The number of episodes. Without an episode key, each row is one."""
        return self._blocks.episodes

    @property
    def agents(self) -> tuple[str, ...]:
        """The names in the agent column, if there is one."""
        return self._blocks.agents

    @property
    def nbytes(self) -> int:
        """About how much memory the episodes take when all are loaded."""
        return self._blocks.nbytes

    @property
    def in_memory(self) -> bool:
        return isinstance(self._blocks, Held)

    @property
    def block_rows(self) -> Sequence[int]:
        """The number of rows in each block."""
        return self._blocks.block_rows

    def block(self, index: int) -> Episodes:
        """One block of whole episodes.

        Args:
            index: Its position in `block_rows`.
        """
        return self._blocks.block(index)

    def blocks(self) -> Iterator[Episodes]:
        """Each block in turn, so that logs on disk need not fit in memory."""
        return map(self.block, range(len(self.block_rows)))

    def load(self) -> Episodes:
        """All episodes, in memory."""
        if isinstance(self._blocks, Held):
            return self._blocks.whole
        if isinstance(self._blocks, Changed) and not self.block_rows:
            return self._blocks.nothing()
        return concatenate(list(self.blocks()))

    def map(self, change: Callable[[Episodes], Episodes]) -> "Logs":
        """These logs with a change applied to them.

        Args:
            change: From episodes to other episodes. Logs on disk are changed block by block each
                time that they are read, so it must always give the same result.
        """
        blocks = Held(change(self.load())) if self.in_memory else Changed(self._blocks, change)
        return replace(self, _blocks=blocks)

    def select(self, choose: Callable[[Episodes], Column]) -> "Logs":
        """The episodes that `choose` marks, as in `logs.select(lambda e: e.returns() > 0)`.

        Args:
            choose: From episodes to one True or False for each of them.
        """
        return self.map(partial(selected, choose))

    def split(self, share: float, seed: int = 0) -> tuple["Logs", "Logs"]:
        """About `share` of the episodes, and the rest. Only an episode's key and the seed decide.

        Args:
            share: The share that goes to the first part, in 0..1.
            seed: Another seed gives another split.
        """
        if not 0 <= share <= 1:
            raise OptionError(f"The share to split off must lie in 0..1, not {share}.")
        first, rest = (self.select(partial(on_side, share, seed, side)) for side in (True, False))
        return first, rest

    def windows(self, n: int) -> dict[str, Any]:
        """Every run of n + 1 timesteps, as arrays of shape (windows, n + 1, ...).

        Args:
            n: The number of transitions in each window.
        """
        return windows(self.load(), n)

    @cached_property
    def findings(self) -> "list[Finding]":
        """What the audit finds suspect in these logs, gravest first."""
        from backtrail.audit import audit

        options = self.options.replace(propensity_of=self.stated.get("propensity_of"))
        return audit(self, options) if self.rows else []

    def summary(self) -> dict[str, Any]:
        """What `backtrail inspect --json` prints."""
        from backtrail.logs.summary import summarise

        return summarise(self)

    def to_arrow(self) -> pa.Table:
        """One row per decision, in episode order."""
        from backtrail.logs.writers import flat

        return flat.to_arrow(self.load(), self.options)

    def header(self) -> Header:
        """What a store of these logs says about itself."""
        return Header(
            id=uuid.uuid4().hex,
            spec=self.spec,
            options=self.options,
            stated=self.stated,
            ends=self.unflagged,
            has_next=self._blocks.has_next,
        )

    def write(
        self,
        path: AnyPath,
        to: str = "store",
        *,
        escape: bool = True,
        storage_options: StorageOptions = None,
        filesystem: Any = None,
    ) -> list[str]:
        """Write a store, or another format. Returns the warnings on what that format cannot hold.

        Args:
            path: A path or URL.
            to: `store`, `csv`, `parquet`, `jsonl`, `xlsx`, `minari` or `rllib`.
            escape: In CSV and xlsx, keep text from running as a formula in a spreadsheet.
            storage_options: Keys and other settings for a URL's file system.
            filesystem: A PyArrow or fsspec file system on which `path` lies.
        """
        location = Location(path, storage_options, filesystem)
        if to == "store":
            write_store(location, self._blocks, self.header())
            return []
        from backtrail.logs.writers import write_logs

        notes = write_logs(self, location, to, escape)
        for note in notes:
            warn(note)
        return notes
