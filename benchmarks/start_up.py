"""Whole commands in fresh processes: help, inspect, and a CartPole policy that scores 350.

Every side trains only about as long as it needs for the mark. Scoring is not timed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import backtrail as bt
from benchmarks.arrays import save_arrays
from benchmarks.harness import DATA, Results, peer_python, print_table, run_peer, timed

LOG, SMALL = DATA / "rllib/parquet/cartpole-v1_large", DATA / "rllib/json/cartpole-small.json"
MARK, UPDATES = 350, 500
BACKTRAIL = [sys.executable, "-m", "backtrail"]


def seconds(*command: object, repeats: int = 3, **options: Any) -> float:
    run = partial(
        subprocess.run, list(map(str, command)), check=True, capture_output=True, **options
    )
    return min(timed(run) for _ in range(repeats))


def ours(folder: Path) -> dict[str, float]:
    command = [
        *BACKTRAIL,
        "train",
        LOG,
        "--algorithm",
        "bc",
        "--updates",
        UPDATES,
        "--out",
        folder / "p",
    ]
    environment = os.environ | {"BACKTRAIL_CACHE": str(folder / "cache")}
    cold = seconds(*command, repeats=1, env=environment)
    compiled = len(list((folder / "cache").iterdir()))
    cached = seconds(*command, repeats=1, env=environment)
    return {
        "cold": cold,
        "cached": cached,
        "compiled_again": len(list((folder / "cache").iterdir())) - compiled,
        "mean_return": bt.rollout(folder / "p", "CartPole-v1", episodes=20, seed=1000).mean_return,
    }


def d3rlpy(folder: Path) -> dict[str, float]:
    save_arrays(bt.read(LOG), folder / "arrays.npz")
    job = {
        "arrays": str(folder / "arrays.npz"),
        "algorithm": "bc",
        "updates": UPDATES,
        "hidden": [64, 64],
    }
    job |= {"threads": 1, "scale": True, "save": str(folder / "policy.d3")}
    took = timed(lambda: run_peer("d3rlpy", "d3rlpy_train.py", json.dumps(job)))
    job |= {"env": "CartPole-v1", "episodes": 20, "start_seed": 1000}
    return run_peer("d3rlpy", "d3rlpy_train.py", json.dumps(job)) | {"seconds": took}


def rllib(folder: Path) -> dict[str, float]:
    began = time.perf_counter()
    result = run_peer("rllib", "rllib_cold.py", LOG, folder / "rllib", MARK)
    return result | {"seconds": time.perf_counter() - began - result["scoring"]}


def main() -> None:
    results = Results("start_up")
    importing = results.measure(
        "import", lambda: seconds(peer_python("d3rlpy"), "-c", "import d3rlpy")
    )
    rows = []
    for arguments in (["--help"], ["inspect", SMALL]):
        took = results.measure(str(arguments[0]), partial(seconds, *BACKTRAIL, *arguments))
        rows.append(
            [
                f"`{arguments[0]}`",
                f"{took:.2f}",
                f"`import d3rlpy` {importing:.2f}",
                f"{importing / took:.1f}",
            ]
        )
    with tempfile.TemporaryDirectory() as name:
        own = results.measure("backtrail", partial(ours, Path(name)))
        for title, peer in (("d3rlpy", d3rlpy), ("RLlib", rllib)):
            other = results.measure(title, partial(peer, Path(name)))
            theirs = f"{title} {other['seconds']:.1f}, scoring {other['mean_return']:.0f}"
            work = f"Cold `train`, scoring {own['mean_return']:.0f}"
            rows.append(
                [work, f"{own['cold']:.2f}", theirs, f"{other['seconds'] / own['cold']:.1f}"]
            )
    rows.append(
        [
            f"Second `train`, {own['compiled_again']} programs compiled",
            f"{own['cached']:.2f}",
            "",
            "",
        ]
    )
    print_table(["Command", "Seconds", "Peer, seconds", "Ratio"], rows)


if __name__ == "__main__":
    main()
