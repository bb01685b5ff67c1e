"""Raw features, actions and rewards to model inputs and back."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, InstanceOf

from backtrail.coding.catalogue import Catalogue
from backtrail.coding.features import CLIP, Counts, FeatureCoding
from backtrail.episodes import ActionTable, Column, Episodes
from backtrail.spec import (
    Actions,
    CompositeActions,
    ContinuousActions,
    DiscreteActions,
    Feature,
    OptionError,
)

ACTION, REWARD = "action", "reward"
"""Names of coded columns."""


class Coding(FeatureCoding):
    """The coding of a policy's features, actions and rewards. It is fitted once, and saved with it."""

    actions: Actions
    reward_scale: float
    value_offset: float
    """Networks learn `(value - value_offset) / reward_scale`, which changes no ranking."""
    catalogue: InstanceOf[Catalogue] | None = Field(None, exclude=True, repr=False)
    """The action table, if there is one. Its labels are those of `actions`."""

    @classmethod
    def unscaled(cls, features: Sequence[Feature], actions: Actions) -> Self:
        entries = sum(f.size for f in features if f.kind not in ("category", "image"))
        return cls(
            features=tuple(features),
            actions=actions,
            centre=(0.0,) * entries,
            scale=(1.0,) * entries,
            flagged=(),
            reward_scale=1.0,
            value_offset=0.0,
        )

    def over(self, table: ActionTable) -> Self:
        """The same coding for the actions of another table."""
        if not isinstance(self.actions, DiscreteActions) or self.actions.parts:
            raise OptionError("An action table needs a policy whose action is a single label.")
        catalogue = self.catalogue or Catalogue.of_labels(table.key, self.actions.labels)
        actions = self.actions.model_copy(update={"labels": table.labels})
        return self.model_copy(update={"actions": actions, "catalogue": catalogue.over(table)})

    def as_trained(self) -> Self:
        """With the labels that its scorers were fitted for, and no table."""
        if self.catalogue is None:
            return self
        actions = self.actions.model_copy(update={"labels": self.catalogue.trained})
        return self.model_copy(update={"actions": actions, "catalogue": None})

    def inputs(self, episodes: Episodes) -> dict[str, Column]:
        """What a scorer is given for each row of these episodes."""
        return self.encode(episodes.features, episodes.rows, episodes.spec.features)

    def encode_observations(
        self, episodes: Episodes, unseen: Counts | None = None
    ) -> dict[str, Column]:
        """The coded columns of `Episodes.observations`."""
        count = episodes.rows + len(episodes.after_rows)
        return self.encode(episodes.observations(), count, episodes.spec.features, unseen)

    def encode_episodes(
        self, episodes: Episodes, unseen: Counts | None = None
    ) -> dict[str, Column]:
        """Every column that a view can name. The episodes must number actions as this coding does.

        Observation columns line up with `Episodes.observations`, the others with its rows.
        """
        coded = self.encode_observations(episodes, unseen)
        coded[ACTION] = self.action_inputs(episodes.action)
        coded[REWARD] = self.reward_inputs(episodes.reward)
        return coded

    def action_inputs(self, action: Column) -> Column:
        """Actions as a model sees its earlier ones. Zeros mean none, so labels count from 1."""
        if self.catalogue is not None:
            action = np.where(action < 0, -1, self.catalogue.known[action])
        if isinstance(self.actions, DiscreteActions):
            return (action + 1).astype(np.int32)
        return self.scale_actions(action)

    def reward_inputs(self, reward: Column) -> Column:
        return np.asarray(np.clip(reward / self.reward_scale, -CLIP, CLIP), np.float32)

    @cached_property
    def _action_range(self) -> tuple[Column, Column, Column]:
        """The middle and half width of each entry of an action, and whether it is continuous."""
        actions = self.actions
        entries: list[tuple[float, float, bool]] = []
        for space in actions.spaces if isinstance(actions, CompositeActions) else [actions]:
            if isinstance(space, ContinuousActions):
                bounds = zip(space.low, space.high, strict=True)
                entries += [((low + high) / 2, (high - low) / 2, True) for low, high in bounds]
            else:
                entries.append((0.0, 1.0, False))
        middle, half, continuous = map(np.array, zip(*entries, strict=True))
        return middle, half, continuous

    def scale_actions(self, action: Column) -> Column:
        """Continuous entries from the log's units to -1..1, clipped. Discrete ones stay."""
        if isinstance(self.actions, DiscreteActions):
            return action.astype(np.int32)
        middle, half, continuous = self._action_range
        scaled = (action - middle) / np.where(half > 0, half, 1)
        return np.asarray(np.where(continuous, np.clip(scaled, -1, 1), scaled), np.float32)
