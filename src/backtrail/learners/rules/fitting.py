"""The learner `rules`: the shallow tree with the highest estimated value."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.learners.problem import Problem
from backtrail.learners.rules.growing import DEEPEST, Grower
from backtrail.learners.stack import Stack
from backtrail.regression import AdditiveModel
from backtrail.spec import OptionError

RULES = "rules"
DEPTH = 2
_CORRECTION = 0.2
"""How much of the doubly robust correction counts. All of it makes the search fit noise."""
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


def corrected(problem: Problem, stack: Stack, predicted: Column) -> tuple[Column, float]:
    """Predicted values moved part of the way to the score matrix, and the penalty for a split."""
    rows = problem.rows
    least = 0.002 * float(np.ptp(predicted, axis=1).mean())
    if problem.looks_ahead or rows.grid is not None or len(problem.personalised) < rows.options:
        return predicted, least
    advantages = replace(problem, kinds=()).advantages(problem.reward)  # No trees: they are slow.
    held_out = stack.predictions
    taken = np.arange(len(rows)), rows.action
    expected = held_out[taken] - held_out @ rows.counts / rows.counts.sum()
    residual = (advantages.taken - expected) * (advantages.weight > 0)
    correction = np.zeros(predicted.shape)
    correction[taken] = _CORRECTION * residual / np.maximum(advantages.propensity, 0.02)
    return predicted + correction, max(_PENALTY * correction.std() / np.sqrt(len(rows)), least)
