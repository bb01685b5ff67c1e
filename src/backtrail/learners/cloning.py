"""A quick copy of the logging policy."""

from dataclasses import replace

import numpy as np

from backtrail.coding import KNOWN
from backtrail.episodes import Column
from backtrail.learners.catalogue import towers
from backtrail.learners.catalogue.bases import Side
from backtrail.learners.record import learned_from
from backtrail.learners.rows import MOST_INDICATORS, CodedRows
from backtrail.learners.sample import sample_users
from backtrail.learners.values import needs_network, rows_by_policy
from backtrail.logs import Logs
from backtrail.policy import Component, Policy, Regression, Scorer, Subpolicy
from backtrail.regression import fit_ridge
from backtrail.spec import TrainOptions

_MOST_BOOSTED = 32


def clone_logger(logs: Logs, options: TrainOptions) -> Policy | None:
    """The policy that draws labels with the chances that boosted trees find in the log.

    Among many labels, or with an action table, the chances are the same for every row. None where
    a copy takes a network, which `bc` trains: for numbers, images, memory, and a few labels of
    which each row allows only some.
    """
    if logs.spec.actions.kind != "discrete" or needs_network(logs.spec, options):
        return None
    sample, subpolicies = sample_users(logs, options.memory), {}
    policy_of: dict[str, str] = {}
    for name, agents, rows in rows_by_policy(sample, options):
        if rows.options > _MOST_BOOSTED or rows.coding.catalogue is not None:
            scorer = _popularity(rows)
        elif rows.allowed is None:
            scorer = Regression(rows.logger)
        else:
            return None
        own = Subpolicy(rows.coding, (Component(scorer, sample=True),))
        subpolicies[name] = own.over(t.current()) if (t := rows.episodes.action_table) else own
        policy_of |= dict.fromkeys(agents, name)
    record = {"algorithm": "clone", "rows": logs.rows, "updates": 0}
    policy = Policy(subpolicies, policy_of, logs.options, options.gamma, training=record)
    return learned_from(policy, sample)


def _popularity(rows: CodedRows) -> Scorer:
    """The log of how often each action was taken, beside how often an even draw would have taken it."""
    allowed = rows.episodes.allowed
    offered = np.ones(rows.options) if allowed is None else allowed.sum(axis=0)
    taken, even = rows.counts, offered * rows.counts.sum() / offered.sum()
    if (catalogue := rows.coding.catalogue) is None:
        return Regression(rows.constant(_excess(taken, even)))
    even = even * ((taken > 0) | (allowed is not None))  # The table may list actions yet to come.
    basis = Side(catalogue.inputs, even, MOST_INDICATORS, False).linear
    line = fit_ridge(basis.columns.values, np.log((taken + 0.5) / (even + 0.5)), even)
    expected = even * np.exp(line.predict(basis.columns.values)[:, 0])
    by_id = (np.bincount(catalogue.inputs[KNOWN], each, rows.options) for each in (taken, expected))
    of_rows = towers.constant(np.ones(1), rows.inputs)
    model = towers.product(of_rows, towers.times(basis.tower, line.linear, line.intercept), 0)
    return replace(model, own=_excess(*by_id)[:, None])


def _excess(taken: Column, expected: Column) -> Column:
    """The log of their ratio, shrunk as far as Poisson noise explains it."""
    variance = ((taken - expected) ** 2 - taken).sum() / (expected @ expected)
    prior = 1 / max(variance, 1e-6)
    return np.asarray(np.log((taken + prior) / (expected + prior)))
