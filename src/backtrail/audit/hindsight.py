"""Features that know the outcome.

A feature measured after the outcome may be unrelated to the action, and so be balanced. What shows
it is that it predicts the reward far better than all others together. A strong predictor from before
the decision does so too, but it differs between the arms at a given reward, and not overall.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from backtrail.audit.echoes import ALMOST_ALL
from backtrail.audit.finding import Finding, ignoring, listed
from backtrail.audit.measures import (
    commonest_arms,
    correlation,
    cross_fitted,
    explained,
    filled,
    group_means,
    inputs,
    ratio,
)
from backtrail.audit.sample import AuditSample, Variable
from backtrail.episodes import Column
from backtrail.spec import ReadOptions

_EXACT = 0.9995
_SEPARATES = 0.88
"""The area under the ROC curve that hardly any one feature reaches before the fact."""
_FEWEST_EVENTS, _MOST_ARMS = 20, 10


def after_outcome(sample: AuditSample, options: ReadOptions) -> Iterator[Finding]:
    rows = sample.take(sample.observed)
    found = {"the reward": _knowing(rows, _fresh(rows))}
    if sample.has_steps:
        found["the reward"] += [x for x in sample.features if _adds_the_reward(x, sample)]
        totals = sample.by_episode()
        known = [x for x in totals.features if _fit(x, totals.reward) > _EXACT]
        found["the episode's total reward"] = [x for x in known if not x.is_entry]
    for what, variables in found.items():
        if names := tuple(dict.fromkeys(variable.name for variable in variables)):
            fix = ignoring(names, options)
            message = (
                f"The feature {listed(names)} gives {what} away, as no other does. If it is"
                if len(names) == 1
                else f"Each of the features {listed(names)} gives {what} away. If they are"
            ) + f" known only after the decision, give {fix}."
            yield Finding("after_outcome", names, message, fix, undermines=True)


def _fresh(sample: AuditSample) -> list[Variable]:
    """The features that are not carried from step to step. A state may rightly settle the reward."""
    later = np.flatnonzero(sample.follows)
    if len(later) < _FEWEST_EVENTS:
        return sample.features

    def is_state(variable: Variable) -> bool:
        before = variable.levels[later - 1]
        with_action = before * _MOST_ARMS + sample.arm[later - 1] % _MOST_ARMS
        return explained(with_action, variable.levels[later] * 1.0) > 0.1

    return [feature for feature in sample.features if not is_state(feature)]


def _adds_the_reward(variable: Variable, sample: AuditSample) -> bool:
    """A running total that already holds its own row's reward."""
    later = np.flatnonzero(sample.follows)
    if variable.kind != "number" or len(later) < _FEWEST_EVENTS:
        return False
    change, reward = np.diff(filled(variable))[later - 1], sample.reward[later]
    stale = correlation(change, sample.reward[later - 1]) ** 2 > ALMOST_ALL
    return correlation(change, reward) ** 2 > _EXACT and not stale


def _knowing(sample: AuditSample, features: Sequence[Variable]) -> list[Variable]:
    if len(sample) < _FEWEST_EVENTS:
        return []
    event = events(sample)
    known, suspects = [], []
    for feature in features:
        fit = _fit(feature, sample.reward)
        if event is not None:
            fit = max(fit, explained(feature.levels, event * 1.0))
        is_exact = fit > _EXACT or (fit > 0.5 and _is_reward_less_a_cost(feature, sample))
        is_exact = is_exact or _includes_the_reward(feature, sample.reward)
        if is_exact or (fit > ALMOST_ALL and not _precedes(filled(feature), sample.reward, sample)):
            known.append(feature)
        elif event is not None and (score := _telling(feature, event, sample.arm)) is not None:
            suspects += [] if _precedes(score, event * 1.0, sample) else [feature]
    if event is None or not suspects:
        return known
    others = [feature for feature in sample.features if feature not in known + suspects]
    rest = cross_fitted(inputs(others, len(sample)), event * 1.0, sample.user)[:, 0]
    return known + (suspects if _area(Variable("", rest).levels, event) < _SEPARATES - 0.08 else [])


