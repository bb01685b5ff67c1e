"""Mean return with default settings, beside d3rlpy's after the same number of updates.

d3rlpy keeps its defaults, but gets batches of 256 and scaled observations and actions. Its
continuous CQL gets hidden layers of 64,64, since its default makes only a few updates a second.
"""

import argparse
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import backtrail as bt
from benchmarks.arrays import train_d3rlpy
from benchmarks.harness import DATA, Results, print_table

EPISODES, START_SEED = 100, 1000


class Line(NamedTuple):
    log: str
    env: str
    algorithms: tuple[str, ...]
    mark: float
    rescale: bool = False


LINES = [
    Line("rllib/parquet/cartpole-v1_large", "CartPole-v1", ("bc", "marwil"), 400),
    Line("d3rlpy/cartpole_v1.1.0.h5", "CartPole-v0", ("cql", "bcq", "iql"), 190),
    Line("d3rlpy/pendulum_v1.1.0.h5", "Pendulum-v1", ("iql", "td3bc", "rebrac"), -175),
    Line(
        "rllib/parquet/pendulum-v1_enormous",
        "Pendulum-v1",
        ("iql", "td3bc", "rebrac", "cql"),
        -200,
        True,
    ),
]


def ours(line: Line, algorithm: str, seed: int) -> dict[str, Any]:
    logs, processor = bt.read(DATA / line.log), time.process_time()
    policy = bt.train(logs, algorithm=algorithm, seed=seed)
    result = {key: policy.training[key] for key in ("updates", "seconds")}
    result["cpu_seconds"] = time.process_time() - processor
    played = bt.rollout(policy, line.env, episodes=EPISODES, seed=START_SEED, rescale=line.rescale)
    return result | {"mean_return": played.mean_return}


def theirs(line: Line, algorithm: str, seed: int, updates: int) -> Any:
    continuous = line.env.startswith("Pendulum")
    return train_d3rlpy(
        bt.read(DATA / line.log),
        algorithm=algorithm,
        seed=seed,
        updates=updates,
        hidden=[64, 64] if continuous and algorithm == "cql" else None,
        scale=True,
        threads=1,
        env=line.env,
        episodes=EPISODES,
        start_seed=START_SEED,
        action_factor=2 if line.rescale else 1,
    )


def d3rlpy_has(line: Line, algorithm: str) -> bool:
    return algorithm != "marwil" and not (algorithm == "iql" and line.env.startswith("CartPole"))


def summarise(runs: list[dict[str, Any]]) -> list[str]:
    if not runs:
        return ["none", ""]
    returns = np.array([run["mean_return"] for run in runs])
    error = f"± {returns.std(ddof=1) / np.sqrt(len(runs)):.1f}" if len(runs) > 1 else "(1 seed)"
    wall, processor = (np.mean([run[key] for run in runs]) for key in ("seconds", "cpu_seconds"))
    return [f"{returns.mean():.1f} {error}", f"{wall:.0f} ({processor:.0f})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=3, help="0 leaves d3rlpy out")
    arguments = parser.parse_args()
    results, peer = Results("learning"), Results("learning_d3rlpy")
    cases = [(line, algorithm) for line in LINES for algorithm in line.algorithms]
    runs: dict[Any, tuple[list[Any], list[Any]]] = {case: ([], []) for case in cases}
    for seed in range(arguments.seeds):
        for line, algorithm in cases:
            key, (own, other) = f"{line.log} {algorithm} {seed}", runs[line, algorithm]
            own.append(results.measure(key, partial(ours, line, algorithm, seed)))
            if seed < arguments.peer_seeds and d3rlpy_has(line, algorithm):
                updates = own[-1]["updates"]
                other.append(
                    peer.measure(
                        f"{key} {updates}", partial(theirs, line, algorithm, seed, updates)
                    )
                )
    print_table(
        [
            "Log",
            "Algorithm",
            "Updates",
            "Mark",
            "backtrail",
            "Seconds (CPU)",
            "d3rlpy",
            "Seconds (CPU)",
        ],
        [
            [line.log, algorithm, own[0]["updates"], line.mark, *summarise(own), *summarise(other)]
            for (line, algorithm), (own, other) in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
