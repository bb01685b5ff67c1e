"""Simpler policies to hold a policy against: is personalising, or planning ahead, worth anything?"""

from dataclasses import dataclass, replace

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.choices import Choices
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.estimating import Reweighting
from backtrail.evaluation.picks import blocks_of_rows
from backtrail.evaluation.study import Study
from backtrail.spec import DiscreteActions, spell

MYOPIC = "myopic"
_MOST_CONSTANTS = 5
_RANKING_ROWS = 2000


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
    labels, constants, same_as = _rivals(study, policy.choices), [], None
    for label in labels.tolist():
        name = f"always:{spell(actions.labels[label])}"
        constant = replace(study.taking(name, np.array([label])), like=policy)
        assert constant.choices is not None
        if abs(constant.choices.by_label - policy.choices.by_label).max() <= 1e-5:
            same_as = name
        if name != policy.name:
            constants.append(study.compare(policy, constant))
    if not steps.sequential or len(labels) < 2:
        return Alternatives(constants, None, same_as)
    myopic = replace(study.taking(MYOPIC, _best_now(study)), like=policy)
    return Alternatives(constants, study.compare(policy, myopic), same_as)


def _rivals(study: Study, choices: Choices) -> Column:
    """Every logged label, or the best few. Among many, the best in the log would be the luckiest."""
    steps, logged, descriptions = study.steps, study.models.is_logged, study.models.descriptions
    labels = np.flatnonzero(logged)
    if descriptions is None and len(labels) > _MOST_CONSTANTS:
        return np.sort(labels[np.argsort(-study.scores().means()[labels])[:_MOST_CONSTANTS]])
    if descriptions is None or not len(labels):
        return labels
    stage = choices.stages(steps)  # Only the first has learned nothing from these rows.
    favourite = choices.by_label[np.flatnonzero(stage == stage.min())].sum(axis=0).argmax()
    rivals = [favourite, descriptions.counts.argmax()]
    if descriptions.table is not None:
        scores, some = study.scores(), np.arange(0, len(steps), 1 + len(steps) // _RANKING_ROWS)
        parts = blocks_of_rows(len(some), len(logged))
        predicted = np.sum([scores.predicted(some[part]).sum(axis=0) for part in parts], axis=0)
        rivals.append(labels[predicted[labels].argmax()])
    return np.unique(rivals)


def _best_now(study: Study) -> Column:
    """At each observation, the logged and allowed label with the best immediate reward."""
    logged, allowed = study.models.is_logged, study.steps.episodes.observations_allowed()
    scores, best = study.scores(), np.arange(len(study.steps.observation_rows))
    for places in blocks_of_rows(len(best), len(logged)):
        possible = logged if allowed is None else logged & allowed[places]
        best[places] = np.where(possible, scores.predicted(best[places]), -np.inf).argmax(axis=1)
    return best
