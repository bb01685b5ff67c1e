"""A catalogue small enough to score by hand: score = taste * (sweetness + own slope) + own level."""

from dataclasses import dataclass

import numpy as np

import backtrail as bt
from backtrail.coding import Coding, with_catalogue
from backtrail.logs import read_action_table
from backtrail.policy import Policy, Tower, Towers
from backtrail.regression import AdditiveModel, Lookup
from backtrail.spec import DiscreteActions, Feature, ReadOptions

ITEMS = [
    {"item": "lemon", "sweetness": -1.0, "brand": "plain"},
    {"item": "bread", "sweetness": 0.0, "brand": "plain"},
    {"item": "cake", "sweetness": 1.0, "brand": "fine"},
]
NEWER = [
    {"item": "honey", "sweetness": 3.0, "brand": "unheard of"},
    {"item": "bread", "sweetness": 0.0, "brand": "plain"},
    {"item": "lemon", "sweetness": -2.0, "brand": "plain"},
]
OWN_LEVEL, FINE = {"bread": 0.5}, 0.25
"""Bread does better than its features say, and so does every item of the fine brand."""


def coding(logged=(9, 4, 0)):
    table = read_action_table(ITEMS, "item")
    rows = Coding.unscaled(
        [Feature(name="taste", kind="number")], DiscreteActions(labels=table.labels)
    )
    return with_catalogue(rows, table, np.array(logged))


def towers(coding):
    scale = coding.catalogue.coding.scale[0]
    rows = AdditiveModel(np.array([0.0, 1.0]), np.array([[1.0, 0.0]]))
    is_fine = Lookup(0, np.array([0, 0, 1, 0], np.float32))  # Unknown, missing, fine, plain.
    actions = AdditiveModel(np.zeros(2), np.array([[scale, 0], [0, FINE]]), lookups=(is_fine,))
    own = np.array([[0, OWN_LEVEL.get(item["item"], 0)] for item in ITEMS])
    return Towers(Tower(rows), Tower(actions), own)


def policy(**roles) -> bt.Policy:
    options = ReadOptions(action=("item",), reward="spend", **roles)
    return Policy.of(own := coding(), towers(own), read_options=options)


@bt.register_scorer
@dataclass(frozen=True)
class Closest(bt.Scorer):
    kind = "closest"
    scale: float

    def pair_scores(self, inputs, actions):
        return -((inputs["numbers"] - self.scale * actions["numbers"].T) ** 2)
