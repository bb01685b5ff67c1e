"""A rollout's progress on standard error: a bar on a terminal, and else a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINE_SECONDS = 5.0


@contextmanager
def progress_of(total: int, unit: str, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number done so far."""
    if shown and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(unit.capitalize(), total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    printed_at = time.monotonic()

    def print_line(done: int) -> None:
        nonlocal printed_at
        if shown and time.monotonic() - printed_at > _LINE_SECONDS:
            printed_at = time.monotonic()
            print(f"{done:,} of {total:,} {unit}", file=sys.stderr, flush=True)

    yield print_line
