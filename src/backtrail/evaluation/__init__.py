"""Estimators, intervals and a verdict from logs alone."""

from backtrail.evaluation.evaluating import evaluate
from backtrail.evaluation.intervals import Interval
from backtrail.evaluation.result import Evaluation

__all__ = ["Evaluation", "Interval", "evaluate"]
