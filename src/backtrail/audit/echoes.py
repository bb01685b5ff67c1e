"""Features that tell which action was taken, as one that is filled in after the decision does."""

from collections.abc import Sequence

import numpy as np

from backtrail.audit.balance import Balance
from backtrail.audit.finding import Finding, ignoring, listed
from backtrail.audit.measures import (
    correlation,
    cross_fitted,
    explained,
    filled,
    group_means,
    half,
    inputs,
)
from backtrail.audit.propensities import ESTIMATE, claim
from backtrail.audit.sample import AuditSample, Variable
from backtrail.episodes import Column
from backtrail.spec import ReadOptions

ALMOST_ALL = 0.97
_JOINT_ARMS, _MOST_BLAMED = 4, 5


def repeated_action(sample: AuditSample, options: ReadOptions) -> Finding | None:
    """Features that are a function of the action. This needs no propensities."""
    thinned = _changes_and_as_many_others(sample)
    pairs = zip(thinned.features, sample.features, strict=True)
    suspects = [whole for x, whole in pairs if _repeats(x, thinned) and _is_free(x, thinned)]
    names = _names([each for each in suspects if not _fits_propensities(each, sample)])
    if not names:
        return None
    fix, one = ignoring(names, options), len(names) == 1
    message = (
        f"The feature {listed(names)} repeats the action. If it is known only after the decision"
        if one
        else f"Each of the features {listed(names)} repeats the action. If they are known only "
        "after the decision"
    ) + f", give {fix}."
    if not sample.has_chances:
        message += (
            f" If the logging policy went by {'it' if one else 'them'}, it is deterministic there, "
            "and the log cannot show what other actions would have done."
        )
    return Finding("echo", names, message, fix, undermines=True)


def _changes_and_as_many_others(sample: AuditSample) -> AuditSample:
    """Where actions seldom change, the previous action would pass for this one."""
    stays = sample.follows & (np.diff(sample.arm, prepend=0) == 0)
    every = int(stays.sum() / max(np.count_nonzero(~stays), 20))
    return sample.take(~stays | (np.cumsum(stays) % every == 0)) if every > 1 else sample


def _repeats(variable: Variable, sample: AuditSample) -> bool:
    if sample.spec.actions.kind != "discrete":
        doses = np.nan_to_num(sample.action.T[:8])
        return any(correlation(filled(variable), dose) ** 2 > 0.999 for dose in doses)
    if variable.kind == "number" and explained(sample.arm, filled(variable)) > ALMOST_ALL:
        return True
    # One level will do: a column that is empty for the control group alone, for example.
    counts = np.bincount(variable.levels)
    width = len(counts)
    table = np.bincount(sample.arm * width + variable.levels, minlength=sample.arms * width)
    table = table.reshape(sample.arms, width)
    mixed = (table * (1 - table / np.maximum(table.sum(axis=1, keepdims=True), 1))).sum(axis=0)
    variance = counts * (1 - counts / len(sample))
    # An action that was taken once or twice is bound to have a single level.
    repeated = table.max(axis=0) >= 10
    return bool((repeated & (variance >= 5) & (mixed < (1 - ALMOST_ALL) * variance)).any())


def _is_free(variable: Variable, sample: AuditSample) -> bool:
    """Whether the logger had more actions to choose from than are seen at the variable's level."""
    if sample.spec.actions.kind != "discrete":
        return True
    if not sample.has_chances and sample.allowed is None:
        return True
    choices = 1 / sample.chance if sample.allowed is None else sample.allowed.sum(axis=1)
    pairs = np.unique(variable.levels * sample.arms + sample.arm)
    seen = np.bincount(pairs // sample.arms)[variable.levels]
    return bool(np.nanmean(choices / seen) > 1.3)


def _fits_propensities(variable: Variable, sample: AuditSample) -> bool:
    """Whether the logged chances explain the link, as a near-greedy policy's do."""
    if sample.spec.actions.kind != "discrete" or not np.isfinite(sample.chance).all():
        return False
    cell = np.unique(variable.levels * sample.arms + sample.arm, return_inverse=True)[1]
    share = np.bincount(cell)[cell] / np.bincount(variable.levels)[variable.levels]
    return bool(np.median(share / sample.chance) < 1.3) and Balance(sample).strength(variable) <= 1


def imbalanced_features(balance: Balance, options: ReadOptions) -> Finding | None:
    """Features that predict the action better than the propensities do, alone or together."""
    features = balance.sample.features
    strengths = [(balance.strength(feature, len(features)), feature) for feature in features]
    blamed = [feature for strength, feature in sorted(strengths, key=_first) if strength > 1][::-1]
    names = _names(blamed or _jointly_imbalanced(balance))
    if not names:
        return None
    fix = ignoring(names, options)
    subject, it = (
        (f"The feature {listed(names)} predicts", "it")
        if len(names) == 1
        else (f"The features {listed(names)} predict", "them")
    )
    message = (
        f"{subject} the action better than {claim(options)} do, which nothing known before the "
        f"decision can. If the action changes {it}, give {fix}. If the logging policy went by "
        f"{it}, the propensities are wrong: give {ESTIMATE}."
    )
    return Finding("echo", names, message, fix, undermines=True)


def _jointly_imbalanced(balance: Balance) -> list[Variable]:
    """Test two predictions from all features: of the action, and of the reward.

    The second is one test, of just the imbalance that biases an estimate.
    """
    sample = balance.sample
    if not sample.features:
        return []
    arms = balance.arms[: 1 if len(balance.arms) == 2 else _JOINT_ARMS]
    weights = (sample.arm[:, None] == arms) / np.maximum(sample.chance, 0.02)[:, None]
    reward = np.clip(sample.reward, *np.quantile(sample.reward, [0.001, 0.999]))
    reward = (reward - group_means(sample.arm, reward, sample.observed * 1.0)) * sample.observed
    x = inputs(sample.features, len(sample))
    targets = np.column_stack([reward, weights * sample.weight[:, None]])
    prognosis, *likelihoods = cross_fitted(x, targets, sample.user).T
    if balance.strength(Variable("", prognosis)) > 1:
        return _behind(prognosis, sample.features, balance)
    # Each half's test would repeat the other's, so only one is made.
    tested = half(sample.user)
    held_out = Balance(sample.bare().take(tested))
    for likelihood in likelihoods if tested.sum() >= 20 else ():
        if held_out.strength(Variable("", likelihood[tested]), len(arms)) > 1:
            return _behind(likelihood, sample.features, balance)
    return []


def _behind(prediction: Column, features: Sequence[Variable], balance: Balance) -> list[Variable]:
    """The features that carry an imbalanced prediction, and are the least balanced themselves."""
    blame = [
        (explained(feature.levels, prediction) * balance.strength(feature), feature)
        for feature in features
    ]
    ranked = sorted(blame, key=_first, reverse=True)[:_MOST_BLAMED]
    return [feature for share, feature in ranked if share >= ranked[0][0] / 3]


def _first(pair: tuple[float, Variable]) -> float:
    return pair[0]


def _names(variables: Sequence[Variable]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(variable.name for variable in variables))
