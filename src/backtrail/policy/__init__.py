"""Scorers, their coding and an acting rule: acting, saving and loading.

Only `network` and `direct` import JAX, and they are imported only for a policy that holds a network.
"""

from backtrail.policy.agents import DEFAULT
from backtrail.policy.carried import LearnerState
from backtrail.policy.decider import Component, Decider
from backtrail.policy.distribution import Distribution
from backtrail.policy.folder import check_writable, is_policy
from backtrail.policy.parser import RowError
from backtrail.policy.policy import Policy, load, mix
from backtrail.policy.policy_like import PolicyLike, as_policy, column_of, is_baseline, name_of
from backtrail.policy.scorer import Scorer, register_scorer
from backtrail.policy.scorers import Grid, Regression, WeightedSum

Learner = LearnerState

__all__ = [
    "DEFAULT",
    "Component",
    "Decider",
    "Distribution",
    "Grid",
    "Learner",
    "LearnerState",
    "Policy",
    "PolicyLike",
    "Regression",
    "RowError",
    "Scorer",
    "WeightedSum",
    "as_policy",
    "check_writable",
    "column_of",
    "is_baseline",
    "is_policy",
    "load",
    "mix",
    "name_of",
    "register_scorer",
]
