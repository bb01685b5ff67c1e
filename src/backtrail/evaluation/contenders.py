"""What can be judged: a trained policy, or a plain rule that stands for one."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.policy import Distribution, Policy, load
from backtrail.policy.distribution import Layout
from backtrail.spec import (
    ContinuousActions,
    DiscreteActions,
    LogError,
    OptionError,
    spell,
    suggest,
    warn,
)

Rule = Callable[[dict[str, Column]], Any]
"""From feature columns to an action for each row, or to a mapping from label to probabilities."""
PolicyLike = Policy | Rule | str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Contender:
    name: str
    acts: Policy | Callable[[Episodes], Distribution]
    column: str | None = None
    """The column that a rule reads its actions from."""

    @property
    def policy(self) -> Policy | None:
        return self.acts if isinstance(self.acts, Policy) else None

    def with_rule(self, sample: bool | None, explore: float | None) -> "Contender":
        if isinstance(self.acts, Policy):
            return replace(self, acts=self.acts.with_rule(sample, explore))
        return replace(self, acts=partial(_exploring, self.acts, explore)) if explore else self

    def distributions(self, episodes: Episodes) -> Iterator[tuple[Column, Distribution]]:
        """For each group of agents: its places among the observations, and what it does there."""
        everywhere = np.arange(episodes.rows + len(episodes.after_rows))
        if not isinstance(self.acts, Policy):
            yield everywhere, self.acts(episodes)
        elif episodes.agent is None:
            yield everywhere, self.acts.decider_for().distribution_over(episodes)
        else:
            agents, agent = np.unique(episodes.agent, return_inverse=True)
            names = np.array([self.acts.name_for(name) for name in agents.tolist()])[agent]
            rows = np.concatenate([everywhere[: episodes.rows], episodes.after_rows])
            for name in np.unique(names).tolist():
                own = names == name
                places = np.flatnonzero(own[episodes.episode_of_row][rows])
                yield places, self.acts.deciders[name].distribution_over(episodes.take(own))


def is_rule(text: str) -> bool:
    return text == "uniform" or text.startswith(("always:", "column:"))


def contender(given: PolicyLike | Contender) -> Contender:
    """From a policy, its path, `uniform`, `always:LABEL`, `column:NAME` or a function."""
    if isinstance(given, Contender):
        return given
    if isinstance(given, Policy):
        return Contender("the policy", given)
    if isinstance(given, str) and is_rule(given):
        kind, _, argument = given.partition(":")
        if kind == "uniform":
            return Contender(given, _uniform)
        if not argument:
            raise OptionError(f"{given!r} needs a name after the colon.")
        if kind == "always":
            return Contender(given, partial(_always, argument))
        return Contender(given, partial(_from_column, argument), argument)
    if isinstance(given, str | os.PathLike):
        return Contender(os.path.basename(os.fspath(given).rstrip("/")), load(given))
    if callable(given):
        name = getattr(given, "__name__", "<lambda>")
        return Contender("the rule" if name == "<lambda>" else name, partial(_from_function, given))
    raise OptionError(
        f"Cannot evaluate a {type(given).__name__}. Give a policy, its path, 'uniform', "
        "'always:LABEL', 'column:NAME' or a function of the feature columns."
    )


def _count(episodes: Episodes) -> int:
    return episodes.rows + len(episodes.after_rows)


def _uniform(episodes: Episodes) -> Distribution:
    actions = episodes.spec.actions
    if isinstance(actions, DiscreteActions):
        chances = np.full((_count(episodes), actions.size), 1 / actions.size)
        return _over_labels(episodes, [spell(label) for label in actions.labels], chances)
    box = _box(episodes)
    low, high = np.array(box.low), np.array(box.high)
    # A normal variable this wide, once cut off at the bounds, is uniform.
    return _around(episodes, (low + high) / 2, 1000 * (high - low))


def _exploring(
    rule: Callable[[Episodes], Distribution], share: float, episodes: Episodes
) -> Distribution:
    own = rule(episodes)
    if not own.discrete:
        noise = share * (own.layout.high - own.layout.low) / 2
        return replace(own, deviations=np.hypot(own.deviations, noise))
    even, chances = _uniform(episodes).probabilities, (1 - share) * own.probabilities
    chances[:, : even.shape[1]] += share * even
    return replace(own, probabilities=chances)


def _always(label: str, episodes: Episodes) -> Distribution:
    actions = episodes.spec.actions
    if not isinstance(actions, DiscreteActions):
        return _from_answers(episodes, np.array([label.split(",")]), f"always:{label}")
    known = [spell(known) for known in actions.labels]
    if label not in known and label.lower() in {"true", "false"} & set(known):
        label = label.lower()
    if label not in known:
        warn(f"The log never takes the action {label!r}. {suggest(label, known, 'actions')}")
    return _over_labels(episodes, [label], np.ones((_count(episodes), 1)))


def _from_column(name: str, episodes: Episodes) -> Distribution:
    columns = _raw_columns(episodes)
    rows = np.concatenate([np.arange(episodes.rows), episodes.after_rows])
    columns |= {key: values[rows] for key, values in episodes.extras.items()}
    if name not in columns:
        raise LogError(f"The rule needs the column {name!r}. {suggest(name, columns, 'columns')}")
    answers = columns[name]
    if any(f.name == name and f.kind == "boolean" for f in episodes.spec.features):
        answers = np.where(np.isnan(answers), None, answers > 0)  # type: ignore[call-overload]
    # A final observation rarely has the column, so the row before it answers.
    missing = _missing(answers).reshape(len(answers), -1).any(axis=1)
    answers = answers[np.where(missing, rows, np.arange(len(rows)))]
    return _from_answers(episodes, answers, f"The column {name!r}")


def _from_function(rule: Rule, episodes: Episodes) -> Distribution:
    answers, count = rule(_raw_columns(episodes)), _count(episodes)
    actions = episodes.spec.actions
    if isinstance(actions, DiscreteActions) and not isinstance(answers, Mapping):
        table = np.asarray(answers)
        if table.ndim == 2 and table.dtype.kind == "f" and table.shape[1] == actions.size:
            answers = dict(zip(actions.labels, table.T, strict=True))
    if not isinstance(answers, Mapping):
        return _from_answers(episodes, np.atleast_1d(np.asarray(answers)), "The rule")
    if not isinstance(actions, DiscreteActions):
        raise OptionError("The rule gave probabilities by label, but the actions are not discrete.")
    columns = [np.atleast_1d(np.asarray(chance, float)) for chance in answers.values()]
    chances = np.stack([_one_per_row(column, count, "The rule") for column in columns], axis=1)
    if not ((chances >= 0).all() and np.allclose(chances.sum(axis=1), 1, atol=1e-4)):
        raise OptionError("The rule's probabilities must be at least 0 and sum to 1 in each row.")
    return _over_labels(episodes, [spell(label) for label in answers], chances)


def _raw_columns(episodes: Episodes) -> dict[str, Column]:
    """Features as the log spells them, for every observation."""
    columns = episodes.observations()
    for feature in episodes.spec.features:
        if feature.kind == "category":
            columns[feature.name] = np.array([*feature.categories, None], object)[
                columns[feature.name]
            ]
    return columns


def _missing(answers: Column) -> Column:
    return np.asarray((answers != answers) | np.equal(answers, np.array(None)), bool)


def _one_per_row(answers: Column, count: int, source: str) -> Column:
    if len(answers) not in (1, count):
        raise OptionError(f"{source} gave {len(answers):,} answers for {count:,} rows.")
    return np.broadcast_to(answers, (count, *answers.shape[1:]))


def _from_answers(episodes: Episodes, answers: Column, source: str) -> Distribution:
    answers = _one_per_row(answers, _count(episodes), source)
    if missing := np.count_nonzero(_missing(answers)):
        raise LogError(
            f"{source} gives no action in {missing:,} rows. Fill them or leave them out."
        )
    actions = episodes.spec.actions
    if isinstance(actions, DiscreteActions):
        keys = answers.astype(str) if answers.dtype == object else answers
        axis = 0 if keys.ndim > 1 else None
        _, first, codes = np.unique(keys, return_index=True, return_inverse=True, axis=axis)
        labels = [spell(answer) for answer in answers[first].tolist()]
        known = [spell(label) for label in actions.labels]
        if len(labels) > 1 and not set(labels) & set(known):
            hint = suggest(labels[0], known, "actions")
            raise LogError(f"{source} gives values such as {labels[0]!r}, and no action. {hint}")
        if len(labels) > len(known) + 100:
            raise LogError(f"{source} gives {len(labels):,} values, for {len(known)} actions.")
        return _over_labels(episodes, labels, np.eye(len(labels))[codes.ravel()])
    size = _box(episodes).size
    try:
        numbers = answers.astype(float).reshape(len(answers), size)
    except ValueError:
        raise OptionError(f"{source} must give {size} number(s) for each action.") from None
    if not np.isfinite(numbers).all():
        raise OptionError(f"{source} must give finite numbers.")
    return _around(episodes, numbers, np.zeros(size))


def _over_labels(episodes: Episodes, labels: list[str], chances: Column) -> Distribution:
    """A rule keeps to the allowed actions, and chooses evenly where it has none left."""
    logged = episodes.spec.actions
    assert isinstance(logged, DiscreteActions)
    every = list(dict.fromkeys([*map(spell, logged.labels), *labels]))
    spread = np.zeros((len(chances), len(every)))
    for label, column in zip(labels, chances.T, strict=True):
        spread[:, every.index(label)] += column
    if (allowed := episodes.observations_allowed()) is not None:
        allowed = np.pad(allowed, ((0, 0), (0, len(every) - logged.size)))
        allowed[~allowed.any(axis=1)] = True
        spread *= allowed
        spread = np.where(spread.any(axis=1, keepdims=True), spread, allowed)
    actions = DiscreteActions(labels=tuple(every))
    spread /= spread.sum(axis=1, keepdims=True)
    return Distribution.over_labels(actions, Layout.of(actions), spread)


def _box(episodes: Episodes) -> ContinuousActions:
    if not isinstance(episodes.spec.actions, ContinuousActions):
        raise OptionError("A rule cannot stand for actions of mixed parts; give a trained policy.")
    return episodes.spec.actions


def _around(episodes: Episodes, means: Column, deviations: Column) -> Distribution:
    box = _box(episodes)
    shape = (_count(episodes), 1, box.size)
    means = np.broadcast_to(means.reshape(-1, 1, box.size), shape)
    # Bounds that hold the rule's own numbers, so that one beyond the log's shows as unsupported.
    low, high = np.minimum(box.low, means.min(axis=(0, 1))), np.maximum(box.high, means.max((0, 1)))
    box = box.model_copy(update={"low": tuple(low.tolist()), "high": tuple(high.tolist())})
    none = np.zeros((0, 0, 0))
    spread = np.broadcast_to(deviations, shape)
    return Distribution(box, Layout.of(box), none, np.ones(1), means, spread, none)
