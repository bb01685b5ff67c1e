"""The networks, coding and acting rule of one group of agents."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from backtrail.coding import ACTION, REWARD, Coding
from backtrail.episodes import Column, Episodes, View
from backtrail.models import Actor, ActorConfig
from backtrail.policy.distribution import Distribution
from backtrail.policy.forward import Arrays, Forward
from backtrail.policy.history import over_episodes
from backtrail.policy.rows import RowCoder
from backtrail.policy.rule import Rule
from backtrail.spec import LogError, LogSpec, OptionError


@dataclass(frozen=True, eq=False, repr=False)
class Component:
    """One network of a mixture: greedy, or with `sample` drawing from its own distribution."""

    config: ActorConfig
    actor: Actor
    share: float = 1.0
    sample: bool = False

    @cached_property
    def forward(self) -> Forward:
        return Forward(self.actor, self.config.recurrent)


@dataclass(frozen=True, eq=False, repr=False)
class Decider:
    """Turns coded inputs into a distribution over actions. See `Rule` for what `explore` means."""

    coding: Coding
    components: tuple[Component, ...]
    explore: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.explore <= 1:
            raise OptionError(f"explore must lie in 0..1, not {self.explore}.")
        shares = [component.share for component in self.components]
        if not all(share > 0 for share in shares) or not math.isclose(sum(shares), 1, rel_tol=1e-6):
            raise OptionError(
                f"The shares of a mixture must be above 0 and sum to 1, not {shares}."
            )

    @property
    def spec(self) -> LogSpec:
        return LogSpec(features=self.coding.features, actions=self.coding.actions)

    @cached_property
    def rule(self) -> Rule:
        total = sum(component.share for component in self.components)
        shares = tuple(component.share / total for component in self.components)
        sample = tuple(component.sample for component in self.components)
        return Rule(self.coding.actions, shares, sample, float(self.explore))

    @cached_property
    def rows(self) -> RowCoder:
        """Raw JSON rows to coded columns, and actions back to labels."""
        return RowCoder(self.coding)

    @cached_property
    def input_names(self) -> list[dict[str, str]]:
        """For each component, the key in `views` of each of its own inputs.

        That is the input's own name, unless an earlier component means another view by it.
        """
        first: dict[str, View] = {}
        return [
            {
                name: name if first.setdefault(name, view) == view else f"{name}.{place}"
                for name, view in component.config.views.items()
            }
            for place, component in enumerate(self.components)
        ]

    @cached_property
    def views(self) -> dict[str, View]:
        """The inputs of `distribution`, as views over the columns of `Coding.encode_episodes`."""
        return {
            key: component.config.views[name]
            for component, names in zip(self.components, self.input_names, strict=True)
            for name, key in names.items()
        }

    @cached_property
    def recurrent(self) -> bool:
        return any(component.config.recurrent for component in self.components)

    @cached_property
    def has_memory(self) -> bool:
        """Whether a decision depends on the episode's earlier rows."""
        return self.recurrent or any(view.before for view in self.views.values())

    @property
    def sees_actions(self) -> bool:
        return any(view.column == ACTION for view in self.views.values())

    @property
    def sees_rewards(self) -> bool:
        return any(view.column == REWARD for view in self.views.values())

    def initial_state(self, batch: int) -> Arrays:
        """The state before an episode's first row: empty unless a component is recurrent."""
        return {
            f"{place}.{name}": np.array(values)
            for place, component in enumerate(self.components)
            for name, values in component.actor.initial_state(batch).items()
        }

    def outputs(
        self, inputs: Mapping[str, Column], state: Mapping[str, Column], allowed: Column | None
    ) -> tuple[list[Arrays], Arrays]:
        """What each network gives for one step, before the acting rule, and the next state."""
        outputs, next_state = [], {}
        for place, (component, names) in enumerate(
            zip(self.components, self.input_names, strict=True)
        ):
            prefix = f"{place}."
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            output, own = component.forward({k: inputs[v] for k, v in names.items()}, own, allowed)
            outputs.append(output)
            for name, values in own.items():
                next_state[prefix + name] = values
        return outputs, next_state

    def distribution(
        self,
        inputs: Mapping[str, Column],
        state: Mapping[str, Column],
        allowed: Column | None = None,
    ) -> tuple[Distribution, Arrays]:
        """One step for a batch: `inputs` by the names in `views`, `allowed` as (rows, labels)."""
        if allowed is not None and not (some := allowed.any(axis=1)).all():
            raise LogError(f"Row {some.argmin() + 1} allows none of the policy's actions.")
        outputs, state = self.outputs(inputs, state, allowed)
        return self.rule(outputs, allowed), state

    def distribution_over(
        self, episodes: Episodes, unseen: Counter[str] | None = None
    ) -> Distribution:
        """At every entry of `episodes.observations()`, with history from the logged actions.

        Labels are this decider's, whatever the episodes' are. Where the log allows none of them,
        the decider chooses among them all.
        """
        return over_episodes(self, episodes, unseen)

    def with_rule(self, sample: bool | None = None, explore: float | None = None) -> "Decider":
        components = self.components
        if sample is not None:
            components = tuple(replace(component, sample=sample) for component in components)
        return Decider(self.coding, components, self.explore if explore is None else explore)

    def describe_rule(self) -> str:
        kinds = [
            (f"{component.share:.0%} " if len(self.components) > 1 else "")
            + ("sampled" if component.sample else "greedy")
            for component in self.components
        ]
        return " + ".join(kinds) + (f", explore {self.explore:g}" if self.explore else "")

    def __repr__(self) -> str:
        return f"<Decider: {self.describe_rule()}>"
