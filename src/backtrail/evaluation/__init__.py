"""Estimators, intervals and a verdict from logs alone; and choosing among candidates by them."""

from typing import TYPE_CHECKING, Any

from backtrail.evaluation.evaluating import evaluate
from backtrail.evaluation.intervals import Interval
from backtrail.evaluation.result import Evaluation

if TYPE_CHECKING:
    from backtrail.evaluation.choosing import Choice, choose

__all__ = ["Choice", "Evaluation", "Interval", "choose", "evaluate"]


def __getattr__(name: str) -> Any:
    # These load on first use, so that evaluating does not wait for the training code.
    if name in ("Choice", "choose"):
        from backtrail.evaluation import choosing

        return getattr(choosing, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
