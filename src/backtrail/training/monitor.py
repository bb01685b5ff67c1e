"""Progress on the terminal, and metrics for TensorBoard."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backtrail.policy import Policy

_SECONDS_BETWEEN_LINES = 5
EVENTS = "tensorboard"


@dataclass(frozen=True)
class Progress:
    """What a callback is given. One that returns True ends the run, which still gives its policy."""

    step: int
    """Counted over this run and those that it continues."""
    metrics: Mapping[str, float]
    """Means since the last report."""
    policy: Callable[[], Policy] = field(repr=False)
    """Makes the policy as it is now."""


class Monitor:
    def __init__(
        self, title: str, first: int, last: int, show: bool, workspace: Path | None
    ) -> None:
        self._title, self._first, self._last, self._show = title, first, last, show
        self._workspace = workspace
        self._events: Any = None
        self._bar: Any = None
        self._began = self._printed = time.monotonic()
        self._began_at: int | None = None

    def say(self, text: str) -> None:
        if self._show:
            print(text, file=sys.stderr, flush=True)

    def advance(self, step: int) -> None:
        if self._began_at is None:
            self._began, self._began_at = time.monotonic(), step
            if self._show and sys.stderr.isatty():
                self._bar = _start_bar(self._title, step - self._first, self._last - self._first)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step - self._first)

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._workspace is not None:
            self._write_events(self._workspace / EVENTS, step, metrics)
        losses = ", ".join(
            f"{name.replace('_', ' ')} {value:.4g}"
            for name, value in metrics.items()
            if name.rpartition("/")[2] in ("loss", "held_out_loss")
        )
        now = time.monotonic()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], losses=losses)
        elif step == self._last or now - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = now
            left = (now - self._began) * (self._last - step) / max(step - (self._began_at or 0), 1)
            done = f"{step - self._first:,}/{self._last - self._first:,}"
            self.say(f"{self._title}: {done} updates, {losses}, {left:.0f} s left")

    def _write_events(self, folder: Path, step: int, metrics: Mapping[str, float]) -> None:
        if self._events is None:
            from tensorboardX import SummaryWriter

            # After a kill, steps past the checkpoint are run again, and their first events dropped.
            suffix = f".{step:012d}"
            self._events = SummaryWriter(str(folder), purge_step=step, filename_suffix=suffix)
        for name, value in metrics.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        if self._events:
            self._events.close()


def _start_bar(title: str, done: int, total: int) -> Any:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[losses]}", markup=False),
        console=Console(stderr=True),
    )
    bar.add_task(title, total=total, completed=done, losses="")
    bar.start()
    return bar
