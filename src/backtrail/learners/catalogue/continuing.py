"""Carrying an earlier policy over to the logs of a newer action table."""

from dataclasses import replace

import numpy as np

from backtrail.coding import Catalogue, Coding, with_catalogue
from backtrail.coding.fitting import FeatureStatistics
from backtrail.episodes import Column, Episodes
from backtrail.learners.continuing import is_mostly_known, pruned, relabelled
from backtrail.learners.rows import CodedRows
from backtrail.policy import Policy, Regression, Towers, WeightedSum
from backtrail.regression import AdditiveModel


def catalogue_coding(coding: Coding, episodes: Episodes, earlier: Coding | None) -> Coding:
    """With the episodes' table. Its labels are theirs alone, so that withdrawn actions are forgotten."""
    table, actions = episodes.action_table, episodes.spec.actions
    assert table is not None
    counts = np.bincount(episodes.action, minlength=len(table))
    coding = with_catalogue(coding.replace(actions=actions), table, counts)
    if earlier is None or (before := _fitting(earlier, coding)) is None:
        return coding
    assert coding.catalogue is not None
    found = FeatureStatistics.of(table.columns, len(table), table.features, before.coding.features)
    features = tuple(found.with_vocabulary(f, f.categories) for f in before.coding.features)
    catalogue = replace(
        coding.catalogue,
        coding=before.coding.replace(features=features),
        logged=counts + _carried(before.logged, before.over(table).known),
    )
    return coding.model_copy(update={"catalogue": catalogue})


def _fitting(earlier: Coding, coding: Coding) -> Catalogue | None:
    """The earlier catalogue, if it has the same features."""
    own, new = (
        each.catalogue and [(f.name, f.kind, f.shape) for f in each.catalogue.coding.features]
        for each in (earlier, coding)
    )
    return earlier.catalogue if own is not None and own == new else None


def earlier_scores(
    start: Policy | None, name: str, rows: CodedRows
) -> tuple[Towers | None, AdditiveModel | None]:
    """Its model of the actions' features, and its model with an output for each label."""
    if start is None or name not in start.subpolicies or is_mostly_known(rows, start):
        return None, None
    subpolicy, table = start.subpolicies[name], rows.episodes.action_table
    assert table is not None
    scorer, coding = subpolicy.components[0].scorer, subpolicy.coding
    before = _fitting(coding, rows.coding)
    bare = Catalogue.of_labels(table.key, getattr(coding.as_trained().actions, "labels", ()))
    known, of_features, by_label = bare.over(table).known, None, None
    for part in scorer.scorers if isinstance(scorer, WeightedSum) else [scorer]:
        if isinstance(part, Towers) and before is not None:
            is_ours = len(part.rows.layers) == len(part.actions.layers) == 1
            of_features = replace(part, own=_carried(part.own, known)) if is_ours else None
        elif isinstance(part, Regression):
            by_label = relabelled(pruned(part.model, rows), known)
    return of_features, by_label


def _carried(values: Column, known: Column) -> Column:
    """Each action's row of the earlier values, or zeros if it is new."""
    return np.concatenate([values, np.zeros_like(values[:1])])[known]
