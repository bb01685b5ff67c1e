"""Logs of MuJoCo tasks, played by the trained agents in the shared data's `locomotion` folder."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from safetensors.numpy import load_file

import backtrail as bt
from benchmarks.harness import DATA, RESULTS

AGENTS = {
    "mixed": ("a2c", "trpo", "sac", "tqc"),
    "mediocre": ("a2c",),
    "skilled": ("sac",),
    "expert": ("tqc",),
}
NOISE = 0.2
SCORE_ENDS = {
    "Hopper": (-20.3, 3234.3),
    "Walker2d": (1.6, 4592.3),
    "HalfCheetah": (-280.2, 12135.0),
}
"""The returns that score 0 and 100."""


def score(task: str, mean_return: float) -> float:
    low, high = SCORE_ENDS[task]
    return 100 * (mean_return - low) / (high - low)


def load_agent(task: str, name: str) -> Callable[[np.ndarray], np.ndarray]:
    arrays = load_file(DATA / "locomotion" / f"{task}-{name}.safetensors")
    on_policy = name in ("a2c", "trpo")

    def act(observation: np.ndarray) -> np.ndarray:
        x = ((observation - arrays["mean"]) / arrays["deviation"]).astype(np.float32)
        x = np.clip(x, -10, 10) if on_policy else x
        for layer in range(2):
            x = arrays[f"weight{layer}"] @ x + arrays[f"bias{layer}"]
            x = np.tanh(x) if on_policy else np.maximum(x, 0)
        x = arrays["weight2"] @ x + arrays["bias2"]
        return x if on_policy else np.tanh(x)

    return act


def play(task: str, kind: str, steps: int, seed: int) -> dict[str, np.ndarray]:
    """An equal share of the steps from each agent, in whole episodes."""
    environment, rng = gymnasium.make(f"{task}-v5"), np.random.default_rng(seed)
    rows: list[tuple[Any, ...]] = []
    episode = 0
    for number, name in enumerate(AGENTS[kind], 1):
        agent = load_agent(task, name)
        while len(rows) < steps * number / len(AGENTS[kind]):
            seen, done = environment.reset(seed=int(rng.integers(2**31)))[0], False
            while not done:
                action = agent(seen)
                action = np.clip(action + rng.normal(0, NOISE, action.shape), -1, 1)
                after, reward, terminated, truncated, _ = environment.step(action)
                rows.append((episode, seen, action, reward, after, terminated, truncated))
                seen, done = after, terminated or truncated
            episode += 1
    names = ("episode", "obs", "action", "reward", "next_obs", "terminated", "truncated")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def locomotion_log(task: str, kind: str, steps: int = 200_000, seed: int = 0) -> bt.Logs:
    """Played once, and then kept beside the results."""
    path = RESULTS / "locomotion_logs" / f"{task}-{kind}-{steps}-{seed}"
    if not path.exists():
        bt.read(play(task, kind, steps, seed)).write(path)
    return bt.read(path)
