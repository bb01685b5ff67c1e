"""One policy out of several, each of which decides a share of the time."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from backtrail.episodes import Column
from backtrail.policy.policy import Policy
from backtrail.policy.subpolicy import Subpolicy
from backtrail.spec import OptionError, PolicyError


def mix(parts: Sequence[tuple[float, Policy]]) -> Policy:
    """The policy that follows each of these, decision by decision, with its share of the chance.

    They must share their coding. All else comes from the first.
    """
    if any(share < 0 for share, _ in parts) or not math.isclose(sum(s for s, _ in parts), 1):
        shares = [share for share, _ in parts]
        raise OptionError(f"The shares of a mixture must lie in 0..1 and sum to 1, not {shares}.")
    first, policies = parts[0][1], [policy for _, policy in parts]
    if any(
        p.subpolicies.keys() != first.subpolicies.keys() or p.policy_of != first.policy_of
        for p in policies
    ):
        raise PolicyError("Only policies for the same agents can be mixed.")
    subpolicies = {
        name: _mix([(share, policy.subpolicies[name]) for share, policy in parts if share])
        for name in first.subpolicies
    }
    trained_on = np.unique(np.concatenate([policy.trained_on for policy in policies]))
    rows = _most_repeats([policy.fingerprints for policy in policies])
    return first.replace(
        subpolicies=subpolicies, trained_on=trained_on, fingerprints=rows, stages=()
    )


def _most_repeats(each: Sequence[Column]) -> Column:
    """The union of sorted arrays, with every value as often as any one of them has it."""
    values = np.unique(np.concatenate(each))
    counts = [own.searchsorted(values, "right") - own.searchsorted(values) for own in each]
    return np.repeat(values, np.max(counts, axis=0))


def _mix(parts: Sequence[tuple[float, Subpolicy]]) -> Subpolicy:
    first = parts[0][1]
    if any(subpolicy.coding != first.coding for _, subpolicy in parts):
        raise PolicyError("Only policies that code features and actions alike can be mixed.")
    explore = first.explore
    if any(subpolicy.explore != explore for _, subpolicy in parts):
        if first.coding.actions.kind != "discrete":
            raise PolicyError("Policies with continuous actions must explore alike to be mixed.")
        # The uniform shares pool into one, and the scorers divide what is left.
        explore = sum(share * subpolicy.explore for share, subpolicy in parts)
        parts = [(share * (1 - d.explore) / (1 - explore), d) for share, d in parts]
    components = tuple(
        replace(component, share=share * component.share)
        for share, subpolicy in parts
        for component in subpolicy.components
        if share
    )
    return Subpolicy(first.coding, components, explore)
