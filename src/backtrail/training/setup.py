"""One policy of a run: its agents, coding, model and first weights, fresh or continued."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backtrail.algorithms import Task
from backtrail.episodes import Column, Episodes, with_actions
from backtrail.policy import Policy
from backtrail.replay.groups import PolicyAgents
from backtrail.replay.table import BatchLayout, Table, build_table
from backtrail.spec import LogError, OptionError, TrainOptions
from backtrail.training.continuing import Blueprint, FirstModel, blueprint_of, continued
from backtrail.training.defaults import (
    default_settings,
    default_updates,
    horizon,
    stopping_settings,
)
from backtrail.training.loop import Program
from backtrail.training.settings import Settings, make_task
from backtrail.training.statistics import LogStatistics

_FEWEST_SEQUENCES = 8
_UPDATES_PER_STEP_OF_HORIZON = 200


@dataclass(frozen=True)
class PolicySetup:
    group: PolicyAgents
    log: LogStatistics
    options: TrainOptions
    settings: Settings
    model: FirstModel
    program: Program
    traced: Mapping[str, Column]

    @property
    def blueprint(self) -> Blueprint:
        task = self.model.task
        return Blueprint(
            algorithm=self.settings.algorithm.name,
            encoder=task.encoder,
            layers=task.layers,
            shared=task.shared,
            value_spread=task.value_spread,
            born=self.model.born,
            settings=self.settings.in_effect(),
        )

    @property
    def updates(self) -> int:
        if self.options.updates is not None:
            return self.options.updates
        recurrent = self.model.task.encoder.recurrent
        usual = default_updates(self.settings.algorithm, self.log, recurrent)
        return usual if recurrent else max(usual, self.settings.defaults.get("updates", 0))

    @property
    def earliest_stop(self) -> int | None:
        """The updates after which held-out loss begins to count, if it does."""
        algorithm = self.settings.algorithm
        if self.options.updates is not None or not self.settings.common.early_stopping:
            return None
        travel = _UPDATES_PER_STEP_OF_HORIZON * (horizon(algorithm, self.log) - 1)
        return (algorithm.earliest_stop or 1) + round(travel)

    def table(self, episodes: Episodes, slots: int = 0, round_up: bool = True) -> Table:
        algorithm, layout, coding = self.settings.algorithm, self.program.layout, self.model.coding
        own = with_actions(self.group.select(episodes), coding.actions)
        if missing := [name for name in layout.extras if name not in own.extras]:
            raise LogError(
                f"{algorithm.name} needs the column {missing[0]!r}. Carry it along as an extra, "
                "or make it in a transform."
            )
        return build_table(
            own,
            coding,
            layout,
            self.options.gamma,
            n_step=None if algorithm.whole_returns else self.options.n_step,
            capacity=self.settings.sampler.capacity,
            slots=slots,
            values=self.log.values,
            round_up=round_up,
        )


def set_up(
    name: str,
    group: PolicyAgents,
    log: LogStatistics,
    options: TrainOptions,
    settings: Settings,
    start: Policy | None,
    resumed: Blueprint | None,
    devices: int,
) -> PolicySetup:
    """`resumed` is that of the checkpoint which this run takes up."""
    if settings.algorithm.bootstraps and not log.targets:
        raise LogError(
            f"{settings.algorithm.name} has nothing to learn from: no row ends its episode or has "
            "a next state. Check --episode and --ends, or clone the log with --algorithm bc."
        )
    earlier = blueprint_of(start, name) if start else None
    settings = settings.with_defaults(
        resumed.settings if resumed else _defaults(settings, group, log, options, earlier)
    )
    if start is None:
        model = _fresh(group, log, options, settings, resumed)
    else:
        model = continued(name, group, log, options, settings, start)
    layout, items = _layout(model.task, log, options, settings)
    blank, traced = settings.algorithm.split_traced()
    program = Program(
        blank,
        settings.optimiser,
        settings.sampler,
        layout,
        items=math.ceil(items / devices),
        averaging=settings.common.averaging,
        born=model.born,
    )
    arrays = {key: np.asarray(value, np.float32) for key, value in traced.items()}
    return PolicySetup(group, log, options, settings, model, program, arrays)


def _defaults(
    settings: Settings,
    group: PolicyAgents,
    log: LogStatistics,
    options: TrainOptions,
    earlier: Blueprint | None,
) -> dict[str, Any]:
    """An algorithm that is continued keeps its settings, whatever the new log's shape."""
    algorithm = settings.algorithm
    defaults = default_settings(algorithm, group.spec, log)
    if earlier and earlier.algorithm == algorithm.name:
        defaults = {**earlier.settings, "updates": defaults.get("updates", 0)}
    return defaults | stopping_settings(algorithm, options, log)


def _fresh(
    group: PolicyAgents,
    log: LogStatistics,
    options: TrainOptions,
    settings: Settings,
    resumed: Blueprint | None,
) -> FirstModel:
    coding = log.columns.coding(group.spec)
    if settings.common.reward_scale:
        coding = coding.replace(reward_scale=settings.common.reward_scale)
    task = make_task(coding, options, settings, log)
    task = replace(task, value_spread=log.value_spread(coding.reward_scale))
    if resumed and resumed.encoder.output_specs == task.encoder.output_specs:
        # An earlier release may have built the same options differently.
        alike = (resumed.encoder.kind, resumed.encoder.inputs) == (
            task.encoder.kind,
            task.encoder.inputs,
        )
        task = replace(task, encoder=resumed.encoder) if alike else task
    state = settings.first_state(task, options.seed)
    return FirstModel(coding, task, state, settings.algorithm.actor(state), born=0)


def _layout(
    task: Task, log: LogStatistics, options: TrainOptions, settings: Settings
) -> tuple[BatchLayout, int]:
    """The layout, and how many items make a batch."""
    algorithm, views = settings.algorithm, tuple(task.encoder.views.items())
    if any(view.after for _, view in views):
        raise OptionError("An encoder cannot view later rows, since acting has not seen them.")
    layout = BatchLayout(views, algorithm.bootstraps and log.has_future, extras=algorithm.extras)
    if not task.encoder.recurrent:
        return layout, options.batch_size
    length, burn_in = min(log.longest, options.sequence_length), 0
    if length < log.longest:
        burn_in = length // 4 if settings.common.burn_in is None else settings.common.burn_in
        if burn_in >= length:
            raise OptionError(f"burn_in must be below the sequence length, which is {length}.")
    sequences = math.ceil(options.batch_size / min(log.mean_length, length))
    return replace(layout, sequence=length, burn_in=burn_in), max(sequences, _FEWEST_SEQUENCES)
