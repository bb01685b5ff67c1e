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
    """Writes every step to the episode store in the folder `path`. Close it to write the last ones.

    To record an action's probability, pass it to `step`, or set `propensity` just before. An
    episode that is reset or closed before its end is recorded as open.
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
        self._leave()
        observation, info = self.env.reset(seed=seed, options=options)
        self._see(Turn(SINGLE_AGENT, observation, mask_of(observation, info, self._masks)))
        self._episode += 1
        return observation, info

    def step(
        self, action: Any, propensity: float | None = None
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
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
