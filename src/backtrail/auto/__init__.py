"""The default: train candidates, and choose among them."""

from backtrail.auto.choosing import Choice, choose

__all__ = ["Choice", "choose"]
