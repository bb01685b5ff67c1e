"""The demo's process as a Gymnasium environment."""

import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from backtrail.demo.process import OFFERS, Process

ENVIRONMENT = "backtrail.demo:Shop-v0"
"""The id of `ShopEnvironment`, for `rollout` and `gymnasium.make`."""


class ShopEnvironment(gymnasium.Env[dict[str, Any], Any]):
    """One customer's visits to the demo's shop. Observations have the log's feature names.

    Args:
        effect: As for `Process`.
    """

    action_labels = OFFERS
    """The offer that each action number stands for."""

    def __init__(self, effect: bool = True) -> None:
        self.process = Process(effect)
        self.action_space = spaces.Discrete(len(OFFERS))
        self.observation_space = spaces.Dict(
            visit=spaces.Box(1, 8, shape=()),
            plan=spaces.Text(8, charset=string.ascii_lowercase),
            engagement=spaces.Box(1, 5, shape=()),
            recent_discounts=spaces.Box(0, 2, shape=()),
        )
        self._features = self.process.states.to_pylist()
        self._state = np.zeros(1, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Start with a new customer, as Gymnasium's `reset` does.

        Args:
            seed: Fixes this customer and those who follow.
            options: Not used.
        """
        super().reset(seed=seed)
        self._state = self.process.first_states(1, self.np_random)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """Make an offer, as Gymnasium's `step` does. The reward is what the customer spends.

        Args:
            action: An offer, or its place in `OFFERS`.
        """
        offer = OFFERS.index(action) if isinstance(action, str) else int(action)
        spend, following = self.process.step(self._state, np.array([offer]), self.np_random)
        terminated = bool(following[0] < 0)
        self._state = self._state if terminated else following
        return self._observe(), float(spend[0]), terminated, False, {}

    def _observe(self) -> dict[str, Any]:
        return {
            name: value if isinstance(value, str) else np.array(value, np.float32)
            for name, value in self._features[self._state[0]].items()
        }


gymnasium.register("Shop-v0", entry_point=f"{__name__}:ShopEnvironment")
