"""What both sides of the collection benchmark are given, and what they must give back."""

import numpy as np

FEATURES, FRAMES, CHUNK, EPISODE = 16, 4, 32, 100


def steps(agents, count):
    """Arrays as a vector environment and a network would give them. Episodes end in turn."""
    rng = np.random.default_rng(0)
    observations = rng.random((8, agents, FEATURES), np.float32)
    actions, rewards = rng.integers(0, 5, (8, agents)), rng.random((8, agents))
    for step in range(count):
        ended = (np.arange(agents) + step) % EPISODE == EPISODE - 1
        yield step, observations[step % 8], actions[step % 8], rewards[step % 8], ended


def first_observations(agents):
    return np.ones((agents, FEATURES), np.float32)


def checksum(*arrays):
    """Shows that both sides built the same values, in whatever order of rows."""
    return sum(float(array.sum(dtype=np.float64)) for array in arrays)
