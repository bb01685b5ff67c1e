"""What a policy does and for whom it pays: rules, segments, importance and the curve of its budget."""

from backtrail.explanation.explaining import explain
from backtrail.explanation.result import Explanation

__all__ = ["Explanation", "explain"]
