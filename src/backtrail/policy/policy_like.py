"""Whatever can stand for a policy: its path, `uniform`, `always:LABEL`, `column:NAME` or a function."""

import os
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from backtrail.coding import NUMBERS, Coding
from backtrail.coding.raw import RawCoding
from backtrail.episodes import Column, Episodes
from backtrail.logs import read_action_table
from backtrail.policy.baselines import Answers, FixedDistribution, Function
from backtrail.policy.policy import Policy, load
from backtrail.spec import (
    Actions,
    ContinuousActions,
    DiscreteActions,
    Feature,
    LogSpec,
    OptionError,
    ReadOptions,
    spell,
    suggest,
    warn,
)
from backtrail.storage import AnyPath, Location

PolicyLike = Policy | Function | AnyPath


def is_baseline(given: PolicyLike) -> bool:
    """Whether it is a plain rule, which becomes a policy only when the actions are known."""
    if isinstance(given, str):
        return given in ("uniform", "random") or given.startswith(("always:", "column:"))
    return callable(given)


def name_of(given: PolicyLike) -> str:
    """What to call it in a report."""
    if isinstance(given, Policy):
        return "the policy"
    if callable(given):
        name = getattr(given, "__name__", "<lambda>")
        return "the rule" if name == "<lambda>" else name
    return str(given) if is_baseline(given) else Location(given).name


def column_of(given: PolicyLike) -> str | None:
    """The column that it takes its actions from, which a log must be read with."""
    is_column = isinstance(given, str) and given.startswith("column:")
    return _argument(str(given)) if is_column else None


def as_policy(
    given: PolicyLike,
    setting: Episodes | LogSpec | ReadOptions | None = None,
) -> Policy:
    """The policy itself, the one saved at a path, or a plain rule as a policy.

    A plain rule takes its actions from `setting`: a spec, options that declare them, or episodes.
    With episodes, the actions widen to hold whatever the rule answers there. A path is opened with
    the storage options of `setting`, if it is options.
    """
    if isinstance(given, Policy):
        return given
    options = setting if isinstance(setting, ReadOptions) else ReadOptions()
    if not is_baseline(given):
        if not isinstance(given, str | os.PathLike | Location):
            raise OptionError(
                f"A {type(given).__name__} cannot stand for a policy. Give a policy, its path, "
                "'uniform', 'always:LABEL', 'column:NAME' or a function of the feature columns."
            )
        return load(given, storage_options=options.storage_option)
    spec = setting.spec if isinstance(setting, Episodes) else setting
    if not isinstance(spec, LogSpec):
        spec = LogSpec(features=(), actions=_declared(given, options))
    if given in ("uniform", "random"):
        coding, scorer = Coding.unscaled((), spec.actions), FixedDistribution.uniform(spec.actions)
    elif spec.actions.kind == "composite":
        raise OptionError("A rule cannot stand for actions of mixed parts; give a trained policy.")
    elif isinstance(given, str) and given.startswith("always:"):
        coding, scorer = _always(given, spec.actions)
    else:
        return _answering(given, spec, setting).replace(read_options=options)
    return Policy.of(coding, scorer, read_options=options)


def with_actions_on_offer(given: PolicyLike, options: ReadOptions) -> Policy:
    """`as_policy`, choosing among the actions of `options.action_table` if there is one."""
    source: Any = options.action_table
    options = options.replace(action_table=None)
    if source is None:
        return as_policy(given, options)
    if is_baseline(given):
        source = read_action_table(source, next(iter(options.action), None), options=options)
        options = options.replace(actions=source.labels)
    return as_policy(given, options).with_action_table(
        source, storage_options=options.storage_option
    )


def _argument(text: str) -> str:
    if not (argument := text.partition(":")[2]):
        raise OptionError(f"{text!r} needs a name after the colon.")
    return argument


def _declared(given: PolicyLike, options: ReadOptions) -> Actions:
    if options.actions:
        return DiscreteActions(labels=options.actions, declared=True)
    if bounds := options.action_bounds:
        return ContinuousActions(low=bounds[0::2], high=bounds[1::2], declared=True)
    if isinstance(given, str) and given.startswith("always:"):
        return DiscreteActions(labels=(_argument(given),))
    raise OptionError(
        f"{name_of(given)!r} must know the actions. Give them as --actions a,b,c, or their range "
        "as --action-bounds LOW,HIGH."
    )


def _always(text: str, actions: Actions) -> tuple[Coding, FixedDistribution]:
    label = _argument(text)
    answer = np.array([label.split(",")])
    if isinstance(actions, DiscreteActions):
        known = [spell(own) for own in actions.labels]
        if label not in known and label.lower() in {"true", "false"} & set(known):
            label = label.lower()
        if label not in known:
            warn(f"The log never takes the action {label!r}. {suggest(label, known, 'actions')}")
        answer = np.array([label])
    row = {NUMBERS: np.zeros((1, 0))}
    answers = Answers(partial(_constant, answer), actions, text).widened(row)
    outputs, nothing = answers.step(row, {}, None)[0], np.zeros((1, 0))
    arrays = (outputs.get(name, nothing)[0] for name in ("scores", "mean", "log_std"))
    return Coding.unscaled((), answers.actions), FixedDistribution(*arrays)


def _constant(answer: Column, columns: Any) -> Column:
    return answer


def _answering(given: PolicyLike, spec: LogSpec, setting: Any) -> Policy:
    features, actions = spec.features, spec.actions
    if (name := column_of(given)) is not None:
        features = (_holding(name, actions),)
        scorer = Answers(itemgetter(name), actions, f"The column {name!r}")
    else:
        assert callable(given)
        scorer = Answers(given, actions, "The rule")
    if isinstance(setting, Episodes):
        scorer = scorer.widened(RawCoding.unscaled(features, actions).encode_observations(setting))
    return Policy.of(RawCoding.unscaled(features, scorer.actions), scorer)


def _holding(name: str, actions: Actions) -> Feature:
    """The feature of a column that holds actions."""
    if isinstance(actions, DiscreteActions):
        return Feature(name=name, kind="category", categories=tuple(map(spell, actions.labels)))
    if actions.size == 1:
        return Feature(name=name, kind="number")
    return Feature(name=name, kind="vector", shape=(actions.size,))
