"""Small environments whose right answers are known."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Count(gymnasium.Env):
    """Shows its step, in one array that it reuses, and pays the step. The seed sets its length."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=None, masked=None, render_mode=None):
        self.observation_space = spaces.Box(0, 99, (1,))
        self.action_space = spaces.Discrete(3, start=5)
        self.fixed, self.masked, self.render_mode = length, masked, render_mode
        self.shown = np.zeros(1, np.float32)
        if masked == "observation":
            self.observation_space = spaces.Dict(
                observation=self.observation_space, action_mask=spaces.MultiBinary(3)
            )
        if masked == "method":
            self.action_masks = self.mask

    def mask(self):
        return (np.arange(3) != self.shown[0] % 3).astype(np.int8)

    def seen(self):
        if self.masked == "observation":
            return {"observation": self.shown, "action_mask": self.mask()}, {}
        return self.shown, {"action_mask": self.mask()} if self.masked == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.length = self.fixed or 2 + seed % 3
        self.shown[0] = 0
        return self.seen()

    def step(self, action):
        assert self.action_space.contains(action)
        self.shown[0] += 1
        observation, info = self.seen()
        done, odd = self.shown[0] == self.length, self.length % 2 == 1
        return observation, float(self.shown[0]), done and not odd, done and odd, info

    def render(self):
        return np.full((8, 8, 3), 50 * self.shown[0], np.uint8)


gymnasium.register("Count-v0", entry_point=Count, disable_env_checker=True)


class Echo(gymnasium.Env):
    """Takes any spaces, lasts three steps, and keeps the actions that it got."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.seen, self.actions = [], []

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.left = 3
        self.seen.append(self.observation_space.sample())
        return self.seen[-1], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.left -= 1
        self.seen.append(self.observation_space.sample())
        return self.seen[-1], 1.0, not self.left, False, {}


class Chores(ParallelEnv):
    """Two agents with unlike spaces each see a chore, and both earn 1 for each that is done right.

    A random team earns 4 * (1/3 + 1/2) a head, and the best 8. A `guest` is there for two steps.
    """

    metadata: ClassVar = {"name": "chores"}

    def __init__(self, guest=False):
        self.sizes = {"cook": 3, "waiter": 2} | ({"guest": 2} if guest else {})
        self.possible_agents = list(self.sizes)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.sizes[agent],))

    def action_space(self, agent):
        return spaces.Discrete(self.sizes[agent])

    def seen(self):
        self.chores = {agent: self.rng.integers(self.sizes[agent]) for agent in self.agents}
        return {a: np.eye(self.sizes[a], dtype=np.float32)[self.chores[a]] for a in self.agents}

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, ["cook", "waiter"]
        return self.seen(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) and set(actions) == set(self.agents)
        assert all(self.action_space(agent).contains(actions[agent]) for agent in actions)
        right = int(actions["cook"] == self.chores["cook"])
        right += int(actions["waiter"] != self.chores["waiter"])
        self.time += 1
        self.agents += ["guest"] * (self.time == 1 and "guest" in self.sizes)
        seen, rewards = self.seen(), dict.fromkeys(actions, right)
        done = {agent: self.time == (3 if agent == "guest" else 4) for agent in self.agents}
        self.agents = [agent for agent in self.agents if not done[agent]]
        return seen, rewards, done, dict.fromkeys(done, False), {agent: {} for agent in done}
