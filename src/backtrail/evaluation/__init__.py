"""Estimators, intervals and a verdict from logs alone; and choosing among candidates by them."""

from backtrail.evaluation.evaluating import evaluate
from backtrail.evaluation.intervals import Interval
from backtrail.evaluation.result import Evaluation

__all__ = ["Evaluation", "Interval", "evaluate"]
