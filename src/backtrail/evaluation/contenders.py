"""Until `auto` and `explain` have moved."""

from typing import Any

from backtrail.evaluation.target import TargetPolicy


def Contender(name: str, policy: Any) -> TargetPolicy:
    return TargetPolicy(name, [policy])
