"""Scorers, their coding and an acting rule: acting, saving and loading.

Only `compiled` imports JAX, and only a network with images or a user's encoder imports that.
"""

from backtrail.policy.agents import DEFAULT
from backtrail.policy.carried import LearnerState
from backtrail.policy.distribution import Distribution
from backtrail.policy.folder import check_writable, is_policy
from backtrail.policy.mixing import mix
from backtrail.policy.network import Network
from backtrail.policy.offered import over_actions
from backtrail.policy.parser import RowError
from backtrail.policy.policy import Policy, load
from backtrail.policy.policy_like import PolicyLike, as_policy, column_of, is_baseline, name_of
from backtrail.policy.scorer import Scorer, register_scorer
from backtrail.policy.scorers import Grid, Regression, WeightedSum
from backtrail.policy.subpolicy import Component, Subpolicy
from backtrail.policy.towers import Tower, Towers

__all__ = [
    "DEFAULT",
    "Component",
    "Distribution",
    "Grid",
    "LearnerState",
    "Network",
    "Policy",
    "PolicyLike",
    "Regression",
    "RowError",
    "Scorer",
    "Subpolicy",
    "Tower",
    "Towers",
    "WeightedSum",
    "as_policy",
    "check_writable",
    "column_of",
    "is_baseline",
    "is_policy",
    "load",
    "mix",
    "name_of",
    "over_actions",
    "register_scorer",
]
