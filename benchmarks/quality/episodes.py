"""Processes of several steps, whose policies' values are solved exactly."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binom

from backtrail.demo import Process
from benchmarks.quality.task import Task, draw, label, position


@dataclass(frozen=True)
class Chain:
    """A finite process. What its transitions lack of 1 ends the episode."""

    features: pd.DataFrame
    start: np.ndarray
    transition: np.ndarray
    """Shape (states, actions, states)."""
    reward: np.ndarray
    """The mean, of shape (states, actions)."""
    logger: np.ndarray
    gamma: float
    noise: float = 0.0
    """The deviation of a reward."""
    distractors: int = 0
    """Further features, of pure noise."""
    success: np.ndarray | None = None
    """In place of `reward`: the part of the chance of ending that ends with a reward of 1."""
    steps: int = 500
    """After so many, the log cuts an episode short."""

    def _values(self, chances: np.ndarray) -> np.ndarray:
        onward = self.gamma * np.einsum("sa,sat->st", chances, self.transition)
        return np.linalg.solve(np.eye(len(onward)) - onward, (chances * self.reward).sum(axis=1))

    def gain(self, chances: np.ndarray) -> float:
        return float(self.start @ (self._values(chances) - self._values(self.logger)))

    def best(self) -> np.ndarray:
        chances = self.logger
        for _ in range(15):
            values = self.reward + self.gamma * self.transition @ self._values(chances)
            chances = np.eye(values.shape[1])[values.argmax(axis=1)]
        return chances

    def _observe(self, states: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
        noise = {f"noise{n}": rng.normal(size=len(states)) for n in range(self.distractors)}
        return self.features.iloc[states].reset_index(drop=True).assign(**noise)

    def simulate(self, episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        count, steps = len(self.start), []
        users, states = np.arange(episodes), rng.choice(count, episodes, p=self.start)
        while len(users) and len(steps) < self.steps:
            taken = states, draw(self.logger[states], rng)
            ending = 1 - self.transition[taken].sum(axis=1)
            following = draw(np.column_stack([self.transition[taken], ending]), rng)
            ended = following == count
            reward = self.reward[taken] + self.noise * rng.normal(size=len(users))
            if self.success is not None:
                reward = 1.0 * ended * (rng.random(len(users)) * ending < self.success[taken])
            logged = {"episode": users, "action": label(taken[1]), "reward": reward}
            logged |= {"propensity": self.logger[taken], "terminated": ended}
            steps.append(self._observe(states, rng).assign(**logged))
            users, states = users[~ended], following[~ended]
        return pd.concat(steps).sort_values("episode", kind="stable", ignore_index=True)

    def task(self, episodes: int, seed: int) -> Task:
        rng, (count, actions) = np.random.default_rng(seed), self.reward.shape
        copies = 50 if self.distractors else 1

        def gain(taken: np.ndarray) -> float:
            return self.gain(np.eye(actions)[position(taken)].reshape(count, copies, -1).mean(1))

        new = self._observe(np.repeat(np.arange(count), copies), rng)
        return Task(self.simulate(episodes, rng), new, gain, self.gain(self.best()), self.gamma)


def shop(seed: int, episodes: int = 5000) -> Task:
    """The demo's process, with normal noise in place of purchases that happen or do not."""
    demo = Process()
    reward = demo.purchase * demo.basket
    features = demo.states.to_pandas()
    chain = Chain(features, demo.start, demo.transition, reward, demo.logging, 0.99, noise=10)
    return chain.task(episodes, seed)


def sepsis(seed: int, episodes: int = 20_000) -> Task:
    """ICU-Sepsis (Choudhary et al. 2024), as its clinicians treat it. Survival earns 1."""
    folder = Path(find_spec("icu_sepsis").origin).parent
    arrays = np.load(next(folder.rglob("dynamics.npz")))
    living = slice(-3)  # The last three states are death, survival and the end.
    transition = arrays["tx_mat"][living]
    survival = (transition * arrays["r_mat"][living]).sum(axis=2)
    chain = Chain(
        pd.DataFrame(arrays["state_cluster_centers"][living]).add_prefix("x"),
        arrays["d_0"][living],
        transition[:, :, living],
        survival,
        arrays["expert_policy"][living],
        gamma=1.0,
        success=survival,
    )
    return chain.task(episodes, seed)


def machine(seed: int, episodes: int = 400) -> Task:
    """Fifty steps of a machine that is run gently, run hard or repaired, as its load changes."""
    wear, load = np.indices((10, 3)).reshape(2, -1)
    output = (1 + 0.5 * load) * (1 - wear / 10)
    reward = np.column_stack([0.6 * output, output, np.full(30, -1.0)])
    transition = np.zeros((10, 3, 3, 10))
    for level in range(10):
        for action, chance in enumerate((0.1, 0.6)):
            transition[level, :, action, level] += 1 - chance
            transition[level, :, action, min(level + 1, 9)] += chance
    transition[:, :, 2, 0] = 1
    loads = 0.7 * np.eye(3) + 0.1
    transition = np.einsum("wlav,lm->wlavm", transition, loads).reshape(30, 3, 30)
    chain = Chain(
        pd.DataFrame({"wear": wear, "load": load}),
        (wear == 0) / 3,
        transition,
        reward,
        np.tile([0.45, 0.45, 0.1], (30, 1)),
        gamma=0.95,
        noise=1.0,
        distractors=4,
        steps=50,
    )
    return chain.task(episodes, seed)


def stockroom(seed: int, episodes: int = 600) -> Task:
    """Thirty days of ordering none, three or six items, against a demand that has two seasons."""
    stock, season = np.indices((13, 2)).reshape(2, -1)
    reward, transition = np.zeros((26, 3)), np.zeros((26, 3, 13))
    for action, ordered in enumerate((0, 3, 6)):
        for demand in range(7):
            chance, sold = binom.pmf(demand, 6, 0.25 + 0.35 * season), np.minimum(stock, demand)
            reward[:, action] += chance * (2 * sold - 0.15 * stock - 0.6 * ordered - (ordered > 0))
            transition[range(26), action, np.minimum(stock - sold + ordered, 12)] += chance
    seasons = (0.8 * np.eye(2) + 0.1)[season]
    chain = Chain(
        pd.DataFrame({"stock": stock, "season": np.where(season, "high", "low")}),
        (stock == 4) / 2,
        np.einsum("sak,sm->sakm", transition, seasons).reshape(26, 3, 26),
        reward,
        np.tile([0.4, 0.35, 0.25], (26, 1)),
        gamma=0.9,
        noise=2.0,
        distractors=3,
        steps=30,
    )
    return chain.task(episodes, seed)
