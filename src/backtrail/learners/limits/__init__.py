"""Meeting budgets, shares and guardrails, by a price on each inside the policy."""

from backtrail.learners.limits.meeting import limits_of, meet_limits

__all__ = ["limits_of", "meet_limits"]
