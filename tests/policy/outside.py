"""A scorer and its learner, written as a user would: kernel regression on some logged rows."""

from dataclasses import dataclass

import numpy as np

import backtrail as bt


@bt.register_scorer
@dataclass(frozen=True)
class Neighbours(bt.Scorer):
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
    coding, episodes = bt.fit_coding(logs), logs.load()
    places = coding.inputs(episodes)["numbers"]
    taken = np.eye(logs.spec.actions.size)[episodes.action]
    return bt.Policy.of(coding, Neighbours(places[:500], taken[:500], episodes.reward[:500]))


bt.register_learner("neighbours", fit)
