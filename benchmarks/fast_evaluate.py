"""Time to evaluate a large bandit log and a large sequential one, with every estimator and check."""

import argparse
import time
from dataclasses import replace

import numpy as np

import backtrail as bt
from backtrail.evaluation import evaluate
from benchmarks.harness import hardware, print_table
from benchmarks.processes import PROCESSES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=600_000)
    rows = parser.parse_args().rows
    even = np.arange(rows) % 2 == 0
    bandit = {
        "x": np.random.default_rng(0).random(rows),
        "action": np.where(even, "a", "b"),
        "reward": even * 1.0,
        "propensity": np.full(rows, 0.5),
    }
    process = replace(PROCESSES["5 steps"], episodes=rows // 5)
    cases = {
        "bandit": (bandit, "always:a", 1.0),
        "5 steps": (process.simulate(0), process.rule, process.truth()[0]),
    }
    table = []
    for name, (log, rule, truth) in cases.items():
        began = time.perf_counter()
        logs = bt.read(log)
        read = time.perf_counter()
        found = evaluate(rule, logs, gamma=process.gamma)
        seconds = [f"{read - began:.1f}", f"{time.perf_counter() - read:.1f}"]
        table.append([name, f"{logs.rows:,}", f"{truth:.4g}", found.value, *seconds])
    print(f"On {hardware()}.\n")
    print_table(["Log", "Rows", "True value", "Estimate", "Reading (s)", "Evaluating (s)"], table)


if __name__ == "__main__":
    main()
