"""The learner `rules`: the shallow tree with the highest estimated value."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.problem import Problem
from backtrail.learners.rows import CodedRows
from backtrail.learners.rules.growing import DEEPEST, MOST_ACTIONS, Grower, leaves_of
from backtrail.learners.stack import Stack
from backtrail.regression import AdditiveModel
from backtrail.spec import OptionError

RULES = "rules"
DEPTH = 2
_CORRECTION = 0.2
"""How much of the doubly robust correction counts. All of it makes the search fit noise."""
_LEAST_GAIN = 0.01
"""Among many actions: what a split must gain, as a share of the best action's usual lead."""
_PENALTY = 0.5
"""What a split must gain, in standard errors of the mean score."""


def checked_depth(depth: Any, flag: str) -> int:
    if isinstance(depth, bool) or str(depth) not in map(str, range(1, DEEPEST + 1)):
        raise OptionError(f"{flag} takes a whole number from 1 to {DEEPEST}, not {depth!r}.")
    return int(depth)


def depth_of(settings: Mapping[str, Any]) -> int:
    """From `--set`."""
    if unknown := settings.keys() - {"depth"}:
        raise OptionError(f"rules has no setting {min(unknown)!r}. Its only one is depth.")
    return checked_depth(settings.get("depth", DEPTH), "--set depth")


def fit_rules(problem: Problem, stack: Stack, depth: int) -> AdditiveModel:
    """`stack` is the problem's fit of the reward."""
    predicted = problem.rows.predict(problem.avoiding_untried(stack.model))[: len(problem.rows)]
    return Grower(problem.rows, depth).grow(*corrected(problem, stack, predicted))


def rules_among_many(
    rows: CodedRows, scores_at: Callable[[slice], Column], depth: int
) -> AdditiveModel:
    """The tree is found among a few actions, and then its leaves get the mean score of every action."""
    some, blocks = scores_at(rows.some), rows.blocks(len(rows))
    best, shortlist = some.min(axis=1, keepdims=True), []
    for _ in range(min(MOST_ACTIONS, rows.options)):
        shortlist.append(np.maximum(some, best).sum(axis=0).argmax())
        best = np.maximum(best, some[:, shortlist[-1:]])
    scores = np.concatenate([scores_at(block)[:, shortlist] for block in blocks], dtype=float)
    lead = float(np.mean(some.max(axis=1) - some.mean(axis=1)))
    tree = Grower(rows, depth).grow(scores, _LEAST_GAIN * lead)
    [forest], leaf = tree.forests, leaves_of(tree, rows)
    nodes = np.eye(len(forest.value))
    sums = sum(nodes[:, leaf[block]] * rows.weight[block] @ scores_at(block) for block in blocks)
    means = sums / np.maximum(np.bincount(leaf, rows.weight, len(nodes)), 1e-100)[:, None]
    nothing = AdditiveModel.constant(np.zeros(rows.options), tree.columns)
    return replace(
        nothing, forests=(replace(forest, value=nodes, loadings=means),), lookups=tree.lookups
    )


def corrected(problem: Problem, stack: Stack, predicted: Column) -> tuple[Column, float]:
    """Predicted values moved part of the way to the score matrix, and the penalty for a split."""
    rows = problem.rows
    least = 0.002 * float(np.ptp(predicted, axis=1).mean())
    if problem.looks_ahead or rows.grid is not None:
        return predicted, least
    advantages = replace(problem, kinds=()).advantages(problem.reward)  # No trees: they are slow.
    held_out = stack.predictions
    taken = np.arange(len(rows)), rows.action
    expected = held_out[taken] - held_out @ rows.counts / rows.counts.sum()
    residual = (advantages.taken - expected) * (advantages.weight > 0)
    correction = np.zeros(predicted.shape)
    correction[taken] = _CORRECTION * residual / np.maximum(advantages.propensity, 0.02)
    return predicted + correction, max(_PENALTY * correction.std() / np.sqrt(len(rows)), least)
