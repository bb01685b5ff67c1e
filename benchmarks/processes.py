"""Processes with exactly known values, each with a logging policy and a fixed policy to judge.

A state is a level that the log shows, and a part that it does not. Levels are logged with jitter
and beside noise, so that no model is handed the table behind them.
"""

from dataclasses import dataclass, replace

import numpy as np

LEVELS = 6
ACTIONS = ("call", "email", "rest")
_CALL, _EMAIL, _REST = range(3)


@dataclass(frozen=True)
class Process:
    """Arrays go by (state, action). State s shows the level `s % LEVELS`."""

    start: np.ndarray
    moves: np.ndarray
    """The chance of each next state. What is short of 1 ends the episode."""
    reward: np.ndarray
    logger: np.ndarray
    policy: np.ndarray
    """By (level, action), since it sees only what the log shows."""
    gamma: float
    episodes: int
    steps: int | None = None
    """Episodes end after this many steps, which no feature counts."""
    cuts: tuple[int, int] | None = None
    """The log stops following an episode after a number of rows in this range."""
    clicks: bool = False
    """Whether the reward is 0 or 1, and not its mean plus noise."""
    logs_propensities: bool = True
    days: int | None = None
    """Users arrive over this many days and return within three. No flag says that one has left."""

    @property
    def reading(self) -> dict[str, int]:
        """What `backtrail.read` needs beside the log."""
        return {} if self.days is None else {"idle": 14}

    def value(self, chances: np.ndarray) -> float:
        values = np.zeros(len(self.start))
        for _ in range(self.steps or 3000):
            values = (chances * (self.reward + self.gamma * self.moves @ values)).sum(axis=1)
        return float(self.start @ values)

    def truth(self) -> tuple[float, float]:
        """The policy's value, and its gain over the logger."""
        value = self.value(self.policy[np.arange(len(self.start)) % LEVELS])
        return value, round(value - self.value(self.logger), 9)

    def rule(self, features: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(ACTIONS, self.policy[features["level"].astype(int)].T, strict=True))

    def without_effect(self) -> "Process":
        """Every action does what a random one would."""
        moves, reward = (a.mean(axis=1, keepdims=True) for a in (self.moves, self.reward))
        return replace(self, moves=moves.repeat(3, axis=1), reward=reward.repeat(3, axis=1))

    def simulate(self, seed: int | np.random.Generator) -> dict[str, np.ndarray]:
        rng, states = np.random.default_rng(seed), len(self.start)
        user = np.arange(self.episodes)
        state = rng.choice(states, self.episodes, p=self.start)
        followed = rng.integers(*(self.cuts or (10**6, 10**6)), self.episodes, endpoint=True)
        rows = []
        while len(user):
            step = len(rows)
            action = _draw(self.logger[state], rng)
            mean, noise = self.reward[state, action], rng.normal(size=len(user))
            reward = rng.random(len(user)) < mean if self.clicks else mean + noise
            following = _draw(self.moves[state, action], rng)
            ended = (following == states) | (step + 1 == self.steps)
            rows.append((user, np.full(len(user), step), state, action, reward * 1.0, ended))
            going_on = ~ended & (step + 1 < followed[user])
            user, state = user[going_on], following[going_on]
        user, step, state, action, reward, ended = map(np.concatenate, zip(*rows, strict=True))
        log = {
            "episode": user,
            "time": step,
            "level": state % LEVELS + 0.999 * rng.random(len(user)),
            "noise": rng.normal(size=len(user)),
            "region": np.array(["north", "south", "west"])[user % 3],
            "action": np.array(ACTIONS)[action],
            "reward": reward,
            "terminated": ended,
        }
        log |= {"propensity": self.logger[state, action]} if self.logs_propensities else {}
        return log if self.days is None else _on_the_calendar(log, self.days, rng)


