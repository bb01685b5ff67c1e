"""A scorer and its learner, written as a user would: kernel regression on some logged rows."""

from dataclasses import dataclass

import numpy as np

from backtrail.coding import fit_coding
from backtrail.learners import register_learner
from backtrail.policy import Policy, Scorer, register_scorer


@register_scorer
@dataclass(frozen=True)
class Neighbours(Scorer):
    """Each action's mean reward among the logged rows nearby."""

    kind = "neighbours"
    places: np.ndarray
    taken: np.ndarray
    rewards: np.ndarray

    def scores(self, inputs):
        distances = ((inputs["numbers"][:, None] - self.places) ** 2).sum(-1)
        nearness = 1 / (1 + distances) ** 4
        return (nearness @ (self.taken * self.rewards[:, None])) / (nearness @ self.taken)


def fit(logs, options):
    episodes = logs.load()
    coding = fit_coding([episodes], logs.spec, options.gamma)
    places = coding.encode(episodes.features, episodes.rows, logs.spec.features)["numbers"]
    taken = np.eye(logs.spec.actions.size)[episodes.action]
    return Policy.of(coding, Neighbours(places[:500], taken[:500], episodes.reward[:500]))


register_learner("neighbours", fit)
