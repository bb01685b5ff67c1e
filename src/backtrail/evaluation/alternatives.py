"""Simpler policies to hold a policy against: is personalising, or planning ahead, worth anything?"""

from dataclasses import dataclass, replace

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.estimating import Reweighting
from backtrail.evaluation.study import Study
from backtrail.spec import DiscreteActions, spell

MYOPIC = "myopic"
_MOST_CONSTANTS = 5


@dataclass(frozen=True, eq=False)
class Alternatives:
    constants: list[Comparison]
    """With "always X", for every X or the best few."""
    myopic: Comparison | None = None
    same_as: str | None = None
    """The name of the constant, if the policy is one."""


def alternatives_to(study: Study, policy: Reweighting) -> Alternatives:
    actions, steps = study.steps.episodes.spec.actions, study.steps
    if not isinstance(actions, DiscreteActions) or policy.choices is None or not policy.possible:
        return Alternatives([])
    logged = np.bincount(steps.episodes.action[steps.known], minlength=actions.size) > 0
    labels, scores = np.flatnonzero(logged), study.scores()
    if len(labels) > _MOST_CONSTANTS:
        labels = np.sort(labels[np.argsort(-scores.means()[labels])[:_MOST_CONSTANTS]])
    constants, same_as = [], None
    for label in labels.tolist():
        name = f"always:{spell(actions.labels[label])}"
        constant = _taking(study, policy, name, np.array([label]))
        assert constant.choices is not None
        if np.allclose(constant.choices.expected, policy.choices.expected, atol=1e-6):
            same_as = name
        if name != policy.name:
            constants.append(study.compare(policy, constant))
    if not steps.sequential or len(labels) < 2:
        return Alternatives(constants, None, same_as)
    places = np.arange(len(steps.observation_rows))
    possible = logged if (allowed := _allowed(study)) is None else logged & allowed
    best = np.where(possible, scores.predicted(places), -np.inf).argmax(axis=1)
    return Alternatives(
        constants, study.compare(policy, _taking(study, policy, MYOPIC, best)), same_as
    )


def _allowed(study: Study) -> Column | None:
    return study.steps.episodes.observations_allowed()


def _taking(study: Study, like: Reweighting, name: str, labels: Column) -> Reweighting:
    """One label, or one for each observation. Where it is not allowed, an even choice among the rest."""
    steps = study.steps
    shape = len(steps.observation_rows), steps.episodes.spec.actions.size
    chances = labels[:, None] == np.arange(shape[1])
    if (allowed := _allowed(study)) is not None:
        is_open = (chances & allowed).any(axis=1) | ~allowed.any(axis=1)
        chances = np.where(is_open[:, None], chances, allowed)
    shares = chances / chances.sum(axis=1, keepdims=True, dtype=np.float32)
    return replace(study.choosing(name, np.broadcast_to(shares, shape)), like=like)
