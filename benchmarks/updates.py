"""Updates per second beside d3rlpy's, on the same log, network, batch size and cores.

d3rlpy is run with each number of threads, and its best counts. Its own graph compilation needs CUDA.
"""

import argparse
import os
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import jax
import numpy as np

import backtrail as bt
from benchmarks.arrays import train_d3rlpy
from benchmarks.harness import DATA, Results, print_table, timed

BATCH = 256
LOGS = {
    "bc": "d3rlpy/cartpole_v1.1.0.h5",
    "cql": "d3rlpy/cartpole_v1.1.0.h5",
    "iql": "d3rlpy/pendulum_v1.1.0.h5",
    "td3bc": "d3rlpy/pendulum_v1.1.0.h5",
}
# Products with the hidden layer's matrix per update: 1 for a forward pass, 3 with its gradient.
PRODUCTS = {"bc": 3, "cql": 3 + 2, "iql": 4 * 3 + 3, "td3bc": 2 * 3 + 3 + (3 + 2) / 2}


def ours(algorithm: str, width: int) -> float:
    logs, updates = bt.read(DATA / LOGS[algorithm]), 8000 if width <= 64 else 1000
    policy = bt.train(
        logs, algorithm=algorithm, hidden=[width] * 2, batch_size=BATCH, updates=updates
    )
    return policy.training["updates_per_second"]


def theirs(algorithm: str, width: int, updates: int) -> float:
    job = {"algorithm": algorithm, "hidden": [width] * 2, "updates": updates, "warm_up": 20}
    logs, cores = bt.read(DATA / LOGS[algorithm]), os.cpu_count() or 1
    return updates / train_d3rlpy(logs, **job, threads=sorted({1, cores}))["seconds"]


def both(algorithm: str, width: int, peer_updates: int) -> tuple[float, float]:
    return ours(algorithm, width), theirs(algorithm, width, peer_updates)


def product_rate() -> float:
    """The machine's float32 operations per second on large matrices, in NumPy or XLA."""
    matrix = np.ones((2048, 2048), np.float32)
    on_device, product = jax.device_put(matrix), jax.jit(jax.numpy.matmul)
    ways = [lambda: matrix @ matrix, lambda: product(on_device, on_device).block_until_ready()]
    return 2 * 2048**3 / min(timed(way) for way in ways for _ in range(4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-updates", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3, help="turns for each side; medians count")
    arguments, results = parser.parse_args(), Results("updates")
    peak = results.measure("product rate", product_rate)
    rows: list[list[Any]] = []
    for width in (64, 256):
        ratios = []
        for name in LOGS:
            work = partial(both, name, width, arguments.peer_updates)
            turns = [results.measure(f"{name} {width} {k}", work) for k in range(arguments.repeats)]
            own, peer = map(median, zip(*turns, strict=True))
            ratios.append(own / peer)
            share = own * PRODUCTS[name] * 2 * BATCH * width**2 / peak
            rows.append(
                [
                    f"{width},{width}",
                    name,
                    f"{own:,.0f}",
                    f"{peer:.0f}",
                    f"{own / peer:.1f}",
                    f"{share:.0%}",
                ]
            )
        rows.append(
            [f"{width},{width}", "geometric mean", "", "", f"{geometric_mean(ratios):.1f}", ""]
        )
    print_table(
        [
            "Hidden",
            "Algorithm",
            "backtrail",
            "d3rlpy",
            "Ratio",
            f"Share of {peak / 1e9:.0f} GFLOP/s",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
