"""CartPole with its velocities hidden: clones of a good controller, with memory and without."""

from functools import partial

import gymnasium
import numpy as np

import backtrail as bt
from benchmarks.harness import Results, print_table

VISIBLE = [0, 2]


def without_velocities() -> gymnasium.Env:
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda x: x[VISIBLE], space
    )


def controller_log(episodes: int, steps: int) -> bt.Logs:
    """A linear controller that sees everything, and is pushed at random on a tenth of its steps."""
    rng, env, rows = np.random.default_rng(0), gymnasium.make("CartPole-v1"), []
    for episode in range(episodes):
        state, _ = env.reset(seed=episode)
        for _ in range(steps):
            action = (
                int(state @ [0.1, 0.5, 10, 2] > 0) if rng.random() > 0.1 else int(rng.integers(2))
            )
            rows.append((episode, state[VISIBLE], action, 1.0))
            state, _, fell, _, _ = env.step(action)
            if fell:
                break
    columns = map(np.array, zip(*rows, strict=True))
    return bt.read(dict(zip(["episode", "obs", "action", "reward"], columns, strict=True)))


def score(encoder: str) -> list[float]:
    policy = bt.train(controller_log(400, 50), algorithm="bc", encoder=encoder)
    played = bt.rollout(policy, without_velocities, episodes=50, seed=1000)
    return [played.mean_return, played.standard_error]


def main() -> None:
    results = Results("memory_task")
    scores = {
        encoder: results.measure(encoder, partial(score, encoder)) for encoder in ("mlp", "gru")
    }
    print_table(
        ["Encoder", "Mean return"],
        [[name, "{:.1f} ± {:.1f}".format(*s)] for name, s in scores.items()],
    )


if __name__ == "__main__":
    main()
