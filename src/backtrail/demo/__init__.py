"""A built-in process with exactly known values."""

from backtrail.demo.environment import ENVIRONMENT, ShopEnvironment
from backtrail.demo.process import FEATURES, OFFERS, ROLES, Process, simulate, true_value

__all__ = [
    "ENVIRONMENT",
    "FEATURES",
    "OFFERS",
    "ROLES",
    "Process",
    "ShopEnvironment",
    "simulate",
    "true_value",
]