def _on_the_calendar(
    log: dict[str, np.ndarray], days: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    user, step = log["episode"], log["time"]
    waits = 3 * rng.beta(2, 4, (user.max() + 1, step.max() + 1))
    waits[:, 0] = days * rng.random(len(waits))
    dated = log | {"time": waits.cumsum(axis=1)[user, step]}
    return {name: dated[name][dated["time"] < days] for name in log if name != "terminated"}


def _draw(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random((len(chances), 1)) > chances.cumsum(axis=1) + 1e-12).sum(axis=1)


def _ladder() -> Process:
    """A call pays now and lowers the level, an email raises it, and higher levels pay more."""
    level = np.arange(LEVELS)
    moves = np.zeros((LEVELS, 3, LEVELS))
    for action, (up, down) in enumerate([(0.1, 0.5), (0.5, 0.15), (0.25, 0.25)]):
        for change, chance in ((1, up), (-1, down), (0, 1 - up - down)):
            moves[level, action, np.clip(level + change, 0, LEVELS - 1)] += 0.85 * chance
    moves += 0.15 / LEVELS
    reward = 0.3 * level[:, None] + np.outer(level >= 3, [0.5, 0, 0]) + np.array([0.1, 0, 0.05])
    logger = np.where(level[:, None] < 2, [0.5, 0.3, 0.2], [0.3, 0.35, 0.35])
    policy = np.eye(3)[np.where(level >= 4, _CALL, _EMAIL)]
    start = np.array([0.25, 0.25, 0.2, 0.1, 0.1, 0.1])
    return Process(start, moves, reward, logger, policy, gamma=0.95, episodes=600, steps=5)


def _bandit() -> Process:
    ladder = _ladder()
    return replace(ladder, reward=0.015 + 0.03 * ladder.policy, steps=1, episodes=4000, clicks=True)


def _confounded() -> Process:
    """The logger calls those whom it sees to be keen today. Calls look good, and do harm."""
    ladder = _ladder().without_effect()
    harm = np.array([0.1, 0, 0])
    return replace(
        ladder,
        start=np.tile(ladder.start, 2) / 2,
        moves=np.tile(ladder.moves, (2, 1, 2)) / 2,
        reward=np.concatenate([ladder.reward - harm, ladder.reward + 2 - harm]),
        logger=np.repeat([[0.15, 0.45, 0.4], [0.7, 0.15, 0.15]], LEVELS, axis=0),
        policy=np.eye(3)[np.full(LEVELS, _CALL)],
    )


def _hidden() -> Process:
    """Calls pay now and tire the user for long, which no feature shows. In sum they do harm."""
    ladder = _ladder().without_effect()
    tired = np.zeros((4, 3, 4))
    for now in range(4):
        tired[now, :, now] = [0.3, 0.8, 0.8]
        tired[now, _CALL, min(now + 1, 3)] += 0.7
        tired[now, [_EMAIL, _REST], max(now - 1, 0)] += 0.2
    moves = np.einsum("hag,sat->hsagt", tired, ladder.moves).reshape(4 * LEVELS, 3, -1)
    reward = [ladder.reward + np.array([0.6, 0, 0]) - 0.5 * now for now in range(4)]
    return replace(
        ladder,
        start=np.pad(ladder.start, (0, 3 * LEVELS)),
        moves=moves,
        reward=np.concatenate(reward),
        logger=np.tile([0.45, 0.3, 0.25], (4 * LEVELS, 1)),
        policy=np.tile([0.9, 0.05, 0.05], (LEVELS, 1)),
        steps=8,
    )


def _driving_away() -> Process:
    """Calls pay now, and users who are called leave sooner. In sum they do harm."""
    ladder = _ladder().without_effect()
    return replace(
        ladder,
        moves=ladder.moves * np.array([0.75, 0.9, 0.9])[:, None],
        reward=ladder.reward + np.array([0.3, 0, 0]),
        policy=np.eye(3)[np.full(LEVELS, _CALL)],
        steps=None,
        episodes=1500,
        days=10,
    )


def _processes() -> dict[str, Process]:
    ladder = _ladder()
    staying = np.linspace(0.8, 0.95, LEVELS)[:, None, None]
    plain = {
        "bandit, rare clicks": _bandit(),
        "5 steps": ladder,
        "40 steps": replace(ladder, steps=40, episodes=150, gamma=0.98),
        "open": replace(ladder, steps=None, cuts=(4, 14), episodes=400, gamma=0.9),
        "open or ended": replace(ladder, moves=ladder.moves * staying, steps=None, cuts=(2, 12)),
        "ended by silence": replace(
            ladder, moves=ladder.moves * staying, steps=None, episodes=1500, days=28
        ),
        "5 steps, no propensities": replace(ladder, logs_propensities=False),
    }
    found = {}
    for name, process in plain.items():
        found |= {name: process, f"{name}, no effect": process.without_effect()}
    return found | {
        "logger saw more": _confounded(),
        "lasting hidden state": _hidden(),
        "actions drive users away in silence": _driving_away(),
    }


PROCESSES = _processes()
