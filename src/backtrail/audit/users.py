"""Columns that name users or rows: users who repeat without an episode key, and ids as features."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from backtrail.audit.finding import Finding, flag, ignoring
from backtrail.audit.measures import commonest_arms, correlation, critical, group_means, ratio
from backtrail.audit.sample import AuditSample, Variable
from backtrail.episodes import Column
from backtrail.spec import ReadOptions

_FEWEST, _FEWEST_GROUPS = 20, 6
_BY_USER = 0.9
"""How much of the action's variance users must explain to count as assigned whole."""


@dataclass(frozen=True)
class Tie:
    """How alike two rows of one group are."""

    correlation: float
    z: float

    @classmethod
    def of(cls, groups: Column, values: Column) -> "Tie":
        """The values average zero. z has the variance that a random grouping would give, or more."""
        sums, squares, fourths = (np.bincount(groups, values**power) for power in (1, 2, 4))
        sizes = np.bincount(groups)
        products, pairs, variance = (sums**2 - squares).sum(), sizes @ (sizes - 1), values.var()
        # The last term keeps a few pairs of rare, large values from passing for evidence.
        spread = max(pairs * variance**2, (squares**2 - fourths).sum())
        return cls(
            float(ratio(products, pairs * variance)), float(ratio(products, np.sqrt(2 * spread)))
        )


def repeat_users(sample: AuditSample, options: ReadOptions) -> Finding | None:
    """A column whose values group rows, or episodes, that the errors would take as independent."""
    sample = sample.by_episode()
    candidates = [x for x in sample.variables if _could_name_users(x, sample)]
    # The coarsest grouping holds the others, as users hold sessions.
    candidates.sort(key=lambda x: len(x.distinct))
    needed = critical(len(candidates)) + 1
    findings = (_grouped_by(x, sample, needed, bool(options.episode)) for x in candidates)
    return max(filter(None, findings), key=lambda finding: finding.undermines, default=None)


def _could_name_users(variable: Variable, sample: AuditSample) -> bool:
    if variable.kind == "time" or variable.is_entry or not variable.is_whole:
        return False
    # With propensities, even a few groups that were assigned whole stand out.
    fewest = max(_FEWEST_GROUPS if sample.has_chances else _FEWEST, 2 * sample.arms_taken)
    if len(variable.distinct) < fewest or (np.bincount(variable.groups)[1:] > 1).sum() < fewest:
        return False
    # An amount that follows the outcome groups like rows too.
    by_chance = min(0.2 + 2 / np.sqrt(len(variable.distinct)), 0.8)
    link = abs(correlation(variable.levels, sample.reward))
    return variable.kind == "category" or bool(link < by_chance)


def _grouped_by(
    variable: Variable, sample: AuditSample, needed: float, keyed: bool
) -> Finding | None:
    sizes = np.bincount(variable.groups)
    # A value on a large share of the rows stands for nobody, as "guest" does.
    rows = variable.present & (sizes[variable.groups] <= max(len(sample) / 4, 2))
    if rows.sum() < 2 * _FEWEST:
        return None
    groups, arm, chance = variable.groups[rows], sample.arm[rows], sample.chance[rows]
    # A number may rightly move the action and the reward. An id does so without a trend.
    is_few = len(variable.distinct) < 2 * _FEWEST
    trend = variable.levels[rows] * (
        variable.kind == "number" and not (is_few and sample.has_chances)
    )
    taken = (arm == commonest_arms(arm, 1)[0]) * 1.0
    action = taken - group_means(trend, taken)
    reward = sample.reward[rows] - group_means(trend * sample.arms + arm, sample.reward[rows])
    actions, rewards = Tie.of(groups, action), Tie.of(groups, reward)
    effect = action * reward
    effects = Tie.of(groups, effect - effect.mean())
    others = sizes[groups].mean() - 1
    inflates = not is_few and effects.z > needed and effects.correlation * others > 0.2
    # Counted by row, so that one large group with a forced action does not speak for all.
    repeats, within = len(groups) - len(np.unique(groups)), taken - group_means(groups, taken)
    by_user = actions.z > needed and within @ within < (1 - _BY_USER) * repeats * taken.var()
    by_user &= not np.nan_to_num(chance).mean() > _BY_USER
    name, unit = variable.name, "episodes" if keyed else "rows"
    fix = flag("episode", name)
    advice = f"If it names a user or a group, give {fix}" + (
        "." if keyed else ", and --gamma 0 if each decision stands alone."
    )
    if by_user and ((variable.is_feature and not is_few) or rewards.z > needed):
        message = (
            f"The {unit} that share a value of {name!r} share their action, so they are not "
            f"independent, and intervals would be too narrow. {advice}"
        )
        return Finding("repeat_users", (name,), message, fix, undermines=True)
    if inflates and not variable.is_feature:
        message = (
            f"The {unit} that share a value of {name!r} respond alike, so they are not "
            f"independent, and intervals would be too narrow. {advice}"
        )
        return Finding("repeat_users", (name,), message, fix, undermines=True)
    if not keyed and len(sizes) > 100 and others < 25 and rewards.z > needed:
        message = f"Values of {name!r} repeat, and rows that share one have like rewards. {advice}"
        return Finding("repeat_users", (name,), message, fix, undermines=inflates)
    return None


def identifiers(sample: AuditSample, options: ReadOptions) -> Iterator[Finding]:
    steady = {variable.name: variable for variable in sample.by_episode().features}
    for feature in sample.features:
        if _is_id(steady.get(feature.name, feature)):
            name, fix = feature.name, ignoring([feature.name], options)
            advice = "If it is," if options.episode else "Name it in --episode, or"
            message = (
                f"The feature {name!r} looks like an id, which says nothing about new rows. "
                f"{advice} leave it out with {fix}."
            )
            yield Finding("identifier", (name,), message, fix, undermines=False)


def _is_id(variable: Variable) -> bool:
    """Text that seldom repeats, or whole numbers that never do, though by chance they would."""
    if variable.is_entry or not variable.is_whole:
        return False
    values, distinct = variable.values[variable.present], len(variable.distinct)
    if distinct < _FEWEST:
        return False
    if variable.kind == "category":
        return distinct > len(values) / 2
    expected_repeats = len(values) ** 2 / (2 * np.ptp(values))
    return distinct == len(values) and bool(expected_repeats > 8 or (np.diff(values) > 0).all())
