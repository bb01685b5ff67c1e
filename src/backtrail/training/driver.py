"""Python's share of training: it feeds the compiled loop, and wakes to report and checkpoint."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from backtrail.episodes import Episodes
from backtrail.replay.stream import prefetched
from backtrail.replay.table import Table
from backtrail.spec import RunError, parse_duration
from backtrail.training.checkpoints import CHECKPOINT
from backtrail.training.data import TrainingData
from backtrail.training.loop import MOST_UPDATES_PER_CALL, held_out_loss, run_updates
from backtrail.training.monitor import Monitor, Progress
from backtrail.training.run import Run

Callback = Callable[[Progress], Any]
"""Called every `log_every` updates, or as often as its own attribute `every` says."""

_SECONDS_PER_CALL = 0.3
_HELD_OUT_BATCHES = 4


class Driver:
    def __init__(
        self,
        run: Run,
        data: TrainingData,
        slots: int,
        monitor: Monitor,
        workspace: Path | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._run, self._data, self._slots = run, data, slots
        self._monitor, self._workspace = monitor, workspace
        self._callbacks = [(c, getattr(c, "every", run.options.log_every)) for c in callbacks]
        self._programs = {name: setup.program for name, setup in run.setups.items()}
        self._traced = run.processes.replicate({name: p.traced for name, p in run.setups.items()})
        self._tables: dict[str, Table] = {}
        self._held_out: dict[str, tuple[Table, Any]] = {}
        self._sums: Counter[str] = Counter()
        self._summed, self._per_call = 0, 20
        self._saved_at = time.monotonic()
        self._good: Run | None = None

    def train(self) -> None:
        """Run to the last step. After Ctrl-C or an error, the last good state is in the checkpoint."""
        run = self._run
        if run.step >= run.last_step:
            return
        self._prepare_held_out()
        try:
            with closing(self._blocks()) as blocks:
                self._next_block(blocks)
                self._updates(0)  # Compiles, so that this is not timed.
                self._monitor.advance(run.step)
                began, first, stop = time.perf_counter(), run.step, False
                while run.step < run.last_step and not stop:
                    if run.step > first and self._at_block_edge():
                        self._next_block(blocks)
                    stop = self._wake()
                run.updates_per_second = (run.step - first) / (time.perf_counter() - began)
        except BaseException as error:
            # One worker cannot checkpoint alone.
            if (
                self._workspace
                and self._good
                and run.processes.size == 1
                and not isinstance(error, OSError)
            ):
                self._good.checkpoint(self._workspace)
            raise

    def _prepare_held_out(self) -> None:
        episodes = self._data.hold_out(self._run.policy)
        for name, setup in self._run.setups.items():
            if episodes is not None and (table := setup.table(episodes)).valid:
                size = setup.program.items * self._run.processes.devices * _HELD_OUT_BATCHES
                items = (np.arange(size) * int(table.valid) // size).astype(np.int32)
                self._held_out[name] = jax.device_put((table, items))

    def _blocks(self) -> Any:
        run, data = self._run, self._data
        first = run.step // data.updates_per_block if data.updates_per_block else 0

        def tables(episodes: Episodes) -> dict[str, tuple[Table, int]]:
            made = {name: setup.table(episodes, self._slots) for name, setup in run.setups.items()}
            return {
                n: (run.processes.spread([t] * run.processes.own_devices), int(t.valid))
                for n, t in made.items()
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
        run = self._run
        numbers = np.uint32(run.options.seed), np.int32(run.step), np.int32(count)
        learning, sums, finite = run_updates(
            self._programs, self._traced, run.learning, self._tables,
            *run.processes.replicate(numbers), run.processes.mesh,
        )  # fmt: skip
        return learning, run.processes.fetch(sums), bool(run.processes.fetch(finite))

    def _wake(self) -> bool:
        """One call of the loop and whatever is due after it. Says whether a callback asks to stop."""
        run = self._run
        periods = [run.options.log_every, *(every for _, every in self._callbacks)]
        periods += [self._data.updates_per_block] if self._data.updates_per_block else []
        count = min(self._per_call, run.last_step - run.step, *(p - run.step % p for p in periods))
        began = time.perf_counter()
        learning, sums, finite = self._updates(count)
        if not finite:
            raise RunError(self._explain_divergence(count))
        run.learning, run.step = learning, run.step + count
        pace = int(count * _SECONDS_PER_CALL / (time.perf_counter() - began))
        for name, metrics in sums.items():
            self._sums.update(
                {self._label(name, key): float(sum_) for key, sum_ in metrics.items()}
            )
        self._summed += count
        self._monitor.advance(run.step)

        metrics = {name: total / self._summed for name, total in self._sums.items()}
        if run.step % run.options.log_every == 0 or run.step == run.last_step:
            self._report(metrics)
        exact = self._at_block_edge() or not self._data.follows_policy
        if exact:
            self._good = replace(run, learning=dict(learning), curves=list(run.curves))
        due = [callback for callback, every in self._callbacks if run.step % every == 0]
        stop = any([callback(Progress(run.step, metrics, run.policy)) is True for callback in due])  # noqa: C419
        waited = time.monotonic() - self._saved_at >= parse_duration(run.options.checkpoint_every)
        # Clocks differ, and workers must make the same calls, so the first one decides for all.
        pace, save, stop = run.processes.gather((pace, waited and exact, stop))[0]
        self._per_call = min(max(pace, 1), MOST_UPDATES_PER_CALL)
        if save and self._workspace:
            run.checkpoint(self._workspace)
            self._saved_at = time.monotonic()
        return bool(stop)

    def _report(self, metrics: dict[str, float]) -> None:
        run = self._run
        for name, (table, items) in self._held_out.items():
            setup, state = run.setups[name], run.processes.fetch(run.learning[name].state)
            loss = held_out_loss(
                setup.program, setup.traced, state, table, items, np.int32(run.step)
            )
            metrics[self._label(name, "held_out_loss")] = float(loss)
        run.curves.append(
            {"step": run.step} | {name: float(f"{v:.4g}") for name, v in metrics.items()}
        )
        self._monitor.report(run.step, metrics)
        self._sums, self._summed = Counter(), 0

    def _label(self, policy: str, metric: str) -> str:
        return metric if len(self._programs) == 1 else f"{policy}/{metric}"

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
