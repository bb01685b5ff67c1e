"""Starting a run from an earlier policy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import Field, ValidationError

from backtrail.algorithms import Task
from backtrail.coding import Coding
from backtrail.episodes import Column
from backtrail.models import Actor, Layers, weights_of
from backtrail.models.encoder_registry import AnyEncoder
from backtrail.policy import LearnerState, Policy
from backtrail.policy.network import Network
from backtrail.replay.groups import PolicyAgents
from backtrail.spec import (
    ContinuousActions,
    Frozen,
    OptionError,
    PolicyError,
    TrainOptions,
    check_version,
    warn,
)
from backtrail.training.growth import carry_over, with_actor
from backtrail.training.settings import CommonSettings, Settings, bind, make_task
from backtrail.training.statistics import LogStatistics

LEARNER_VERSION = 2


class Blueprint(Frozen):
    """What a learner's stored arrays are the weights of."""

    algorithm: str
    encoder: AnyEncoder
    layers: Layers
    shared: bool = False
    value_spread: float = 1.0
    born: int = 0
    settings: dict[str, Any] = Field(default_factory=dict)
    """The run's defaults, which a later release or another log might not give again."""


class FirstModel(NamedTuple):
    coding: Coding
    task: Task
    state: Any
    average: Actor
    born: int
    """The step at which the state began."""


def continued(
    name: str,
    group: PolicyAgents,
    log: LogStatistics,
    options: TrainOptions,
    settings: Settings,
    start: Policy,
) -> FirstModel:
    """The earlier model, with its scalers frozen and room for new categories and actions."""
    if name not in start.subpolicies:
        raise PolicyError(
            f"The earlier policy has no part named {name!r}, only {', '.join(start.subpolicies)}. "
            "Give the same --policy-of as it was trained with."
        )
    subpolicy, algorithm = start.subpolicies[name], settings.algorithm
    coding = log.columns.extend(subpolicy.coding, group.spec)
    earlier, leading = blueprint_of(start, name), subpolicy.scorers[0]
    if not isinstance(leading, Network):
        raise PolicyError(
            f"The earlier policy is no network, so {algorithm.name} cannot continue it. Leave out "
            "--from to train afresh, or --algorithm to continue it with its own learner."
        )
    model = earlier or Blueprint(
        algorithm="", encoder=leading.config.encoder, layers=leading.config.head.layers
    )
    task = Task(
        bind(model.encoder, coding), model.layers, coding.actions, model.shared, model.value_spread
    )
    _check_same_shape(task, options, settings, log, coding)
    _warn_of_what_stays(task, coding, group, settings.common)
    state, relu = settings.first_state(task, options.seed), task.layers.activation == "relu"
    actor = algorithm.actor(state)
    if earlier and start.learner and earlier.algorithm == algorithm.name:
        state = carry_over(state, stored_state(start.learner.arrays, f"{name}/state/", state), relu)
        average = carry_over(actor, part_of(start.learner.arrays, f"{name}/average/"), relu)
        return FirstModel(coding, task, state, average, earlier.born)
    warn(
        f"The earlier policy holds no state of {algorithm.name}, so only its acting network is "
        "taken over; critics and optimiser start afresh."
    )
    fresh, trained = weights_of(actor), weights_of(leading.actor)
    average = carry_over(actor, {key: trained.get(key, fresh[key]) for key in fresh}, relu)
    born = start.training.get("global_step", 0)
    return FirstModel(coding, task, with_actor(state, actor, average), average, born)


def blueprint_of(start: Policy, name: str) -> Blueprint | None:
    """None if the policy holds no state of the compiled loop under this name."""
    subpolicy = start.subpolicies.get(name)
    if start.learner is None or subpolicy is None or not isinstance(subpolicy.scorers[0], Network):
        return None
    check_version(start.learner.info.get("version"), LEARNER_VERSION, "The policy's learner state")
    return stored_blueprint(start.learner.info, name)


def stored_blueprint(info: Mapping[str, Any], name: str) -> Blueprint:
    try:
        return Blueprint.model_validate(info["policies"][name])
    except (KeyError, ValidationError) as error:
        raise PolicyError(f"The stored learner state is damaged: {error}") from None


def _check_same_shape(
    task: Task, options: TrainOptions, settings: Settings, log: LogStatistics, coding: Coding
) -> None:
    asked = make_task(coding, options, replace(settings, encoder=task.encoder), log)
    kind = "mlp" if task.encoder.kind == "combiner" else task.encoder.kind
    widths = asked.layers.hidden[-1:] if task.encoder.recurrent else asked.layers.hidden
    for option, differs in {
        "hidden": options.hidden is not None and widths != task.layers.hidden,
        "encoder": "encoder" in options.given() and options.encoder != kind,
        "frames or previous action or reward": asked.encoder.inputs != task.encoder.inputs,
    }.items():
        if differs:
            raise OptionError(
                f"A continued policy keeps its model, so its {option} cannot change. Leave that "
                "option out, or train afresh."
            )


def part_of(arrays: Mapping[str, Column], prefix: str) -> dict[str, Column]:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def stored_state(arrays: Mapping[str, Column], prefix: str, state: Any) -> dict[str, Column]:
    """The arrays under the names that `state` gives them. Version 1 called the actor `player`."""
    wanted = weights_of(state)
    return {
        name if name in wanted else name.replace("player.", "actor.", 1): array
        for name, array in part_of(arrays, prefix).items()
    }


def with_absent_parts(policy: Policy, start: Policy) -> Policy:
    """The networks of agents that these logs lack stay as they were."""
    absent = [name for name in start.subpolicies if name not in policy.subpolicies]
    if not absent or policy.learner is None:
        return policy
    warn(f"These logs have no rows for the part(s) {', '.join(absent)}, which stay as they were.")
    info, arrays = dict(policy.learner.info), dict(policy.learner.arrays)
    if start.learner is not None:
        info["policies"] = start.learner.info["policies"] | info["policies"]
        prefixes = tuple(f"{name}/" for name in absent)
        arrays |= {key: a for key, a in start.learner.arrays.items() if key.startswith(prefixes)}
    return policy.replace(
        subpolicies={**start.subpolicies, **policy.subpolicies},
        policy_of={**start.policy_of, **policy.policy_of},
        learner=LearnerState(info, arrays),
    )


def _warn_of_what_stays(
    task: Task, coding: Coding, group: PolicyAgents, common: CommonSettings
) -> None:
    kept = dict(task.layers) | {"shared": task.shared, "reward_scale": coding.reward_scale}
    kept |= {"embedding": getattr(task.encoder, "embedding", common.embedding)}
    if changed := [key for key, value in common.given().items() if kept.get(key, value) != value]:
        warn(f"A continued policy keeps its {' and '.join(changed)}; train afresh to change that.")
    known = {feature.name for feature in coding.features}
    if new := [feature.name for feature in group.spec.features if feature.name not in known]:
        warn(f"A continued policy keeps its features, so these are not used: {', '.join(new)}.")
    old, met = coding.actions, group.spec.actions
    if isinstance(old, ContinuousActions) and isinstance(met, ContinuousActions):
        for low, high, least, most in zip(old.low, old.high, met.low, met.high, strict=True):
            if max(low - least, most - high) > 0.01 * (high - low):
                warn(
                    f"These logs' actions span {least:g}..{most:g}, but a continued policy keeps its "
                    f"bounds, so they are clipped to {low:g}..{high:g}. To widen the bounds, train "
                    "afresh with --action-bounds."
                )
