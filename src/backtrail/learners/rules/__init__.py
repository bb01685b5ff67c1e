"""Policies that a person can read: one shallow tree, found by exact search."""

from backtrail.learners.rules.fitting import RULES, depth_of, fit_rules, rules_among_many
from backtrail.learners.rules.wording import as_lines, rules_of

__all__ = ["RULES", "as_lines", "depth_of", "fit_rules", "rules_among_many", "rules_of"]
