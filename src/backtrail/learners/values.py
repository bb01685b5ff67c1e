"""The learners `constant`, `linear` and `trees`: each fits the actions' values, and takes the best."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from backtrail.coding import Statistics
from backtrail.episodes import Episodes, with_actions
from backtrail.evaluation.study import one_thread
from backtrail.learners.catalogue import catalogue_coding, earlier_scores, fit_catalogue
from backtrail.learners.continuing import earlier_values
from backtrail.learners.limits import limits_of, meet_limits
from backtrail.learners.problem import Problem
from backtrail.learners.record import learned_from, stack_rows
from backtrail.learners.rows import CodedRows
from backtrail.learners.rules import RULES, depth_of, fit_rules, rules_among_many, rules_of
from backtrail.learners.sample import sample_users
from backtrail.learners.scorers import Values, scores_at
from backtrail.learners.stack import CONSTANT, LINEAR, SPLINES, TABLE, TOWERS, TREES, Share, Stack
from backtrail.logs import Logs
from backtrail.policy import (
    Component,
    Grid,
    Policy,
    Regression,
    Scorer,
    Subpolicy,
)
from backtrail.replay.groups import find_groups
from backtrail.spec import (
    ContinuousActions,
    LogSpec,
    OptionError,
    ReadOptions,
    TrainOptions,
    spell,
    warn,
)

_ALL_KINDS = (LINEAR, TREES, TABLE, SPLINES, TOWERS)
KINDS = {CONSTANT: (), LINEAR: (LINEAR,), TREES: (TREES, TABLE), RULES: _ALL_KINDS}
"""What each learner stacks with the constant. Rules are then searched for with the stack's help."""
NETWORK_OPTIONS = ("updates", "hidden", "batch_size", "n_step", "sampler", "devices", "env")


def needs_network(spec: LogSpec, options: TrainOptions) -> str | None:
    """Why only a network can learn this, if so."""
    if spec.actions.kind != "discrete" and spec.actions.size > 1:
        return "learn an action of several numbers or mixed parts"
    if any(feature.kind == "image" for feature in spec.features):
        return "see images"
    remembers = options.frames > 1 or options.previous_action or options.previous_reward
    return "remember earlier rows" if remembers or options.encoder != "mlp" else None


def network_options(options: TrainOptions) -> list[str]:
    """The flags that were given other values than their defaults, and only networks heed."""
    fields = TrainOptions.model_fields
    changed = [name for name in NETWORK_OPTIONS if getattr(options, name) != fields[name].default]
    return [f"--{name.replace('_', '-')}" for name in changed]


def fit_values(
    logs: Logs,
    options: TrainOptions,
    start: Policy | None = None,
    deadline: float | None = None,
    is_stage: bool = False,
) -> Policy:
    """Under `auto`, all kinds of model are stacked. Past `deadline`, no more trees are grown."""
    if options.algorithm != "auto":
        _check(logs.spec, options)
    limits_of(options)
    sample, kinds = sample_users(logs, options.memory), KINDS.get(options.algorithm, _ALL_KINDS)
    subpolicies = dict(start.subpolicies) if start else {}
    policy_of = dict(start.policy_of) if start else {}
    record: dict[str, Any] = {"training_rows": sample.rows, "candidates": []}
    for name, agents, rows in rows_by_policy(sample, options, start):
        problem = Problem(rows, options.gamma, kinds, deadline)
        with one_thread():
            fitted, shares = _fit(problem, start if kinds else None, name)
            subpolicy = _acting(problem, fitted, options, logs.options, is_stage)
        gains = fitted.gains if isinstance(fitted, Stack) else {}
        table = rows.episodes.action_table
        subpolicies[name] = subpolicy if table is None else subpolicy.over(table.current())
        policy_of |= dict.fromkeys(agents, name)
        prefix = f"{name}: " if options.policy_of else ""
        record["candidates"] += stack_rows(shares, gains, rows.episodes.sign, prefix)
        if options.algorithm == RULES:
            record["rules"] = [*record.get("rules", ()), *(rules_of(subpolicy, rows) or ())]
    if options.algorithm == RULES:
        del record["candidates"]
    return learned_from(Policy(subpolicies, policy_of, training=record), sample)


