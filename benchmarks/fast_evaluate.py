"""CPU time to evaluate logs of several kinds, beside the release's in the same run."""

import argparse
import json
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

import backtrail as bt
from benchmarks.calibration_logs import CASES
from benchmarks.processes import PROCESSES


def cases(rows: int, data: Path | None) -> dict[str, tuple]:
    """Each is a rule, a log and how to read it."""
    even = np.arange(rows) % 2 == 0
    bandit = {
        "x": np.random.default_rng(0).random(rows),
        "action": np.where(even, "a", "b"),
        "reward": even * 1.0,
        "propensity": np.full(rows, 0.5),
    }
    ladder, segment = PROCESSES["5 steps"], CASES["segment rule"]
    found = {
        "one decision": ("always:a", bandit, {}),
        "5 steps": (ladder.rule, replace(ladder, episodes=rows // 5).simulate(0), {}),
        "5 steps, small": (ladder.rule, ladder.simulate(0), {}),
        "no propensities, needs trees": (segment.policy, segment.log(0), {}),
    }
    if data is not None:
        mail = {"action": "segment", "reward": "visit", "ignore": ["conversion", "spend"]}
        shop = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}
        found["Hillstrom"] = ("always:Mens E-Mail", data / "trials" / "hillstrom.csv.gz", mail)
        found["Open Bandit"] = ("uniform", data / "obd" / "bts-all.csv.gz", shop)
    return found


def measure(rows: int, data: Path | None) -> dict[str, list[float]]:
    """The better of two turns, so that imports do not count. Each turn audits its log anew."""
    warnings.simplefilter("ignore")
    found = {}
    for name, (rule, log, reading) in cases(rows, data).items():
        seconds = []
        for logs in [bt.read(log, **reading) for _ in range(2)]:
            began = time.process_time()
            bt.evaluate(rule, logs)
            seconds.append(time.process_time() - began)
        found[name] = [logs.rows, min(seconds)]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=600_000)
    parser.add_argument("--data", type=Path, help="the folder of real logs")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.rows, arguments.data)))
        return
    # Only now, since the release cannot import it.
    from benchmarks.harness import hardware, print_table, release_python, run_json

    ours, released = (
        run_json([python, "-m", "benchmarks.fast_evaluate", "--measure", *sys.argv[1:]])
        for python in (sys.executable, release_python())
    )
    table = [
        [
            name,
            f"{rows:,}",
            f"{own:.2f}",
            f"{released[name][1]:.2f}",
            f"{own / released[name][1]:.1f}",
        ]
        for name, (rows, own) in ours.items()
    ]
    print(f"On {hardware()}.\n")
    print_table(["Log", "Rows", "CPU seconds", "The release's", "Ratio"], table)


if __name__ == "__main__":
    main()
