"""The scorers that these learners make, and their sums."""

from collections.abc import Iterable

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.catalogue import towers
from backtrail.learners.rows import CodedRows
from backtrail.policy import Regression, Towers, WeightedSum, over_actions
from backtrail.regression import weighted_sum

Values = Regression | Towers | WeightedSum
"""A value for each option: by label, by the actions' features, or the sum of one of each."""


def summed(terms: Iterable[tuple[float, Values]]) -> Values:
    """The sum of weight times scorer."""
    parts = [
        (weight, part)
        for weight, each in terms
        for part in (each.scorers if isinstance(each, WeightedSum) else [each])
    ]
    by_label = [(weight, part.model) for weight, part in parts if isinstance(part, Regression)]
    by_features = [(weight, part) for weight, part in parts if isinstance(part, Towers) and weight]
    if not by_features:
        return Regression(weighted_sum(by_label))
    if not any(weight for weight, _ in by_label):
        return towers.total(by_features)
    return WeightedSum((1.0, 1.0), (towers.total(by_features), Regression(weighted_sum(by_label))))


def scores_at(rows: CodedRows, scorer: Values, chosen: Column | slice) -> Column:
    """Of every option, at these observations."""
    if isinstance(scorer, Regression):
        return rows.predict(scorer.model, chosen)
    assert rows.coding.catalogue is not None
    offered = over_actions(scorer, rows.coding.catalogue.inputs, rows.options)
    return np.asarray(offered.scores(towers.taking(rows.inputs, chosen)))
