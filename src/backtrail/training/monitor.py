"""Progress on the terminal, and metrics for TensorBoard."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from backtrail.policy import Policy

_SECONDS_BETWEEN_LINES = 5
EVENTS = "tensorboard"


@dataclass(frozen=True)
class Progress:
    """What a callback is given. It may return True to end the run, or a dict of metrics to log."""

    step: int
    """Counted over this run and those that it continues."""
    metrics: Mapping[str, float]
    """Means since the last report."""
    policy: Callable[[], Policy] = field(repr=False)
    """Makes the policy as it is now. Training can continue from it."""


Callback = Callable[[Progress], Any]
"""Called every `log_every` updates, or as often as its own attribute `every` says."""


def asks_to_stop(answer: Any) -> bool:
    """True, or its like from NumPy, JAX or PyTorch. Other truthy answers may be accidents."""
    return (answer.item() if getattr(answer, "shape", None) == () else answer) is True


def own_metrics(answer: Any) -> dict[str, float]:
    """The numbers in a callback's answer, if that is a dict."""
    named = answer.items() if isinstance(answer, Mapping) else ()
    return {
        str(name): float(value)
        for name, value in named
        if name != "step" and (isinstance(value, Real) or getattr(value, "shape", None) == ())
    }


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

    def report(self, step: int, metrics: Mapping[str, float], last: bool = False) -> None:
        """`last` says that the run ends here, though more updates were planned."""
        losses = ", ".join(
            f"{name.replace('_', ' ')} {value:.4g}"
            for name, value in metrics.items()
            if name.rpartition("/")[2] in ("loss", "held_out_loss", "env_return")
        )
        now = time.monotonic()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], losses=losses)
        elif last or step == self._last or now - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = now
            left = (now - self._began) * (self._last - step) / max(step - (self._began_at or 0), 1)
            done = f"{step - self._first:,}/{self._last - self._first:,}"
            ending = "stopped early" if last else f"{left:.0f} s left"
            self.say(f"{self._title}: {done} updates, {losses}, {ending}")

    def write_events(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._workspace is None:
            return
        if self._events is None:
            from tensorboardX import SummaryWriter

            # After a kill, steps past the checkpoint are run again, and their first events dropped.
            folder, suffix = self._workspace / EVENTS, f".{step:012d}"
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
