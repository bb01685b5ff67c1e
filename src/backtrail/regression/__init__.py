"""Ridge regression and boosted trees, fitted into one model of plain arrays."""

from backtrail.regression.boosting import first_rounds, fit_boosting, fit_classifier, rounds_of
from backtrail.regression.forest import Forest, grow_tree
from backtrail.regression.model import AdditiveModel, Lookup, design, indicators, weighted_sum
from backtrail.regression.ridge import fit_ridge
from backtrail.regression.sparse import fit_sparse
from backtrail.regression.stacking import stacking_weights

__all__ = [
    "AdditiveModel",
    "Forest",
    "Lookup",
    "design",
    "first_rounds",
    "fit_boosting",
    "fit_classifier",
    "fit_ridge",
    "fit_sparse",
    "grow_tree",
    "indicators",
    "rounds_of",
    "stacking_weights",
    "weighted_sum",
]
