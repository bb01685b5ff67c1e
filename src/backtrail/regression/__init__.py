"""Ridge regression, boosted trees and models of interactions, fitted into plain arrays."""

from backtrail.regression.boosting import first_rounds, fit_boosting, fit_classifier, rounds_of
from backtrail.regression.forest import Forest, grow_tree
from backtrail.regression.interactions import Columns, Interactions, Taken
from backtrail.regression.model import AdditiveModel, Lookup, design, indicators, weighted_sum
from backtrail.regression.random_effects import fit_random_effects, shrunk_effects
from backtrail.regression.ridge import fit_ridge
from backtrail.regression.sparse import fit_sparse
from backtrail.regression.stacking import stacking_weights
from backtrail.regression.two_towers import Perceptron, fit_two_towers

__all__ = [
    "AdditiveModel",
    "Columns",
    "Forest",
    "Interactions",
    "Lookup",
    "Perceptron",
    "Taken",
    "design",
    "first_rounds",
    "fit_boosting",
    "fit_classifier",
    "fit_random_effects",
    "fit_ridge",
    "fit_sparse",
    "fit_two_towers",
    "grow_tree",
    "indicators",
    "rounds_of",
    "shrunk_effects",
    "stacking_weights",
    "weighted_sum",
]
