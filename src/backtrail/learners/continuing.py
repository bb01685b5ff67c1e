"""An earlier policy's values, as one more model to stack."""

from dataclasses import replace

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.rows import CodedRows
from backtrail.policy import Grid, Policy, Regression
from backtrail.policy.scorer import NETWORK
from backtrail.regression import AdditiveModel

_MOST_FORESTS = 40


def holds_network(policy: Policy | None) -> bool:
    subpolicies = policy.subpolicies.values() if policy else ()
    return any(scorer.kind == NETWORK for subpolicy in subpolicies for scorer in subpolicy.scorers)


def is_mostly_known(rows: CodedRows, start: Policy) -> bool:
    """Rows that it learned from would flatter it in a stack, and they hold what it knows."""
    return bool(np.isin(rows.episodes.identity, start.trained_on).mean() > 0.5)


def earlier_values(start: Policy | None, name: str, rows: CodedRows) -> AdditiveModel | None:
    """With an output for each of the rows' options. New labels are taken to be average."""
    if start is None or name not in start.subpolicies or is_mostly_known(rows, start):
        return None
    scorer = start.subpolicies[name].components[0].scorer
    regression = scorer.scorer if isinstance(scorer, Grid) else scorer
    if not isinstance(regression, Regression):
        return None
    model = pruned(regression.model, rows)
    if isinstance(scorer, Grid) and rows.grid is not None:
        own = np.eye(model.outputs) - 1 / model.outputs
        doses = rows.coding.scale_actions(rows.grid[:, None])[:, 0]
        return model.times(np.array([np.interp(doses, scorer.points[:, 0], row) for row in own]))
    known = np.arange(rows.options)
    return relabelled(model, np.where(known < model.outputs, known, -1))


def relabelled(model: AdditiveModel, known: Column) -> AdditiveModel:
    """Its outputs less their mean, in the order of `known`. A new label, at -1, gets 0."""
    return model.mapped(
        lambda values: (values[..., known] - values.mean(axis=-1, keepdims=True)) * (known >= 0)
    )


def pruned(model: AdditiveModel, rows: CodedRows) -> AdditiveModel:
    """The forests that matter least become their means, so that nightly runs do not pile them up."""
    if len(model.forests) <= _MOST_FORESTS:
        return model
    bare = replace(model, intercept=0 * model.intercept, linear=0 * model.linear)
    parts = [rows.predict(replace(bare, forests=(each,)), rows.some) for each in model.forests]
    order = np.argsort([-part.var(axis=0).sum() for part in parts])
    kept = tuple(model.forests[place] for place in order[:_MOST_FORESTS])
    rest = sum(parts[place].mean(axis=0) for place in order[_MOST_FORESTS:])
    return replace(model, forests=kept).plus(rest)
