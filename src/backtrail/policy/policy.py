"""A policy: scorers, their feature coding and an acting rule, with a record of their training."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.coding import Coding
from backtrail.episodes import ActionTable, Column, Episodes
from backtrail.policy import folder, summary
from backtrail.policy.act_options import ActOptions
from backtrail.policy.acting import Acting
from backtrail.policy.action_tables import listed, read_table_for, warn_of_changes
from backtrail.policy.agents import DEFAULT, Agents
from backtrail.policy.carried import Deferred, LearnerState
from backtrail.policy.distribution import Distribution
from backtrail.policy.scorer import Scorer, check_registered
from backtrail.policy.stored import store_subpolicies
from backtrail.policy.subpolicy import Component, Subpolicy
from backtrail.spec import LogSpec, PolicyError, ReadOptions, import_extra
from backtrail.spec.plain import plain
from backtrail.storage import AnyPath, Location, StorageOptions


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A rule that chooses an action for each row. `train` returns one, and `load` opens one.

    It never changes: its methods give changed copies.
    """

    subpolicies: Mapping[str, Subpolicy]
    policy_of: Mapping[str, str] = field(default_factory=dict)
    """With several agents, the name of the part of the policy that acts for each."""
    read_options: ReadOptions = field(default_factory=ReadOptions)
    gamma: float = 0.99
    """The discount that it was trained with: how much a reward one step later counts."""
    trained_on: Column = field(default_factory=lambda: np.zeros(0, np.uint64))
    """The identities of the episodes that it learned from."""
    training: Mapping[str, Any] = field(default_factory=dict)
    """A record of its training: the algorithm, its settings and, from `auto`, the verdict."""
    learner: LearnerState | None = None
    """What training needs in order to continue from this policy, if it kept any."""
    stages: Sequence["Policy"] = ()
    """Fits on fewer users, earliest first. They stand in for it on episodes that it learned from."""
    fingerprints: Column = field(default_factory=lambda: np.zeros(0, np.uint64))
    """A hash of the features of each row that it learned from, in order of size."""

    def __post_init__(self) -> None:
        if not self.subpolicies:
            raise PolicyError("A policy needs at least one subpolicy.")

    @classmethod
    def of(cls, coding: Coding, scorer: Scorer, **fields: Any) -> "Policy":
        """The greedy policy of one scorer, for every agent. Keywords set its other fields."""
        return cls({DEFAULT: Subpolicy(coding, (Component(scorer),))}, **fields)

    def act(
        self,
        rows: Any,
        *,
        probabilities: bool = False,
        scores: bool = False,
        at_most: Mapping[Any, int] | None = None,
        seed: int | None = None,
        action_table: Any = None,
    ) -> Any:
        """Choose an action for each row.

        Args:
            rows: A pandas or Polars frame, an Arrow table, a dict of arrays, a list of row dicts or
                one row dict, with the features that the policy was trained on.
            probabilities: Add `p_<label>`, the chance of each action.
            scores: Add `score_<label>`, the predicted value of each action.
            at_most: The most rows that may get an action, as in `{"mail": 500}`. It goes to those
                that gain most.
            seed: Fixes the draws of a policy that samples or explores.
            action_table: A newer table of the actions to choose among. To act often with one
                table, call `with_action_table` once.

        Returns:
            The same kind of table or row, in the same order, with the action and its propensity:
            the chance that it had of being chosen.

        Example:
            ```python
            import backtrail as bt

            policy = bt.load("policy")
            print(policy.act({"visit": 2, "plan": "basic", "engagement": 3, "recent_discounts": 0}))
            ```
        """
        if action_table is not None:
            self = self.with_action_table(listed(action_table))
        asked = ActOptions(self.agents, self.training, probabilities, scores, at_most, seed)
        return self._acting(rows, asked)

    @cached_property
    def _acting(self) -> Acting:
        return Acting(self.agents)

    @cached_property
    def agents(self) -> Agents:
        return Agents(self.subpolicies, self.policy_of, self.read_options)

    def name_for(self, agent: Any = None) -> str:
        """The name of the subpolicy that acts for an agent."""
        return self.agents.name_for(agent)

    def subpolicy_for(self, agent: Any = None) -> Subpolicy:
        return self.subpolicies[self.name_for(agent)]

    def distributions_over(self, episodes: Episodes) -> Iterator[tuple[Column, Distribution]]:
        """For each subpolicy: its places among `episodes.observations()`, and what it does there."""
        return self.agents.distributions_over(episodes)

    @property
    def spec(self) -> LogSpec:
        """The features and actions of all its agents together."""
        return self.agents.spec

    @property
    def has_memory(self) -> bool:
        return self.agents.has_memory

    @cached_property
    def version(self) -> str:
        """A hash of everything that decides its answers: coding, scorers and acting rule."""
        arrays: dict[str, Column] = {}
        description = [store_subpolicies(self.subpolicies, arrays), dict(self.policy_of)]
        digest = hashlib.sha256(json.dumps(description, sort_keys=True, default=plain).encode())
        for name in sorted(arrays):
            digest.update(arrays[name].tobytes())
        return digest.hexdigest()[:12]

    def replace(self, **changes: Any) -> "Policy":
        """A copy with some attributes changed.

        Args:
            **changes: The new values, by attribute.
        """
        return replace(self, **changes)

    def with_rule(self, sample: bool | None = None, explore: float | None = None) -> "Policy":
        """The same policy with another way of choosing. What is not given stays as it is.

        Args:
            sample: True to draw from the policy's own distribution, and false to take its best.
            explore: The share of decisions that try another action. For a continuous action, the
                standard deviation of the noise, as a share of half its range.
        """
        if sample is None and explore is None:
            return self
        return self.replace(
            subpolicies={
                name: d.with_rule(sample, explore) for name, d in self.subpolicies.items()
            },
            stages=Deferred(lambda: [stage.with_rule(sample, explore) for stage in self.stages]),
        )

    def with_action_table(
        self, action_table: Any, *, storage_options: StorageOptions = None
    ) -> "Policy":
        """The same policy, choosing among the actions of a newer table, with no retraining.

        An action that it knows keeps the effect that was learned for it. A new one gets what its
        features predict, and one that the table no longer lists is never chosen.

        Args:
            action_table: A path, a frame or a list of dicts, with a row for each action and the
                columns that the policy was trained with.
            storage_options: Settings for a path in cloud storage.
        """
        if not isinstance(table := action_table, ActionTable):
            table = read_table_for(self.agents, action_table, storage_options)
        newer = over_table(self, table)
        warn_of_changes(self.agents, newer.agents)
        return newer

    @property
    def action_table(self) -> ActionTable | None:
        """The actions that it chooses among and their features, if it has such a table."""
        return self.agents.action_table

    def save(
        self,
        path: AnyPath,
        *,
        storage_options: StorageOptions = None,
        filesystem: Any = None,
        extra_files: Mapping[str, Path] | None = None,
    ) -> None:
        """Write it as a folder, all or nothing. It replaces an earlier policy, but nothing else.

        Args:
            path: The folder's path or URL.
            storage_options: Settings for a path in cloud storage, such as its region.
            filesystem: A PyArrow or fsspec file system to use for the path.
            extra_files: Files to copy into the folder, by the name that each is to have there.
        """
        for subpolicy in self.subpolicies.values():
            check_registered(subpolicy.scorers)
        folder.save(vars(self), Location(path, storage_options, filesystem), extra_files or {})

    def to_torch(self, agent: Any = None) -> Any:
        """The policy as one `torch.nn.Module` in evaluation mode.

        Args:
            agent: With several agents, the one whose part is wanted.
        """
        import_extra("torch", "torch")
        from backtrail.export.to_torch import TorchPolicy

        name = self.name_for(agent)
        return TorchPolicy(self.subpolicies[name], self.agents.parsers[name])

    def export_onnx(
        self,
        path: AnyPath,
        *,
        mask: bool | None = None,
        storage_options: StorageOptions = None,
        filesystem: Any = None,
    ) -> dict[str, Any]:
        """Write one ONNX file from raw features to actions, and return what its metadata says.

        If the policy has an action table, the file takes the candidates as inputs too.

        Args:
            path: The file to write.
            mask: Whether it takes the allowed actions. By default it does if the logs had them.
            storage_options: Settings for a path in cloud storage, such as its region.
            filesystem: A PyArrow or fsspec file system to use for the path.
        """
        import_extra("onnx", "export")
        from backtrail.export.onnx import export_onnx

        return export_onnx(self, Location(path, storage_options, filesystem), mask)

    def export_sql(
        self,
        path: AnyPath | None = None,
        *,
        mask: bool | None = None,
        storage_options: StorageOptions = None,
        filesystem: Any = None,
    ) -> str:
        """One SELECT from a table named `rows`: its columns, and the greedy action.

        Constant, linear, tree and rule policies have one.

        Args:
            path: A file to write the query to. It is returned in any case.
            mask: Whether it reads the allowed actions. By default it does if the logs had them.
            storage_options: Settings for a path in cloud storage, such as its region.
            filesystem: A PyArrow or fsspec file system to use for the path.
        """
        from backtrail.export.sql import export_sql

        location = None if path is None else Location(path, storage_options, filesystem)
        return export_sql(self, location, mask)

    def __repr__(self) -> str:
        return summary.as_text(self.version, self._facts())

    def _repr_html_(self) -> str:
        return summary.as_html(self.version, self._facts())

    def _facts(self) -> summary.Facts:
        return summary.facts(self.agents, self.gamma, self.training)


def over_table(policy: Policy, table: ActionTable) -> Policy:
    """`with_action_table`, without a look at what has changed."""
    return policy.replace(
        subpolicies=policy.agents.over(table).subpolicies,
        stages=Deferred(lambda: [over_table(stage, table) for stage in policy.stages]),
    )


def load(
    path: AnyPath, *, storage_options: StorageOptions = None, filesystem: Any = None
) -> Policy:
    """Open a saved policy. Nothing in its folder is ever run or imported.

    Args:
        path: The folder's path or URL.
        storage_options: Settings for a path in cloud storage, such as its region.
        filesystem: A PyArrow or fsspec file system to use for the path.

    Example:
        ```python
        import backtrail as bt

        print(bt.load("policy"))
        ```
    """
    return folder.load(Location(path, storage_options, filesystem), Policy)
