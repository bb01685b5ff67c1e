"""`train` with no options beyond the roles: the gain that it takes, and the claims that it makes."""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow.csv

import backtrail as bt
from backtrail.demo import ROLES, Process
from backtrail.evaluation import Interval
from benchmarks.harness import DATA, Results, hardware, print_table, run_json

OBD_ROLES = {
    "time": "timestamp",
    "action": "item_id",
    "reward": "click",
    "propensity": "propensity_score",
}


def train(log: Path, roles: dict[str, str], folder: Path) -> dict:
    """Through the command, so that the time includes start-up and reading."""
    flags = [part for role, column in roles.items() for part in (f"--{role}", column)]
    began = time.perf_counter()
    result = run_json(
        [
            sys.executable,
            "-m",
            "backtrail",
            "train",
            log,
            *flags,
            "--out",
            folder / "policy",
            "--json",
        ]
    )
    evaluation = result["evaluation"]
    return {
        "seconds": time.perf_counter() - began,
        "chosen": result["chosen"],
        "verdict": evaluation["verdict"],
        "difference": str(Interval(**evaluation["difference"])),
    }


def on_demo(episodes: int, seed: int) -> dict:
    process = Process()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pyarrow.csv.write_csv(process.simulate(episodes, seed), folder / "log.csv")
        result, policy = train(folder / "log.csv", ROLES, folder), bt.load(folder / "policy")
        gain = process.value(policy) - process.value(process.logging)
        return result | {"gain": gain, "share": process.share_of_gain(policy)}


def on_obd(log: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        return train(DATA / "obd" / f"{log}-all.csv.gz", OBD_ROLES, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20_000)
    parser.add_argument("--logs", type=int, default=3, help="how many of the demo's logs")
    arguments, results, rows = parser.parse_args(), Results("auto"), []
    keys = ("chosen", "verdict", "difference")
    for seed in range(arguments.logs):
        name = f"demo, {arguments.episodes:,} episodes, seed {seed}"
        found = results.measure(name, partial(on_demo, arguments.episodes, seed))
        truth = [f"{found['gain']:.1f}", f"{found['share']:.0%}"]
        rows.append([name, *map(found.get, keys), *truth, f"{found['seconds']:.0f}"])
    for log in ("random", "bts") if (DATA / "obd").is_dir() else ():
        found = results.measure(f"obd {log}", partial(on_obd, log))
        rows.append([f"obd {log}", *map(found.get, keys), "", "", f"{found['seconds']:.0f}"])
    print(f"On {hardware()}.\n")
    header = [
        "Log",
        "Chosen",
        "Verdict",
        "Estimated gain",
        "True gain",
        "Of the possible",
        "Seconds",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
