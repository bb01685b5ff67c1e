"""Updates per second beside d3rlpy's, on the same log, network, batch size and cores.

d3rlpy is run with each number of threads, and its best counts. Its own graph compilation needs CUDA.
A second table has two of `auto`'s candidates at once, beside one that is held to one core.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import jax
import numpy as np

import backtrail as bt
from backtrail.auto.candidates import Candidate, train_all
from backtrail.spec import TrainOptions
from benchmarks.arrays import train_d3rlpy
from benchmarks.harness import DATA, Results, print_table, run_json, timed

BATCH = 256
LOGS = {
    "bc": "d3rlpy/cartpole_v1.1.0.h5",
    "cql": "d3rlpy/cartpole_v1.1.0.h5",
    "iql": "d3rlpy/pendulum_v1.1.0.h5",
    "td3bc": "d3rlpy/pendulum_v1.1.0.h5",
}
# Products with the hidden layer's matrix per update: 1 for a forward pass, 3 with its gradient.
PRODUCTS = {"bc": 3, "cql": 3 + 2, "iql": 4 * 3 + 3, "td3bc": 2 * 3 + 3 + (3 + 2) / 2}


def ours(algorithm: str, width: int, updates: int) -> float:
    logs = bt.read(DATA / LOGS[algorithm])
    policy = bt.train(
        logs, algorithm=algorithm, hidden=[width] * 2, batch_size=BATCH, updates=updates
    )
    return policy.training["updates_per_second"]


def theirs(algorithm: str, width: int, updates: int) -> float:
    job = {"algorithm": algorithm, "hidden": [width] * 2, "updates": updates, "warm_up": 20}
    logs, cores = bt.read(DATA / LOGS[algorithm]), os.cpu_count() or 1
    return updates / train_d3rlpy(logs, **job, threads=sorted({1, cores}))["seconds"]


def both(algorithm: str, width: int, updates: int, peer_updates: int) -> tuple[float, float]:
    updates = updates if width <= 64 else updates // 8
    return ours(algorithm, width, updates), theirs(algorithm, width, peer_updates)


def side_by_side(algorithm: str, updates: int, count: int) -> float:
    """The updates per second of `count` candidates together, going by the slowest."""
    logs = bt.read(DATA / LOGS[algorithm])
    options = TrainOptions(algorithm=algorithm, hidden=(64, 64), batch_size=BATCH, updates=updates)
    candidates = [
        Candidate(str(seed), options.replace(seed=seed), logs, None, None, resume=False)
        for seed in range(count)
    ]
    ours(algorithm, 64, 1)  # Compiles, so that they start together.
    policies: Any = train_all(candidates, None, lambda text: None)
    return count * min(policy.training["updates_per_second"] for policy in policies)


def one_and_two(algorithm: str, updates: int) -> list[float]:
    """Each in a process that is held to as many cores as it has candidates."""
    cores, rates = sorted(os.sched_getaffinity(0)), []
    for count in (1, 2):
        job = json.dumps([algorithm, updates, count])
        held = ["taskset", "-c", ",".join(map(str, cores[:count]))]
        rates.append(run_json([*held, sys.executable, "-m", __spec__.name, "--job", job])["rate"])
    return rates


def product_rate() -> float:
    """The machine's float32 operations per second on large matrices, in NumPy or XLA."""
    matrix = np.ones((2048, 2048), np.float32)
    on_device, product = jax.device_put(matrix), jax.jit(jax.numpy.matmul)
    ways = [lambda: matrix @ matrix, lambda: product(on_device, on_device).block_until_ready()]
    return 2 * 2048**3 / min(timed(way) for way in ways for _ in range(4))


def medians(
    results: Results, key: str, work: Callable[[], Any], repeats: int
) -> tuple[float, float]:
    turns = [results.measure(f"{key} {turn}", work) for turn in range(repeats)]
    first, second = map(median, zip(*turns, strict=True))
    return first, second


def beside_d3rlpy(results: Results, arguments: argparse.Namespace) -> None:
    peak = results.measure("product rate", product_rate)
    rows: list[list[Any]] = []
    for width in (64, 256):
        hidden, ratios = f"{width},{width}", []
        for name in arguments.algorithms:
            work = partial(both, name, width, arguments.updates, arguments.peer_updates)
            own, peer = medians(results, f"{name} {width}", work, arguments.repeats)
            ratios.append(own / peer)
            share = f"{own * PRODUCTS[name] * 2 * BATCH * width**2 / peak:.0%}"
            rows.append([hidden, name, f"{own:,.0f}", f"{peer:.0f}", f"{own / peer:.1f}", share])
        rows.append([hidden, "geometric mean", "", "", f"{geometric_mean(ratios):.1f}", ""])
    share = f"Share of {peak / 1e9:.0f} GFLOP/s"
    print_table(["Hidden", "Algorithm", "backtrail", "d3rlpy", "Ratio", share], rows)


def two_candidates(results: Results, arguments: argparse.Namespace) -> None:
    rows = []
    for name in arguments.algorithms:
        work = partial(one_and_two, name, arguments.updates)
        one, two = medians(results, f"{name} together", work, arguments.repeats)
        rows.append([name, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}"])
    print_table(["Algorithm", "One on one core", "Two on two cores", "Ratio"], rows)


def main() -> None:
    parts = {"d3rlpy": beside_d3rlpy, "candidates": two_candidates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--algorithms", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--updates", type=int, default=8000, help="an eighth of it at 256,256")
    parser.add_argument("--peer-updates", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3, help="turns for each side; medians count")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps({"rate": side_by_side(*json.loads(arguments.job))}))
        return
    for part in arguments.parts:
        parts[part](Results("updates"), arguments)


if __name__ == "__main__":
    main()
