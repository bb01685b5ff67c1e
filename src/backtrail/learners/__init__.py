"""Learners that need no network: constants, linear models, trees, tables and rules."""

from backtrail.learners.cloning import clone_logger
from backtrail.learners.registry import find_learner, register_learner

__all__ = ["clone_logger", "find_learner", "register_learner"]
