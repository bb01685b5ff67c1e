"""A Gymnasium wrapper that records someone else's agent."""

import math
import os
import secrets
import weakref
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from backtrail.policy.live import NEW
from backtrail.rollouts.copies import SINGLE_AGENT, Turn, mask_of, mask_source
from backtrail.rollouts.environments import spaces_of
from backtrail.rollouts.recorder import FILE_ROWS, Recorder
from backtrail.rollouts.recording import open_recording
from backtrail.spec import LogError, OptionError


class Record(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium wrapper that writes every step to an episode store. Close it to write the last
    ones.

    An episode that is reset or closed before its end is recorded as open.

    Args:
        env: The environment to wrap.
        path: The store's folder.
        append: Add to a store that is already there.
        compression: That of the store's Parquet files.
        file_rows: The steps in each file.

    Example:
        ```python
        import gymnasium

        import backtrail as bt

        with bt.Record(gymnasium.make("CartPole-v1"), "recorded") as env:
            env.reset(seed=0)
            for _ in range(5):
                env.step(env.action_space.sample(), propensity=0.5)
        print(bt.read("recorded"))
        ```
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        path: str | os.PathLike[str],
        *,
        append: bool = False,
        compression: str = "snappy",
        file_rows: int = FILE_ROWS,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise OptionError("Record wraps one Gymnasium environment; rollout records the others.")
        super().__init__(env)
        spaces = spaces_of(env)
        self._spaces, self._masks = spaces[SINGLE_AGENT], mask_source(env)
        self._recorder = Recorder(spaces, open_recording(path, compression, append), file_rows)
        # Several wrappers may add to one folder, and their episodes must not share keys.
        self._episode = secrets.randbits(30) << 32 if append else 0
        self._handle = NEW
        self.propensity: float | None = None
        # A script that ends without closing its environment still keeps its finished episodes.
        weakref.finalize(self, self._recorder.flush)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode.

        Args:
            seed: Passed to the environment.
            options: Passed to the environment.
        """
        self._leave()
        observation, info = self.env.reset(seed=seed, options=options)
        self._see(Turn(SINGLE_AGENT, observation, mask_of(observation, info, self._masks)))
        self._episode += 1
        return observation, info

    def step(
        self, action: Any, propensity: float | None = None
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take a step, and record it.

        Args:
            action: Passed to the environment.
            propensity: The probability with which it was chosen. Behind other wrappers, set the
                attribute `propensity` just before instead.
        """
        if self._handle == NEW:
            raise LogError("No episode is running. Call reset first.")
        chance = self.propensity if propensity is None else propensity
        most = 1 if self._spaces.actions.discrete.all() else math.inf
        if chance is not None and not 0 < chance <= most:
            raise LogError(
                f"The propensity {chance} is not the chance of an action that was taken."
            )
        entries = self._spaces.actions.from_environment(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.propensity = None
        self._recorder.act([self._handle], entries[None], np.array([chance], float))
        mask = mask_of(observation, info, self._masks)
        self._see(Turn(SINGLE_AGENT, observation, mask, float(reward), terminated, truncated))
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        """Write the remaining steps, and close the environment."""
        self._leave()
        self._recorder.flush()
        super().close()

    def _see(self, turn: Turn) -> None:
        layout = self._spaces.observations
        handles = self._recorder.see(
            np.array([self._handle]),
            [self._episode],
            [turn],
            layout.columns([layout.parts(turn.observation)]),
            self._spaces.actions.masks([turn.mask]),
            np.array([turn.reward]),
        )
        self._handle = NEW if turn.terminated or turn.truncated else int(handles[0])

    def _leave(self) -> None:
        if self._handle != NEW:
            self._recorder.leave([self._handle])
            self._handle = NEW