def _fit(variable: Variable, reward: Column) -> float:
    """The share of the reward's variance that a line, or a mean for each category, explains."""
    if len(reward) < _FEWEST_EVENTS or np.count_nonzero(reward != reward[0]) < 3:
        return 0.0
    if variable.kind == "category":
        return explained(variable.groups, reward)
    fit = correlation(filled(variable), reward) ** 2
    # One or two large values can make any two columns agree.
    return fit if fit < 0.5 or np.count_nonzero(reward != np.median(reward)) >= 3 else 0.0


def _is_reward_less_a_cost(variable: Variable, sample: AuditSample) -> bool:
    feature, reward = (x - group_means(sample.arm, x) for x in (filled(variable), sample.reward))
    return correlation(feature, reward) ** 2 > _EXACT


def _includes_the_reward(variable: Variable, reward: Column) -> bool:
    """A total that was taken later. It is never below the reward, though by chance it often would be.

    So is a balance that caps the reward, but what that leaves depends on the reward.
    """
    rest = variable.values - reward
    if variable.kind != "number" or not (rest >= -1e-9).all():
        return False
    if np.count_nonzero(np.roll(variable.values, len(reward) // 2) < reward) < _FEWEST_EVENTS:
        return False
    link = explained(Variable("", reward).levels, Variable("", rest).levels * 1.0)
    return link < explained(Variable("", reward).levels, variable.levels * 1.0) / 10


def events(sample: AuditSample) -> Column | None:
    """Whether something happened, such as a sale: the rarer of two rewards, or any but the usual one."""
    values, counts = np.unique(sample.reward, return_counts=True)
    if len(values) == 2:
        return np.asarray(sample.reward == values[counts.argmin()]) if counts.min() >= 3 else None
    usual = np.full(sample.arms, values[counts.argmax()])
    if counts.max() < len(sample) / 2:
        # An action's cost moves its usual reward.
        for arm in commonest_arms(sample.arm, _MOST_ARMS):
            values, counts = np.unique(sample.reward[sample.arm == arm], return_counts=True)
            usual[arm] = values[counts.argmax()]
    event = sample.reward != usual[sample.arm]
    return event if 3 <= event.sum() <= 0.8 * len(sample) else None


def _telling(variable: Variable, event: Column, arm: Column) -> Column | None:
    """A score made from the variable, if that tells events from other rows under every action."""
    if event.sum() < _FEWEST_EVENTS:
        return None
    counts = np.bincount(variable.levels)
    rates = ratio(np.bincount(variable.levels, event), counts)
    certain = ((rates > 0.995) & (counts >= 30) & (event.mean() < 0.5))[variable.levels]
    if certain.any() and len(np.unique(arm[certain])) > 1:
        return np.asarray(certain * 1.0)
    ranks = np.argsort(np.argsort(rates))[variable.levels]
    # Ordering the levels by their own events flatters the area by about this much.
    if _area(ranks, event) - 0.3 * len(counts) / event.sum() < _SEPARATES:
        return None
    arms = commonest_arms(arm, _MOST_ARMS + 1)
    telling = sum(_area(ranks[arm == k], event[arm == k]) > _SEPARATES - 0.1 for k in arms)
    if telling < min(len(arms), 2) and len(arms) <= _MOST_ARMS:
        return None
    return np.asarray(rates[variable.levels])


def _area(ranks: Column, event: Column) -> float:
    """Under the ROC curve: the chance that an event outranks another row, with ties as half."""
    hits, others = np.bincount(ranks, event), np.bincount(ranks, ~event)
    return float(ratio(hits @ (np.cumsum(others) - others / 2), hits.sum() * others.sum()))


def _precedes(values: Column, outcome: Column, sample: AuditSample) -> bool:
    """Whether the arms differ more in the values at a given outcome than they do overall."""
    weight = sample.weight / np.where(np.isfinite(sample.chance), sample.chance.clip(0.01), 1)
    values, outcome = (x - np.average(x, weights=weight) for x in (values, outcome))
    slope = ratio(weight @ (values * outcome), weight @ outcome**2)

    def difference(centred: Column) -> float:
        """Between the arms, as a chi-square."""
        terms = weight * centred
        sums, squares = np.bincount(sample.arm, terms), np.bincount(sample.arm, terms**2)
        return float(ratio(sums**2, squares).sum())

    return difference(values - slope * outcome) > difference(values) + 3