def _fit(
    problem: Problem, start: Policy | None, name: str
) -> tuple[Stack | Values, Mapping[str, Share]]:
    """The values of the reward, and the models that they are a sum of."""
    if (rows := problem.rows).coding.catalogue is not None:
        return fit_catalogue(problem, problem.reward, *earlier_scores(start, name, rows))
    stack = problem.fit(problem.reward, earlier_values(start, name, rows))
    return stack, stack.shares


def _acting(
    problem: Problem,
    fitted: Stack | Values,
    options: TrainOptions,
    reading: ReadOptions,
    is_stage: bool,
) -> Subpolicy:
    rows, depth = problem.rows, depth_of(options.set) if options.algorithm == RULES else None
    if limits := limits_of(options):
        return meet_limits(
            problem,
            fitted,
            limits,
            explore=options.explore,
            depth=depth,
            reading=reading,
            strict=not is_stage,
        )
    if isinstance(fitted, Stack):
        if depth and not rows.has_many_options:
            return _greedy(rows, Regression(fit_rules(problem, fitted, depth)))
        model = fitted.model if problem.kinds else problem.always(fitted)
        fitted = Regression(problem.avoiding_untried(model))
    if depth:
        fitted = Regression(rules_among_many(rows, partial(scores_at, rows, fitted), depth))
    return _greedy(rows, fitted)


def _check(spec: LogSpec, options: TrainOptions) -> None:
    name = options.algorithm
    if reason := needs_network(spec, options):
        raise OptionError(f"{name} cannot {reason}. Use auto, or a network such as iql.")
    if name == RULES:
        depth_of(options.set)
    elif options.set:
        raise OptionError(f"{name} has no setting {next(iter(options.set))!r}, nor any other.")
    if unheeded := network_options(options):
        warn(f"{name} trains no network, so it ignores {' and '.join(unheeded)}.")


def rows_by_policy(
    logs: Logs, options: TrainOptions, start: Policy | None = None
) -> Iterator[tuple[str, tuple[str, ...], CodedRows]]:
    """The name of each policy that the logs' agents use, those agents, and its rows."""
    absent = start.policy_of.keys() - set(logs.agents) if start else set()
    asked = {spell(agent): str(name) for agent, name in options.policy_of.items()}
    present = {agent: name for agent, name in asked.items() if agent not in absent}
    for name, group in find_groups(logs, present).items():
        episodes = _with_time(group.select(logs.load()))
        statistics = Statistics.of(episodes, group.spec, options.gamma)
        before = start.subpolicies[name].coding if start and name in start.subpolicies else None
        coding = statistics.extend(before, group.spec) if before else statistics.coding(group.spec)
        if episodes.action_table is not None:
            coding = catalogue_coding(coding, episodes, before)
        elif before is not None:
            episodes = with_actions(episodes, coding.actions)
        yield name, group.agents or (), CodedRows(episodes, coding, options.seed)


def _with_time(episodes: Episodes) -> Episodes:
    """Without propensities, a column of times that has no role may still be what confounds the log."""
    times = [column for column in episodes.unused.values() if column.dtype.kind == "M"]
    times = [column for column in times if not np.isnat(column).any()]
    if episodes.time is None and episodes.propensity is None and times:
        return episodes.replace(time=times[0])
    return episodes


def _greedy(rows: CodedRows, scorer: Values) -> Subpolicy:
    # If the policy samples, the best action's usual lead gives it e times the middle one's chance.
    values = scores_at(rows, scorer, rows.some)
    lead = float(np.mean(values.max(axis=1) - np.median(values, axis=1)))
    warmed: Scorer = replace(scorer, temperature=lead or 1.0)
    if isinstance(actions := rows.coding.actions, ContinuousActions) and rows.grid is not None:
        warmed = Grid.over(warmed, rows.grid, actions)
    return Subpolicy(rows.coding, (Component(warmed),))
