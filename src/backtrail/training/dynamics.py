"""A simulator learned from the log, in which policies can be compared where no real one exists.

It is true only where the log covers the states. With many dimensions a learned policy leaves them,
and is then paid for the simulator's mistakes.
"""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from backtrail.algorithms.optimising import Optimiser, Trained
from backtrail.coding import NUMBERS, Coding
from backtrail.episodes import Column, Episodes, with_actions
from backtrail.models import Layers, ValueHeadConfig
from backtrail.policy import Subpolicy
from backtrail.replay.targets import has_known_target
from backtrail.spec import DiscreteActions

_LAYERS = Layers(hidden=(64, 64), activation="silu")
_UPDATES, _BATCH, _LEARNING_RATE = 15_000, 256, 5e-3
_NOISE = 0.02
"""Added to the states that it learns from, so that it returns to them, and errors do not add up."""
_EPISODES, _MARGIN = 256, 0.25
_STEPS_WITHOUT_A_LIMIT, _MOST_STEPS = 500, 1000


@dataclass(frozen=True)
class Dynamics:
    """From coded numbers and an action to the numbers' change, the reward and the odds of an end."""

    coding: Coding
    network: Any
    centre: Column
    scale: Column
    """Of the change and the reward."""
    low: Column
    high: Column
    """Numbers beyond these are far from the log's. Nothing is known there, so the worst is assumed."""
    rewards: tuple[float, float]
    """The least and the greatest of a step, with 0 among them if episodes end."""
    starts: Column
    steps: int

    @classmethod
    def fit(cls, episodes: Episodes, coding: Coding, seed: int) -> "Dynamics":
        episodes = with_actions(episodes, coding.actions)
        numbers = coding.encode_episodes(episodes)[NUMBERS]
        rows = np.flatnonzero(has_known_target(episodes))
        following = episodes.following[rows]
        after = np.where(following[:, None] < 0, numbers[rows], numbers[following])
        outcomes = np.column_stack([after - numbers[rows], episodes.reward[rows]])
        centre, scale = outcomes.mean(axis=0), outcomes.std(axis=0) + 1e-6
        scale[:-1] += _NOISE
        known = np.ones(outcomes.shape, bool)
        known[following < 0, :-1] = False
        inputs = _inputs(coding, numbers[rows], episodes.action[rows])
        data = inputs, (outcomes - centre) / scale, known, episodes.terminated[rows]
        config = ValueHeadConfig(latent=inputs.shape[1], layers=_LAYERS, size=len(scale) + 1)
        with jax.enable_x64(False):
            first = Trained.of(config.build(seed=seed))
            network = _fit(first, data, scale[:-1], jax.random.key(seed))
        ends, longest = episodes.terminated.any(), int(episodes.lengths.max())
        rewards = np.append(episodes.reward, [0] if ends else [])
        starts = np.resize(np.random.default_rng(seed).permutation(episodes.first_rows), _EPISODES)
        margin = _MARGIN * np.ptp(numbers, axis=0) + _MARGIN
        return cls(
            coding,
            network,
            centre,
            scale,
            low=numbers.min(axis=0) - margin,
            high=numbers.max(axis=0) + margin,
            rewards=(rewards.min(), rewards.max()),
            starts=numbers[starts],
            steps=min(max(longest, _STEPS_WITHOUT_A_LIMIT if ends else 0), _MOST_STEPS),
        )

    def returns(self, subpolicy: Subpolicy) -> Column:
        """One for each of some logged start states. The subpolicy has this coding and no memory."""
        numbers, rng = self.starts, np.random.default_rng(0)
        totals, running = np.zeros(len(numbers)), np.ones(len(numbers), bool)
        for steps_left in reversed(range(self.steps)):
            action, _ = subpolicy.distribution({NUMBERS: numbers}, {})[0].draw(rng)
            predicted = np.asarray(_predict(self.network, _inputs(self.coding, numbers, action)))
            outcome = self.centre + self.scale * predicted[:, :-1]
            numbers = (numbers + running[:, None] * outcome[:, :-1]).astype(np.float32)
            totals += running * np.clip(outcome[:, -1], *self.rewards)
            running &= predicted[:, -1] < 0
            lost = running & ((numbers < self.low) | (numbers > self.high)).any(axis=1)
            totals += lost * steps_left * self.rewards[0]
            running &= ~lost
            if not running.any():
                break
        return totals


def _inputs(coding: Coding, numbers: Column, action: Column) -> Column:
    if isinstance(coding.actions, DiscreteActions):
        scaled = action[:, None] == np.arange(coding.actions.size)
    else:
        scaled = coding.scale_actions(action)
    return np.concatenate([numbers, scaled], axis=1, dtype=np.float32)


@eqx.filter_jit
def _fit(first: Trained[Any], data: Any, change_scale: Any, key: Any) -> Any:
    schedule, size = Optimiser(schedule="cosine"), len(change_scale)

    def update(step: Array, trained: Trained[Any]) -> Trained[Any]:
        row_key, noise_key = jax.random.split(jax.random.fold_in(key, step))
        rows = jax.random.randint(row_key, (_BATCH,), 0, len(data[0]))
        inputs, outcomes, known, terminated = (column[rows] for column in data)
        noise = _NOISE * jax.random.normal(noise_key, (_BATCH, size))
        inputs = inputs.at[:, :size].add(noise)
        outcomes = outcomes.at[:, :size].add(-noise / change_scale)

        def loss(network: Any) -> tuple[Array, None]:
            values = network.values(inputs)
            errors = jnp.where(known, (values[:, :-1] - outcomes) ** 2, 0).sum(-1)
            ending = optax.sigmoid_binary_cross_entropy(values[:, -1], terminated)
            return (errors + ending).mean(), None

        rate = schedule.scheduled(_LEARNING_RATE, step, jnp.asarray(_UPDATES))
        return trained.descend(loss, rate)[0]

    return jax.lax.fori_loop(0, _UPDATES, update, first).network


@eqx.filter_jit
def _predict(network: Any, inputs: Any) -> Any:
    return network.values(inputs)
