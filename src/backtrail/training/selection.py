"""Which of a run's states becomes its policy: the one with the best rollouts or held-out loss."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from backtrail.episodes import Column
from backtrail.policy import Policy
from backtrail.replay.table import Table
from backtrail.spec import TrainOptions
from backtrail.training.data import TrainingData
from backtrail.training.loop import held_out_loss
from backtrail.training.run import Kept, Run
from backtrail.training.settings import CommonSettings

_ROLLOUTS_PER_RUN = 10
_ROLLOUT_SEED = 2**40
"""Far from the seeds that a user tests with, so that those episodes are new to the choice."""
_BATCHES_PER_CALL, _MOST_CALLS = 4, 8
_PATIENCE = 1000
_RISE = 0.01
"""A loss must have risen by this share to end a run, so that a plateau is waited out."""


class Validation:
    """`checks` are the steps at which `check` is due."""

    def __init__(self, run: Run, data: TrainingData) -> None:
        self._run, self._common = run, next(iter(run.setups.values())).settings.common
        self._held_out: dict[str, tuple[Table, Column]] = {}
        episodes = data.hold_out(self._common.held_out, run.policy)
        for name, setup in run.setups.items():
            if episodes is not None and (table := setup.table(episodes)).valid:
                size = setup.program.items * run.processes.devices * _BATCHES_PER_CALL
                calls = min(
                    math.ceil(table.valid / size), _MOST_CALLS if setup.earliest_stop else 1
                )
                items = np.arange(calls * size) * int(table.valid) // (calls * size)
                self._held_out[name] = jax.device_put(table), items.reshape(calls, size)
        self._earliest = {
            name: earliest
            for name in self._held_out
            if (earliest := run.setups[name].earliest_stop)
        }
        updates, due = run.last_step - run.first_step, set()
        if run.options.env:
            due = {updates * turn // _ROLLOUTS_PER_RUN for turn in range(_ROLLOUTS_PER_RUN + 1)}
        elif self._earliest:
            due = {*_widening(min(self._earliest.values()), updates), updates}
        self.checks = sorted(run.first_step + done for done in due)

    def held_out_losses(self) -> dict[str, float]:
        return {self._run.label(n, "held_out_loss"): self._loss(n) for n in self._held_out}

    def check(self) -> tuple[dict[str, float], bool]:
        """Keep the state if it is the best so far. Gives new metrics, and whether to stop."""
        run = self._run
        if run.options.env:
            policy = run.policy()
            # Workers may see different returns, and must keep the same state.
            played = run.processes.gather(env_return(policy, run.options, self._common))[0]
            for name in run.setups:
                self._offer(name, played if policy.read_options.minimise else -played)
            return {"env_return": played}, False
        done = run.step - run.first_step
        due = [name for name, earliest in self._earliest.items() if done >= earliest]
        finished = [self._offer(name, self._loss(name)) for name in due]
        return {}, len(due) == len(run.setups) and all(finished) and run.step < run.last_step

    def _loss(self, name: str) -> float:
        run, (table, calls) = self._run, self._held_out[name]
        setup, state = run.setups[name], run.processes.fetch(run.learning[name].state)
        losses = [
            held_out_loss(setup.program, setup.traced, state, table, items, np.int32(run.step))
            for items in calls.astype(np.int32)
        ]
        return float(np.mean(losses))

    def _offer(self, name: str, loss: float) -> bool:
        """Says whether further updates look useless."""
        run, best = self._run, self._run.kept.get(name)
        if best is None or loss <= best.loss:
            run.kept = run.kept | {name: Kept(loss, run.step, run.learning[name])}
            return False
        waited = run.step - best.step >= max(_PATIENCE, best.step - run.first_step)
        return waited and loss > best.loss + _RISE * abs(best.loss)


def _widening(first: int, stop: int) -> Iterator[int]:
    """Close together at first, since a small log's noise is fitted within a hundred updates."""
    while first < stop:
        yield first
        first += min(first // 2 + 1, _PATIENCE)


def env_return(
    policy: Policy, options: TrainOptions, common: CommonSettings, fresh: bool = False
) -> float:
    """The mean return in `options.env`. `fresh` episodes are not those that chose checkpoints."""
    from backtrail.rollouts import rollout

    episodes = common.env_episodes
    seed = _ROLLOUT_SEED + fresh * episodes
    return rollout(
        policy, options.env, episodes=episodes, seed=seed, rescale=common.env_rescale, keep=False
    ).mean_return
