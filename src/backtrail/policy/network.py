"""A neural network as a scorer."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from backtrail.coding import NUMBERS, Coding
from backtrail.episodes import Column, View
from backtrail.policy.numpy_network import FORBIDDEN, NumpyNetwork
from backtrail.policy.scorer import NETWORK, Arrays, Scorer, register_scorer

if TYPE_CHECKING:
    from backtrail.models import Actor, ActorConfig

Step = Callable[[Arrays, Arrays, Any], tuple[Arrays, Arrays]]


@register_scorer
class Network(Scorer):
    """A built-in network without images acts in NumPy, and imports JAX only if its `actor` is asked for."""

    kind = NETWORK
    _coding: Coding

    def __init__(self, actor: "Actor") -> None:
        from backtrail.models import weights_of

        self.actor = actor
        self._settings, self._weights = actor.config.model_dump(mode="json"), weights_of(actor)

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Column], coding: Coding
    ) -> Self:
        network = cls.__new__(cls)
        network._settings, network._weights, network._coding = dict(settings), dict(arrays), coding
        if network._in_numpy is None or not network._in_numpy.fits(coding):
            _ = network.actor  # Building it finds any damage now.
        return network

    def stored(self) -> tuple[dict[str, Any], dict[str, Column]]:
        return self._settings, self._weights

    def __getstate__(self) -> dict[str, Any]:
        """A cluster's workers compile for themselves."""
        return {k: v for k, v in vars(self).items() if k not in ("_compiled", "_in_numpy")}

    @cached_property
    def actor(self) -> "Actor":
        from backtrail.policy.compiled import restored_actor

        return restored_actor(self._settings, self._weights, self._coding)

    @property
    def config(self) -> "ActorConfig":
        config: ActorConfig = self.actor.config
        return config

    @cached_property
    def _in_numpy(self) -> NumpyNetwork | None:
        return NumpyNetwork.of(self._settings, self._weights)

    @cached_property
    def _compiled(self) -> Step:
        from backtrail.policy.compiled import Compiled

        return Compiled(self.actor)

    def views(self, coding: Coding) -> Mapping[str, View]:
        return self._in_numpy.views if self._in_numpy else self.config.views

    def initial_state(self, rows: int) -> Arrays:
        return (self._in_numpy or self.actor).initial_state(rows)

    def scores(self, inputs: Arrays) -> Any:
        return self.step(inputs, {}, None)[0]["scores"]

    def step(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        if self._in_numpy and isinstance(inputs[NUMBERS], np.ndarray):
            return self._in_numpy(inputs, state, allowed)
        return self._compiled(inputs, state, allowed)

    def in_reward_units(self, scores: Column, coding: Coding) -> Column:
        values = scores.astype(float) * coding.reward_scale + coding.value_offset
        return np.where(scores > FORBIDDEN / 2, values, np.nan)
