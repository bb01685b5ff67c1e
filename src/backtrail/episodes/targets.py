"""What follows each decision: n-step transitions and returns to go."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from backtrail.episodes.store import Episodes


@dataclass(frozen=True)
class Transitions:
    """For every row, its window of up to n steps. A target is `reward + discount * V(following)`."""

    has_target: NDArray[np.bool_]
    """Where this is false, the window is the row alone and its discount is 0."""
    reward: NDArray[np.float64]
    discount: NDArray[np.float64]
    n_step: NDArray[np.int64]
    last_row: NDArray[np.int64]
    following: NDArray[np.int64]
    """The state after the window, in `Episodes.observations`; -1 if unknown."""


def step_discounts(episodes: Episodes, gamma: float) -> NDArray[np.float64]:
    """The discount between each row and what follows it, which is 0 after a termination."""
    discounts = np.where(episodes.terminated, 0.0, gamma)
    if episodes.elapsed is not None:
        discounts = np.where(episodes.terminated, 0.0, gamma ** episodes.elapsed.astype(float))
    return discounts if episodes.discount is None else discounts * episodes.discount


def transitions(
    episodes: Episodes,
    gamma: float,
    n_step: int | None = 1,
    stops: NDArray[np.int64] | None = None,
) -> Transitions:
    """Windows stop at an episode's end, at a gap, before a row without a target, and at `stops`.

    With `n_step=None` they run until one of those.
    """
    has_target = episodes.has_target
    per_step = np.where(has_target, step_discounts(episodes, gamma), 0.0)
    rows = np.arange(episodes.rows)
    if n_step == 1:
        steps = np.ones(episodes.rows, np.int64)
        return Transitions(has_target, episodes.reward, per_step, steps, rows, episodes.following)
    extends = episodes.following == rows + 1
    extends[episodes.last_rows] = False
    extends[:-1] &= has_target[1:]
    if stops is not None:
        extends[stops] = False

    if n_step is None:
        ends = np.flatnonzero(~extends)
        last_row = np.repeat(ends, np.diff(ends, prepend=-1))
        reward = discounted_sums(episodes.reward, per_step, ends)
        discount = discounted_sums(np.where(extends, 0, per_step), per_step, ends)
    else:
        reward, discount, last_row = episodes.reward.astype(float), per_step.copy(), rows.copy()
        growing = rows
        for _ in range(min(n_step, episodes.lengths.max(initial=1)) - 1):
            growing = growing[extends[last_row[growing]]]
            last_row[growing] += 1
            reward[growing] += discount[growing] * episodes.reward[last_row[growing]]
            discount[growing] *= per_step[last_row[growing]]
    following = episodes.following[last_row]
    return Transitions(has_target, reward, discount, last_row - rows + 1, last_row, following)


def value_range(reward: NDArray[np.float64], discount: NDArray[np.float64]) -> tuple[float, float]:
    """Bounds on any value that these steps can add up to: those of one step repeated for ever."""
    with np.errstate(divide="ignore", invalid="ignore"):
        repeated = reward / np.maximum(1 - discount, 0)
    return float(np.fmin.reduce(repeated, initial=0)), float(np.fmax.reduce(repeated, initial=0))


def discounted_sums(
    values: NDArray[np.float64], discounts: NDArray[np.float64], last_rows: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Solve `sums[i] = values[i] + discounts[i] * sums[i + 1]` within each episode.

    The reach doubles with each pass, so an episode of a million rows takes twenty.
    """
    sums, carry = values.astype(float), discounts.astype(float)
    carry[last_rows] = 0
    reach = 1
    while carry.any():
        sums[:-reach] += carry[:-reach] * sums[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
        reach *= 2
    return sums


def returns_to_go(episodes: Episodes, gamma: float) -> NDArray[np.float64]:
    """The discounted sum of each row's reward and the later ones of its episode.

    Args:
        episodes: As from `Logs.load`.
        gamma: The discount for each step, in 0..1.
    """
    return discounted_sums(episodes.reward, step_discounts(episodes, gamma), episodes.last_rows)
