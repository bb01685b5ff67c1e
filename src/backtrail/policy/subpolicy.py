"""The scorers, coding and acting rule of one group of agents."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.coding import ACTION, REWARD, Coding
from backtrail.episodes import ActionTable, Column, View
from backtrail.policy.decisions import PREFERENCE, PROBABILITY, SCORE, Decisions
from backtrail.policy.distribution import Distribution
from backtrail.policy.offered import over_actions, reads_actions
from backtrail.policy.rule import Rule, best_labels
from backtrail.policy.scorer import Arrays, Scorer, below
from backtrail.spec import LogError, LogSpec, OptionError, PolicyError


@dataclass(frozen=True, eq=False, repr=False)
class Component:
    """One scorer of a mixture: greedy, or with `sample` drawing from its own distribution."""

    scorer: Scorer
    share: float = 1.0
    sample: bool = False
    offsets: Scorer | None = None
    """Added to the scores before the choice: minus each action's cost, at the price of a limit."""

    def __post_init__(self) -> None:
        if self.scorer.sample is not None:
            object.__setattr__(self, "sample", self.scorer.sample)


@dataclass(frozen=True, eq=False, repr=False)
class Subpolicy:
    """Turns coded inputs into a distribution over actions. See `Rule` for what `explore` means."""

    coding: Coding
    components: tuple[Component, ...]
    explore: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.explore <= 1:
            raise OptionError(f"explore must lie in 0..1, not {self.explore}.")
        if self.coding.catalogue is None and self.reads_actions:
            raise PolicyError("A scorer of actions' features needs logs with an action table.")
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
        temperatures = tuple(component.scorer.temperature for component in self.components)
        rarity = None
        if (catalogue := self.coding.catalogue) is not None and catalogue.logged.any():
            rarity = catalogue.rarities[catalogue.known + 1]
        return Rule(self.coding.actions, shares, sample, temperatures, float(self.explore), rarity)

    @cached_property
    def scorers(self) -> list[Scorer]:
        """Each scorer once, though several components may hold it at different offsets."""
        every = [c.scorer for c in self.components] + [c.offsets for c in self.components]
        return list({id(scorer): scorer for scorer in every if scorer is not None}.values())

    @cached_property
    def offered(self) -> list[Scorer]:
        """`scorers`, each with one score for every action of the policy's table, if it has one."""
        if (catalogue := self.coding.catalogue) is None:
            return self.scorers
        if catalogue.is_as_trained and not self.reads_actions:
            return self.scorers
        return self.scorers_over(catalogue.inputs)

    @cached_property
    def reads_actions(self) -> bool:
        return any(map(reads_actions, self.scorers))

    def scorers_over(self, actions: Arrays) -> list[Scorer]:
        """`scorers` for these coded actions."""
        trained, added = self.coding.as_trained().actions.size, {at for _, at in self.places}
        return [
            over_actions(scorer, actions, trained, place in added)
            for place, scorer in enumerate(self.scorers)
        ]

    def over(self, table: ActionTable) -> "Subpolicy":
        """The same scorers and rule, for the actions of this table."""
        return replace(self, coding=self.coding.over(table))

    @cached_property
    def places(self) -> list[tuple[int, int | None]]:
        """For each component, where its scorer and its offsets stand in `scorers`."""
        place = {id(scorer): at for at, scorer in enumerate(self.scorers)}
        return [(place[id(c.scorer)], place.get(id(c.offsets))) for c in self.components]

    @cached_property
    def input_names(self) -> list[dict[str, str]]:
        """For each scorer, the key in `views` of each of its own inputs.

        That is the input's own name, unless an earlier scorer means another view by it.
        """
        first: dict[str, View] = {}
        return [
            {
                name: name if first.setdefault(name, view) == view else f"{name}.{place}"
                for name, view in scorer.views(self.coding).items()
            }
            for place, scorer in enumerate(self.scorers)
        ]

    @cached_property
    def views(self) -> dict[str, View]:
        """The inputs of `distribution`, as views over the columns of `Coding.encode_episodes`."""
        return {
            names[name]: view
            for scorer, names in zip(self.scorers, self.input_names, strict=True)
            for name, view in scorer.views(self.coding).items()
        }

    @cached_property
    def _labels(self) -> int:
        return len(getattr(self.coding.actions, "labels", ()))

    @cached_property
    def recurrent(self) -> bool:
        return bool(self.initial_state(1))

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
        """The state before an episode's first row: empty unless a scorer is recurrent."""
        return {
            f"{place}.{name}": values
            for place, scorer in enumerate(self.scorers)
            for name, values in scorer.initial_state(batch).items()
        }

    def outputs(
        self,
        inputs: Mapping[str, Any],
        state: Mapping[str, Any],
        allowed: Any,
        scorers: Sequence[Scorer] | None = None,
    ) -> tuple[list[Arrays], Arrays]:
        """What each scorer gives for one step, and the next state.

        `scorers` stand in for its own, as in an export.
        """
        outputs, next_state = [], {}
        labels = self._labels if allowed is None else allowed.shape[-1]
        for place, scorer in enumerate(scorers or self.offered):
            given = {name: inputs[key] for name, key in self.input_names[place].items()}
            output, own = scorer.step(given, below(f"{place}.", state) if state else {}, allowed)
            if labels and (shape := output["scores"].shape)[-1] != labels:
                raise PolicyError(
                    f"{type(self.scorers[place]).__name__} gave scores of shape {tuple(shape)}. A "
                    f"scorer gives one for each row and each of the {labels} actions."
                )
            outputs.append(output)
            for name, values in own.items():
                next_state[f"{place}.{name}"] = values
        return outputs, next_state

    def offset(self, outputs: Sequence[Arrays]) -> list[Arrays]:
        """From each scorer's outputs to each component's, which the acting rule takes."""
        return [
            outputs[own]
            if added is None
            else {"scores": outputs[own]["scores"] + outputs[added]["scores"]}
            for own, added in self.places
        ]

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
        return self.rule(self.offset(outputs), allowed), state

    def inputs_of(self, coded: Mapping[str, Column]) -> dict[str, Column]:
        """Its inputs from coded rows, if it has no memory."""
        return {
            name: coded[view.column] if view.shift == 0 else coded[view.column][:, None]
            for name, view in self.views.items()
        }

    def decide(
        self,
        inputs: Mapping[str, Column],
        state: Mapping[str, Column],
        allowed: Column | None,
        rng: np.random.Generator,
        wanted: Sequence[str] = (),
    ) -> tuple[Decisions, Arrays]:
        """The same step with an action drawn. `wanted` names what to keep of every label."""
        outputs, state = self.outputs(inputs, state, allowed)
        priced = self.offset(outputs)
        if self._labels and self.rule.certain and not wanted:
            best = best_labels(priced[0]["scores"], allowed).astype(np.int32)
            return Decisions(best, np.ones(len(best)), {}), state
        if (
            self.rule.explores_evenly
            and allowed is None
            and not wanted
            and len(priced[0]["scores"]) == 1
        ):
            action, chance = self.rule.draw_one(priced[0]["scores"], rng)
            return Decisions(np.array([action], np.int32), np.array([chance]), {}), state
        distribution, by_label = self.rule(priced, allowed), {}
        if PROBABILITY in wanted:
            by_label[PROBABILITY] = distribution.probabilities
        if SCORE in wanted:
            own = [
                self.scorers[at].in_reward_units(outputs[at]["scores"], self.coding)
                for at, _ in self.places
            ]
            by_label[SCORE] = self._mixed(own, allowed, np.nan)
        if PREFERENCE in wanted:
            by_label[PREFERENCE] = self._mixed([own["scores"] for own in priced], allowed, -np.inf)
        return Decisions(*distribution.draw(rng), by_label), state

    def _mixed(self, each: Sequence[Column], allowed: Column | None, forbidden: float) -> Column:
        mean = np.tensordot(self.rule.shares, each, 1) if len(each) > 1 else each[0].astype(float)
        return mean if allowed is None else np.where(allowed, mean, forbidden)

    def with_rule(self, sample: bool | None = None, explore: float | None = None) -> "Subpolicy":
        components = self.components
        if sample is not None:
            components = tuple(replace(component, sample=sample) for component in components)
        return Subpolicy(self.coding, components, self.explore if explore is None else explore)

    def describe_rule(self) -> str:
        kinds = [
            (f"{component.share:.0%} " if len(self.components) > 1 else "")
            + ("sampled" if component.sample else "greedy")
            + ("" if component.offsets is None else " at a price")
            for component in self.components
        ]
        return " + ".join(kinds) + (f", explore {self.explore:g}" if self.explore else "")

    def __repr__(self) -> str:
        return f"<Subpolicy: {self.describe_rule()}>"
