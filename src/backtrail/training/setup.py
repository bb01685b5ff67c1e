"""One policy of a run: its agents, coding, model and first weights, fresh or continued."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backtrail.algorithms import Task
from backtrail.coding import Coding
from backtrail.episodes import Column, Episodes, with_actions
from backtrail.models import Actor, EncoderConfig
from backtrail.policy import Policy
from backtrail.replay.groups import Group
from backtrail.replay.table import Layout, Table, build_table
from backtrail.spec import (
    LogError,
    OptionError,
    TrainOptions,
)
from backtrail.training.continuing import Blueprint, continued
from backtrail.training.loop import Program
from backtrail.training.settings import Settings, make_task
from backtrail.training.statistics import LogStatistics

_FEWEST_SEQUENCES = 8


@dataclass(frozen=True)
class PolicySetup:
    group: Group
    coding: Coding
    task: Task
    settings: Settings
    program: Program
    traced: Mapping[str, Column]
    state: Any
    average: Actor
    gamma: float
    n_step: int | None
    values: tuple[float, float]

    @property
    def blueprint(self) -> Blueprint:
        task, name = self.task, self.settings.algorithm.name
        return Blueprint(
            algorithm=name,
            encoder=task.encoder,
            layers=task.layers,
            shared=task.shared,
            value_spread=task.value_spread,
            born=self.program.born,
        )

    def table(self, episodes: Episodes, slots: int = 0) -> Table:
        own = with_actions(self.group.select(episodes), self.coding.actions)
        layout, capacity = self.program.layout, self.settings.sampler.capacity
        if missing := [name for name in layout.extras if name not in own.extras]:
            raise LogError(
                f"{self.settings.algorithm.name} needs the column {missing[0]!r}. Carry it along "
                "as an extra, or make it in a transform."
            )
        return build_table(
            own, self.coding, layout, self.gamma, self.n_step, capacity, slots, self.values
        )


def set_up(
    name: str,
    group: Group,
    log: LogStatistics,
    options: TrainOptions,
    settings: Settings,
    encoder: EncoderConfig | None,
    start: Policy | None,
    devices: int,
) -> PolicySetup:
    algorithm = settings.algorithm
    if algorithm.bootstraps and not log.targets:
        raise LogError(
            f"{algorithm.name} has nothing to learn from: no row ends its episode or has a next "
            "state. Check --episode and --ends, or clone the log with --algorithm bc."
        )
    if start is None:
        coding = log.columns.coding(group.spec)
        if settings.common.reward_scale:
            coding = coding.replace(reward_scale=settings.common.reward_scale)
        task = make_task(coding, options, settings, encoder, log.rows)
        task = replace(task, value_spread=log.value_spread(coding.reward_scale))
        state = algorithm.init(task, options.seed)
        average, born = algorithm.actor(state), 0
    else:
        coding, task, state, average, born = continued(name, group, log, options, settings, start)

    layout, items = _layout(task, log, options, settings)
    blank, traced = algorithm.split_traced()
    program = Program(
        blank, settings.sampler, layout, -(-items // devices), settings.common.averaging, born
    )
    arrays = {key: np.asarray(value, np.float32) for key, value in traced.items()}
    n_step = None if algorithm.whole_returns else options.n_step
    return PolicySetup(
        group,
        coding,
        task,
        settings,
        program,
        arrays,
        state,
        average,
        options.gamma,
        n_step,
        log.values,
    )


def _layout(
    task: Task, log: LogStatistics, options: TrainOptions, settings: Settings
) -> tuple[Layout, int]:
    """The layout, and how many items make a batch."""
    algorithm, views = settings.algorithm, tuple(task.encoder.views.items())
    if any(view.after for _, view in views):
        raise OptionError("An encoder cannot view later rows, since acting has not seen them.")
    layout = Layout(views, algorithm.bootstraps and log.has_future, extras=algorithm.extras)
    if not task.encoder.recurrent:
        return layout, options.batch_size
    length, burn_in = min(log.longest, options.sequence_length), 0
    if length < log.longest:
        burn_in = length // 4 if settings.common.burn_in is None else settings.common.burn_in
        if burn_in >= length:
            raise OptionError(f"burn_in must be below the sequence length, which is {length}.")
    sequences = math.ceil(options.batch_size / min(log.mean_length, length))
    return replace(layout, sequence=length, burn_in=burn_in), max(sequences, _FEWEST_SEQUENCES)
