"""Updates and served decisions per second, taking turns with the latest release. The best turn counts.

`acting`, `convert` and `fast_evaluate` time the release themselves. Serving needs `wrk`.
"""

import argparse
import sys
from functools import partial

from benchmarks.harness import (
    DATA,
    PEERS,
    RELEASE,
    ROOT,
    Results,
    hardware,
    print_table,
    release_python,
    run_json,
)
from benchmarks.updates import LOGS

_UPDATES = """
import json, backtrail as bt
policy = bt.train({log!r}, algorithm={algorithm!r}, hidden=[{width}] * 2, updates={updates})
print(json.dumps({{"rate": policy.training["updates_per_second"]}}))
"""
_SERVING = """
import json
from benchmarks.serving import POLICIES, measure
print(json.dumps(measure(POLICIES["mlp 64,64"], 2)["act 1"]))
"""


def best_rates(code: str, turns: int) -> list[float]:
    """The release's rate, and ours. Each runs in its own folder, with its own benchmarks."""
    sides = [(release_python(), PEERS / RELEASE), (sys.executable, ROOT)]
    rates = [
        [run_json([python, "-c", code], cwd=folder)["rate"] for python, folder in sides]
        for _ in range(turns)
    ]
    return [max(side) for side in zip(*rates, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2)
    turns, results = parser.parse_args().turns, Results("against_release")
    work = {
        f"`{algorithm}` updates, {width},{width}": _UPDATES.format(
            log=str(DATA / log), algorithm=algorithm, width=width, updates=updates
        )
        for width, updates in ((64, 4000), (256, 600))
        for algorithm, log in LOGS.items()
    }
    work["`/act` on one connection"] = _SERVING
    rows = []
    for name, code in work.items():
        released, ours = results.measure(name, partial(best_rates, code, turns))
        rows.append([name, f"{released:,.0f}", f"{ours:,.0f}", f"{ours / released:.2f}"])
    print_table(["Per second", "The release", "Now", "Ratio"], rows)
    print(f"Measured on {hardware()}.")


if __name__ == "__main__":
    main()
