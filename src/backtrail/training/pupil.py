"""One policy of a run: its agents, coding, model and first weights, fresh or continued."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from backtrail.algorithms import Task
from backtrail.coding import Coding
from backtrail.episodes import Column, Episodes, with_actions
from backtrail.models import Actor, EncoderConfig, Layers, weights_of
from backtrail.models.encoder_configs import AnyEncoder
from backtrail.policy import Policy
from backtrail.replay.groups import Group
from backtrail.replay.table import Layout, Table, build_table
from backtrail.spec import (
    Frozen,
    LogError,
    OptionError,
    PolicyError,
    TrainOptions,
    check_version,
    warn,
)
from backtrail.training.growth import carry_over, with_actor
from backtrail.training.loop import Program
from backtrail.training.settings import Settings, bind, make_task
from backtrail.training.survey import Survey

LEARNER_VERSION = 1
_FEWEST_SEQUENCES = 8


class Blueprint(Frozen):
    """What a learner's stored arrays are the weights of."""

    algorithm: str
    encoder: AnyEncoder
    layers: Layers
    shared: bool = False
    value_spread: float = 1.0


@dataclass(frozen=True)
class Pupil:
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


def enrol(
    name: str,
    group: Group,
    survey: Survey,
    options: TrainOptions,
    settings: Settings,
    encoder: EncoderConfig | None,
    start: Policy | None,
    devices: int,
) -> Pupil:
    algorithm = settings.algorithm
    if algorithm.bootstraps and not survey.targets:
        raise LogError(
            f"{algorithm.name} has nothing to learn from: no row ends its episode or has a next "
            "state. Check --episode and --ends, or clone the log with --algorithm bc."
        )
    if start is None:
        coding = survey.statistics.coding(group.spec)
        if settings.common.reward_scale:
            coding = coding.replace(reward_scale=settings.common.reward_scale)
        task = make_task(coding, options, settings, encoder, survey.rows)
        task = replace(task, value_spread=survey.value_spread(coding.reward_scale))
        state = algorithm.init(task, options.seed)
        average = algorithm.actor(state)
    else:
        coding, task, state, average = _continued(name, group, survey, options, settings, start)

    layout, items = _layout(task, survey, options, settings)
    blank, traced = algorithm.split_traced()
    program = Program(
        blank, settings.sampler, layout, -(-items // devices), settings.common.averaging
    )
    arrays = {key: np.asarray(value, np.float32) for key, value in traced.items()}
    n_step = None if algorithm.whole_returns else options.n_step
    return Pupil(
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
        survey.values,
    )


def _layout(
    task: Task, survey: Survey, options: TrainOptions, settings: Settings
) -> tuple[Layout, int]:
    """The layout, and how many items make a batch."""
    algorithm, views = settings.algorithm, tuple(task.encoder.views.items())
    if any(view.after for _, view in views):
        raise OptionError("An encoder cannot view later rows, since acting has not seen them.")
    layout = Layout(views, algorithm.bootstraps and survey.has_future, extras=algorithm.extras)
    if not task.encoder.recurrent:
        return layout, options.batch_size
    length, burn_in = min(survey.longest, options.sequence_length), 0
    if length < survey.longest:
        burn_in = length // 4 if settings.common.burn_in is None else settings.common.burn_in
        if burn_in >= length:
            raise OptionError(f"burn_in must be below the sequence length, which is {length}.")
    sequences = math.ceil(options.batch_size / min(survey.mean_length, length))
    return replace(layout, sequence=length, burn_in=burn_in), max(sequences, _FEWEST_SEQUENCES)


def _continued(
    name: str,
    group: Group,
    survey: Survey,
    options: TrainOptions,
    settings: Settings,
    start: Policy,
) -> tuple[Coding, Task, Any, Actor]:
    """The earlier model, with its scalers frozen and room for new categories and actions."""
    if name not in start.deciders:
        raise PolicyError(
            f"The earlier policy has no part named {name!r}, only {', '.join(start.deciders)}. "
            "Give the same --policy-of as it was trained with."
        )
    decider, algorithm = start.deciders[name], settings.algorithm
    coding = survey.statistics.extend(decider.coding, group.spec)
    if new := [
        f.name for f in group.spec.features if f.name not in {g.name for g in coding.features}
    ]:
        warn(f"A continued policy keeps its features, so these are not used: {', '.join(new)}.")
    earlier, leading = _blueprint(start, name), decider.components[0]
    model = earlier or Blueprint(
        algorithm="",
        encoder=leading.config.encoder,
        layers=leading.config.head.layers,
    )
    task = Task(
        bind(model.encoder, coding), model.layers, coding.actions, model.shared, model.value_spread
    )
    _check_same_shape(task, options, settings, survey.rows, coding)
    state, relu = algorithm.init(task, options.seed), task.layers.activation == "relu"
    actor = algorithm.actor(state)
    if earlier and start.learner and earlier.algorithm == algorithm.name:
        state = carry_over(state, part_of(start.learner.arrays, f"{name}/state/"), relu)
        return (
            coding,
            task,
            state,
            carry_over(actor, part_of(start.learner.arrays, f"{name}/average/"), relu),
        )
    warn(
        f"The earlier policy holds no state of {algorithm.name}, so only its acting network is "
        "taken over; critics and optimiser start afresh."
    )
    fresh, trained = weights_of(actor), weights_of(leading.actor)
    average = carry_over(actor, {key: trained.get(key, fresh[key]) for key in fresh}, relu)
    return coding, task, with_actor(state, actor, average), average


def _blueprint(start: Policy, name: str) -> Blueprint | None:
    if start.learner is None:
        return None
    check_version(start.learner.info.get("version"), LEARNER_VERSION, "The policy's learner state")
    try:
        return Blueprint.model_validate(start.learner.info["policies"][name])
    except (KeyError, ValidationError) as error:
        raise PolicyError(f"The policy's learner state is damaged: {error}") from None


def _check_same_shape(
    task: Task, options: TrainOptions, settings: Settings, rows: int, coding: Coding
) -> None:
    asked, given = (
        make_task(coding, options, settings, task.encoder, rows),
        options.model_fields_set,
    )
    kind = "mlp" if task.encoder.kind == "combiner" else task.encoder.kind
    widths = asked.layers.hidden[-1:] if task.encoder.recurrent else asked.layers.hidden
    for option, differs in {
        "hidden": options.hidden is not None and widths != task.layers.hidden,
        "encoder": "encoder" in given and options.encoder != kind,
        "frames or previous action or reward": asked.encoder.inputs != task.encoder.inputs,
    }.items():
        if differs:
            raise OptionError(
                f"A continued policy keeps its model, so its {option} cannot change. Leave that "
                "option out, or train afresh."
            )


def part_of(arrays: Mapping[str, Column], prefix: str) -> dict[str, Column]:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
