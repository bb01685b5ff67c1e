"""A policy: networks, their feature coding and an acting rule, with a record of their training."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.policy import folder, summary
from backtrail.policy.decider import Decider
from backtrail.policy.decisions import joint_actions
from backtrail.policy.learner import Learner
from backtrail.spec import (
    Feature,
    LogError,
    LogSpec,
    OptionError,
    PolicyError,
    ReadOptions,
    import_extra,
    spell,
    suggest,
)

DEFAULT = "default"
"""The name of the decider for every agent that `policy_of` does not list."""

Location = str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """What `train` returns and `load` opens. It never changes; its methods give changed copies."""

    deciders: Mapping[str, Decider]
    policy_of: Mapping[str, str] = field(default_factory=dict)
    read_options: ReadOptions = field(default_factory=ReadOptions)
    gamma: float = 0.99
    trained_on: Column = field(default_factory=lambda: np.zeros(0, np.uint64))
    """The identities of the episodes that it learned from."""
    training: Mapping[str, Any] = field(default_factory=dict)
    learner: Learner | None = None

    def __post_init__(self) -> None:
        if not self.deciders:
            raise PolicyError("A policy needs at least one decider.")

    def act(self, rows: Any, *, probabilities: bool = False, seed: int | None = None) -> Any:
        """The rows, in their order, plus an action and its propensity for each.

        A pandas or Polars frame, an Arrow table, a dict of arrays, a list of row dicts or one row
        dict gives back the same kind. `probabilities` adds `p_<label>` for every action. `seed`
        fixes the draws of a policy that samples or explores.
        """
        return self._acting(rows, probabilities, seed)

    @cached_property
    def _acting(self) -> Any:
        from backtrail.policy.acting import Acting

        return Acting(self.replace())  # A copy, so that no reference cycle keeps weights alive.

    def name_for(self, agent: Any = None) -> str:
        """The name of the decider that acts for an agent."""
        name = DEFAULT if agent is None else self.policy_of.get(spell(agent), DEFAULT)
        if name in self.deciders:
            return name
        if agent is None and len(self.deciders) == 1:
            return next(iter(self.deciders))
        if agent is None:
            column, agents = self.read_options.agent or "agent", ", ".join(self.policy_of)
            raise LogError(
                f"This policy acts for several agents, so {column!r} is needed: {agents}."
            )
        hint = suggest(spell(agent), self.policy_of, "agents")
        raise LogError(f"This policy does not act for the agent {spell(agent)!r}. {hint}")

    def decider_for(self, agent: Any = None) -> Decider:
        return self.deciders[self.name_for(agent)]

    @cached_property
    def spec(self) -> LogSpec:
        """The features and actions of all its agents together."""
        codings, widest = (
            [decider.coding for decider in self.deciders.values()],
            dict[str, Feature](),
        )
        for feature in (feature for coding in codings for feature in coding.features):
            if feature.name not in widest or feature.size > widest[feature.name].size:
                widest[feature.name] = feature
        actions = joint_actions([coding.actions for coding in codings])
        return LogSpec(features=tuple(widest.values()), actions=actions)

    @property
    def has_memory(self) -> bool:
        return any(decider.has_memory for decider in self.deciders.values())

    @cached_property
    def version(self) -> str:
        """A hash of everything that decides its answers: coding, networks and acting rule."""
        description = [folder.describe(self.deciders), dict(self.policy_of)]
        digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
        for _, weights in sorted(folder.weights(self.deciders).items()):
            digest.update(weights.tobytes())
        return digest.hexdigest()[:12]

    def replace(self, **changes: Any) -> "Policy":
        return replace(self, **changes)

    def with_rule(self, sample: bool | None = None, explore: float | None = None) -> "Policy":
        """The same networks under another acting rule. What is not given stays as it is."""
        if sample is None and explore is None:
            return self
        return self.replace(
            deciders={name: d.with_rule(sample, explore) for name, d in self.deciders.items()}
        )

    def save(
        self,
        path: Location,
        *,
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
        extra_files: Mapping[str, Path] | None = None,
    ) -> None:
        """Write a folder, all or nothing. It replaces an earlier policy, but nothing else."""
        folder.save(self, path, storage_options, filesystem, extra_files or {})

    def to_torch(self, agent: Any = None) -> Any:
        """The trained networks as one `torch.nn.Module` in evaluation mode."""
        import_extra("torch", "torch")
        from backtrail.export.to_torch import TorchPolicy

        return TorchPolicy(self.decider_for(agent))

    def export_onnx(
        self,
        path: Location,
        *,
        mask: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
    ) -> dict[str, Any]:
        """Write one ONNX file from raw features to actions, and return what its metadata says.

        `mask` says whether it takes allowed actions; by default it does if the logs had them.
        """
        import_extra("onnx", "export")
        from backtrail.export.onnx import export_onnx

        return export_onnx(self, path, mask, storage_options, filesystem)

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)


def load(
    path: Location, *, storage_options: Mapping[str, Any] | None = None, filesystem: Any = None
) -> Policy:
    """Open a saved policy. Nothing in its folder is ever run or imported."""
    return Policy(**folder.load(path, storage_options, filesystem))


def mix(parts: Sequence[tuple[float, Policy]]) -> Policy:
    """The policy that follows each of these, decision by decision, with its share of the chance.

    They must share their coding. All else comes from the first.
    """
    if any(share < 0 for share, _ in parts) or not math.isclose(sum(s for s, _ in parts), 1):
        shares = [share for share, _ in parts]
        raise OptionError(f"The shares of a mixture must lie in 0..1 and sum to 1, not {shares}.")
    first, policies = parts[0][1], [policy for _, policy in parts]
    if any(
        p.deciders.keys() != first.deciders.keys() or p.policy_of != first.policy_of
        for p in policies
    ):
        raise PolicyError("Only policies for the same agents can be mixed.")
    deciders = {
        name: _mix([(share, policy.deciders[name]) for share, policy in parts if share])
        for name in first.deciders
    }
    trained_on = np.unique(np.concatenate([policy.trained_on for policy in policies]))
    return first.replace(deciders=deciders, trained_on=trained_on)


def _mix(parts: Sequence[tuple[float, Decider]]) -> Decider:
    first = parts[0][1]
    if any(decider.coding != first.coding for _, decider in parts):
        raise PolicyError("Only policies that code features and actions alike can be mixed.")
    explore = first.explore
    if any(decider.explore != explore for _, decider in parts):
        if first.coding.actions.kind != "discrete":
            raise PolicyError("Policies with continuous actions must explore alike to be mixed.")
        # The uniform shares pool into one, and the networks divide what is left.
        explore = sum(share * decider.explore for share, decider in parts)
        parts = [(share * (1 - d.explore) / (1 - explore), d) for share, d in parts]
    components = tuple(
        replace(component, share=share * component.share)
        for share, decider in parts
        for component in decider.components
        if share
    )
    return Decider(first.coding, components, explore)
