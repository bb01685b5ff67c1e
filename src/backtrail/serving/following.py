"""What a server answers from, as it changes: a project's live policy, and an action table's file."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from backtrail.episodes import ActionTable
from backtrail.pipeline.config import action_table_of
from backtrail.pipeline.live import is_project, live_policy
from backtrail.pipeline.user_code import import_for_loading
from backtrail.policy import Policy, as_policy, is_baseline
from backtrail.policy.action_tables import read_table_for
from backtrail.policy.policy_like import with_actions_on_offer
from backtrail.serving.offers import Offer
from backtrail.serving.options import ServeOptions
from backtrail.serving.served import Served
from backtrail.spec import BacktrailError, LogError, PolicyError, ReadOptions
from backtrail.storage import Location

Source = Policy | str | os.PathLike[str]


class Following:
    """Its methods read files, so the server calls them in another thread."""

    def __init__(self, source: Source, options: ServeOptions) -> None:
        self._source, self._options = source, options
        is_folder = not isinstance(source, Policy) and is_project(source)
        self.project = Path(source) if is_folder else None  # type: ignore[arg-type]
        self.live: Path | None = None
        self.table_file: str | None = None
        self._read: tuple[Any, ...] | None = None
        """The state of the table's file when it was last read, and `_seen` at the last look."""
        self._seen: tuple[Any, ...] | None = None
        self._failure: Exception | None = None

    def first(self) -> Served:
        source, options = self._source, self._options
        if self.project is not None:
            import_for_loading(self.project)
            if (live := live_policy(self.project)) is None:
                raise PolicyError(
                    f"{source} has no live policy yet. One goes live when `backtrail run` or "
                    "`backtrail promote` promotes it."
                )
            source = self.live = live
        self._read = self._seen = self._state()
        actions = ReadOptions(actions=options.actions, action_bounds=options.action_bounds)
        if is_baseline(source):
            actions = actions.replace(action_table=self.table_file)
        served = Served(with_actions_on_offer(source, actions), options)
        served.offer = served.prepare(self._table_for(served))
        return served

    def promoted(self, earlier: Served) -> tuple[Path, Served] | None:
        """The project's live policy, if that is another now."""
        if self.project is None:
            return None
        if (live := live_policy(self.project)) is None:
            raise PolicyError("the project has no live policy any more")
        if live == self.live:
            return None
        served, table = Served(as_policy(live), self._options), None
        if self.table_file is not None:
            # The file may be half written, and a rollback must not wait for it.
            table, self._read = earlier.offer.table, None
            with suppress(BacktrailError):
                served.offer = served.prepare(table)
                return live, served
        served.offer = served.prepare(self._table_for(served))
        return live, served

    def newer_table(self, served: Served) -> Offer | None:
        """The file's actions, once it has changed and then stood still between two looks."""
        earlier, self._seen = self._seen, self._state()
        if self._seen == earlier != self._read:
            self._read, self._failure = self._seen, None
            try:
                offer = served.prepare(self._table_for(served))
                return offer if self._state() == self._read else None
            except Exception as error:
                self._failure = error
                if not isinstance(error, LogError):  # Its storage may only be out of reach for now.
                    self._read = None
        if self._failure is not None:
            raise self._failure.with_traceback(None)
        return None

    def _state(self) -> tuple[Any, ...]:
        file = self._options.action_table
        self.table_file = action_table_of(self.project) if self.project and not file else file
        if self.table_file is None:
            return ()
        found = Location(self.table_file).info()
        return self.table_file, found.mtime_ns, found.size

    def _table_for(self, served: Served) -> ActionTable | None:
        return read_table_for(served.policy.agents, self.table_file) if self.table_file else None
