"""Python's share of training: it feeds the compiled loop, and wakes to report and checkpoint."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.episodes import Episodes
from backtrail.replay.stream import prefetched
from backtrail.replay.table import Table
from backtrail.spec import RunError, parse_duration
from backtrail.training.checkpoints import CHECKPOINT
from backtrail.training.data import TrainingData
from backtrail.training.loop import MOST_UPDATES_PER_CALL, StepRange, run_updates
from backtrail.training.monitor import Callback, Monitor, Progress, asks_to_stop, own_metrics
from backtrail.training.run import Run
from backtrail.training.selection import Validation

_SECONDS_PER_CALL = 0.3


class Driver:
    def __init__(
        self,
        run: Run,
        data: TrainingData,
        monitor: Monitor,
        workspace: Path | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._run, self._data, self._monitor, self._workspace = run, data, monitor, workspace
        self._callbacks = [(c, getattr(c, "every", run.options.log_every)) for c in callbacks]
        self._programs = {name: setup.program for name, setup in run.setups.items()}
        self._traced = run.processes.replicate({n: s.traced for n, s in run.setups.items()})
        self._validation = Validation(run, data)
        self._tables: dict[str, Table] = {}
        self._sums: Counter[str] = Counter()
        self._summed, self._per_call = 0, 20
        self._saved_at = time.monotonic()
        self._good: Run | None = None

    def train(self) -> None:
        """Run to the last step. After Ctrl-C or an error, the last good state is in the checkpoint."""
        run = self._run
        try:
            with closing(self._blocks()) as blocks:
                self._next_block(blocks)
                # Both compile here, so that this is not timed.
                self._updates(0)
                self._validation.held_out_losses()
                self._monitor.advance(run.step)
                if run.step == run.first_step and run.step in self._validation.checks:
                    self._record(self._validation.check()[0])
                began, first, stop = time.perf_counter(), run.step, False
                while run.step < run.last_step and not stop:
                    if run.step > first and self._at_block_edge():
                        self._next_block(blocks)
                    stop = self._wake()
                run.updates_per_second = (run.step - first) / (time.perf_counter() - began)
        except BaseException as error:
            # One worker cannot checkpoint alone.
            can_write = run.processes.size == 1 and not isinstance(error, OSError)
            if self._workspace and self._good and can_write:
                self._good.checkpoint(self._workspace)
            raise
        if run.step not in self._validation.checks and run.kept:
            self._validation.check()  # A callback ended the run between two checks.

    def _blocks(self) -> Any:
        run, data, processes = self._run, self._data, self._run.processes
        first = run.step // data.updates_per_block if data.updates_per_block else 0
        slots = 0
        if data.streams or processes.size > 1:
            after_rows = sum(setup.log.after_rows for setup in run.setups.values())
            slots = data.max_rows + min(after_rows, data.max_rows)

        def tables(episodes: Episodes) -> dict[str, tuple[Table, int]]:
            made = {name: setup.table(episodes, slots) for name, setup in run.setups.items()}
            return {
                name: (processes.spread([table] * processes.own_devices), int(table.valid))
                for name, table in made.items()
            }

        # A block that depends on the weights cannot be made before they are reached.
        depth = int(data.streams and not data.follows_policy)
        return prefetched(map(tables, data.blocks(first, run.policy)), depth)

    def _at_block_edge(self) -> bool:
        per_block = self._data.updates_per_block
        return per_block is not None and self._run.step % per_block == 0

    def _next_block(self, blocks: Iterator[dict[str, tuple[Table, int]]]) -> None:
        self._tables = {}
        if self._at_block_edge():
            self._run.stored_sampling = {}
        for name, (table, count) in next(blocks).items():
            self._tables[name] = table
            self._run.begin_block(name, table.items.shape[1], count)

    def _updates(self, count: int) -> tuple[Any, Any, bool]:
        run, processes = self._run, self._run.processes
        steps = StepRange(*map(np.int32, (run.step, count, run.first_step, run.last_step)))
        seed, steps = processes.replicate((np.uint32(run.options.seed), steps))
        learning, sums, finite = run_updates(
            self._programs, self._traced, run.learning, self._tables, seed, steps, processes.mesh
        )
        return learning, processes.fetch(sums), bool(processes.fetch(finite))

    def _updates_until_due(self) -> int:
        run, checks = self._run, self._validation.checks
        periods = [run.options.log_every, *(every for _, every in self._callbacks)]
        periods += [self._data.updates_per_block] if self._data.updates_per_block else []
        next_check = [*checks, run.last_step][bisect_right(checks, run.step)]
        return min(next_check - run.step, *(period - run.step % period for period in periods))

    def _wake(self) -> bool:
        """One call of the loop and whatever is due after it. Says whether the run should stop."""
        run, count = self._run, min(self._per_call, self._updates_until_due())
        began = time.perf_counter()
        learning, sums, finite = self._updates(count)
        if not finite:
            raise RunError(self._explain_divergence(count))
        run.learning, run.step = learning, run.step + count
        pace = int(count * _SECONDS_PER_CALL / (time.perf_counter() - began))
        for name, own in sums.items():
            self._sums.update({run.label(name, key): float(total) for key, total in own.items()})
        self._summed += count
        self._monitor.advance(run.step)

        metrics = {name: total / self._summed for name, total in self._sums.items()}
        if run.step in self._validation.checks:
            measured, run.stopped_early = self._validation.check()
            metrics |= measured
            self._record(measured)
        if run.step % run.options.log_every == 0 or run.step == run.last_step or run.stopped_early:
            metrics |= self._validation.held_out_losses()
            self._record(metrics)
            self._monitor.report(run.step, metrics, last=run.stopped_early)
            self._sums, self._summed = Counter(), 0
        exact = self._at_block_edge() or not self._data.follows_policy
        if exact:
            self._good = copy(run)
        stop = self._call_back(metrics)
        waited = time.monotonic() - self._saved_at >= parse_duration(run.options.checkpoint_every)
        # Clocks differ, and workers must make the same calls, so the first one decides for all.
        pace, save, stop, run.stopped_early = run.processes.gather(
            (pace, waited and exact, stop, run.stopped_early)
        )[0]
        self._per_call = min(max(pace, 1), MOST_UPDATES_PER_CALL)
        if save and self._workspace:
            run.checkpoint(self._workspace)
            self._saved_at = time.monotonic()
        return bool(stop or run.stopped_early)

    def _call_back(self, metrics: dict[str, float]) -> bool:
        run = self._run
        progress = Progress(run.step, metrics, partial(run.policy, with_learner=True))
        answers = [call(progress) for call, every in self._callbacks if run.step % every == 0]
        for answer in answers:
            self._record(own_metrics(answer))
        return any(map(asks_to_stop, answers))

    def _record(self, metrics: dict[str, float]) -> None:
        if metrics:
            self._run.record(metrics)
            self._monitor.write_events(self._run.step, metrics)

    def _explain_divergence(self, count: int) -> str:
        run = self._run
        kept = ""
        if self._workspace and (self._good or (self._workspace / CHECKPOINT).exists()):
            kept = f" The last good checkpoint is in {self._workspace}; --resume takes a new learning rate."
        return (
            f"The loss became NaN or infinite between updates {run.step:,} and {run.step + count:,}, "
            "so training has stopped. Try a lower learning rate (--set learning_rate=1e-4), a "
            f"lower --gamma, or a more cautious algorithm.{kept}"
        )
