"""Learning over an action table: one model of a row and an action's features, for all actions."""

from backtrail.learners.catalogue.continuing import catalogue_coding, earlier_scores
from backtrail.learners.catalogue.fitting import fit_catalogue

__all__ = ["catalogue_coding", "earlier_scores", "fit_catalogue"]
