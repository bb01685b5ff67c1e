"""Trained networks, their coding and an acting rule: acting, saving, loading and export."""

from backtrail.policy.decider import Component, Decider
from backtrail.policy.distribution import Distribution
from backtrail.policy.folder import check_writable, is_policy
from backtrail.policy.learner import Learner
from backtrail.policy.policy import DEFAULT, Policy, load, mix
from backtrail.policy.rows import RowError

__all__ = [
    "DEFAULT",
    "Component",
    "Decider",
    "Distribution",
    "Learner",
    "Policy",
    "RowError",
    "check_writable",
    "is_policy",
    "load",
    "mix",
]
