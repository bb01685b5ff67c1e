"""Are the intervals and verdicts right as often as they say, on processes with exact values?"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import backtrail as bt
from benchmarks.harness import Results, hardware, print_table, run_peer
from benchmarks.processes import ACTIONS, PROCESSES, Process

BATCH = 10
FIRST_SEED = 1000
"""The estimators were developed on logs with lower seeds."""
PEER_UPDATES = {"bandit, rare clicks": 2000, "5 steps": 3000, "40 steps": 8000, "open": 8000}
"""d3rlpy copies its target every 100 updates, and each copy looks one step further."""


def judge(process: Process, seeds: range) -> list[dict]:
    found = []
    for seed in seeds:
        logs = bt.read(process.simulate(seed), **process.reading)
        result = bt.evaluate(process.rule, logs, gamma=process.gamma).to_dict()
        found.append({key: result[key] for key in ("verdict", "value", "difference")})
    return found


def peer_estimate(process: Process, seed: int, updates: int) -> float:
    log = process.simulate(seed)
    order = np.lexsort((log["time"], log["episode"]))
    log = {name: column[order] for name, column in log.items()}
    last = np.append(np.diff(log["episode"]) != 0, True)
    columns = [log["level"], log["noise"], *(log["region"] == r for r in np.unique(log["region"]))]
    if process.steps:  # Our estimators know the step, so the peer gets it too.
        columns.append(log["time"] / process.steps)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            path := Path(folder) / "log.npz",
            observations=np.column_stack(columns).astype(np.float32),
            actions=np.searchsorted(ACTIONS, log["action"]),
            rewards=log["reward"].astype(np.float32),
            terminals=log["terminated"],
            timeouts=last & ~log["terminated"],
            starts=log["time"] == 0,
            policy=process.policy.argmax(axis=1),
            gamma=process.gamma,
        )
        return run_peer("d3rlpy", "d3rlpy_fqe.py", path, updates)["estimate"]


def covers(interval: dict, truth: float) -> bool:
    return interval["low"] is None or interval["low"] <= truth <= interval["high"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=100, help="per process, in tens")
    parser.add_argument("--peer-logs", type=int, default=3, help="per process that d3rlpy runs on")
    arguments, results = parser.parse_args(), Results("calibration")
    rows, runs = [], {}
    for name, process in PROCESSES.items():
        value, gain = process.truth()
        runs[name] = [
            run
            for first in range(FIRST_SEED, FIRST_SEED + arguments.logs, BATCH)
            for run in results.measure(
                f"{name}/{first}", partial(judge, process, range(first, first + BATCH))
            )
        ]
        tallies = [
            [covers(run["value"], value) for run in runs[name]],
            [covers(run["difference"], gain) for run in runs[name]],
            [run["difference"]["low"] is None for run in runs[name]],
            *([run["verdict"] == said for run in runs[name]] for said in ("better", "worse")),
        ]
        shares = [f"{np.mean(tally):.0%}" for tally in tallies]
        rows.append([name, f"{process.episodes:,}", f"{gain:.3g}", *shares])
    print(
        f"{len(runs[name])} logs per process, on {hardware()}. A withheld interval counts as held.\n"
    )
    header = ["Process", "Episodes", "True gain", "Value held", "Gain held", "Withheld"]
    print_table([*header, "`better`", "`worse`"], rows)

    rows = []
    for name, updates in PEER_UPDATES.items() if arguments.peer_logs else ():
        process, seeds = PROCESSES[name], range(FIRST_SEED, FIRST_SEED + arguments.peer_logs)
        value = process.truth()[0]
        ours = [run["value"]["estimate"] for run in runs[name][: len(seeds)]]
        theirs = [
            results.measure(f"d3rlpy/{name}/{seed}", partial(peer_estimate, process, seed, updates))
            for seed in seeds
        ]
        errors = [np.abs(np.array(found) / value - 1).mean() for found in (ours, theirs)]
        rows.append([name, f"{value:.3g}", f"{updates:,}", *errors])
    if rows:
        rows.append(["mean", "", "", *np.mean([row[3:] for row in rows], axis=0)])
        print(
            f"Mean absolute error of the value, on the first {arguments.peer_logs} logs of each.\n"
        )
        print_table(
            ["Process", "True value", "d3rlpy's updates", "backtrail", "d3rlpy's FQE"],
            [[*row[:3], *(f"{error:.1%}" for error in row[3:])] for row in rows],
        )


if __name__ == "__main__":
    main()
