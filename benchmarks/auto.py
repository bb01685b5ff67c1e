"""`train` with no options beyond the roles: its gain, its claims, and its time beside a peer's."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv

import backtrail as bt
from backtrail.demo import ROLES, Process
from backtrail.evaluation import Interval
from benchmarks.harness import DATA, Results, hardware, print_table
from benchmarks.quality.__main__ import peer
from benchmarks.quality.real import HILLSTROM
from benchmarks.quality.task import Task

OBD_ROLES = {
    "time": "timestamp",
    "action": "item_id",
    "reward": "click",
    "propensity": "propensity_score",
}


def train(log: Path, roles: dict[str, str], folder: Path, one_core: bool = False) -> dict:
    """Through the command, so that the time includes start-up and reading."""
    flags = [part for role, column in roles.items() for part in (f"--{role}", column)]
    command = [sys.executable, "-m", "backtrail", "train", log, *flags, "--out", folder / "policy"]
    began = time.perf_counter()
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if one_core else {})
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, env=environment) as process:
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    evaluation = result["evaluation"]
    return {
        "seconds": time.perf_counter() - began,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss / 1000,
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


def on_obd(log: str, with_table: bool) -> dict:
    table = {"action-table": DATA / "obd" / f"{log}-item_context.csv"} if with_table else {}
    with tempfile.TemporaryDirectory() as folder:
        return train(DATA / "obd" / f"{log}-all.csv.gz", OBD_ROLES | table, Path(folder))


def hillstrom(rows: int) -> pd.DataFrame:
    """Its own rows, or past their number, new customers like them.

    These get a visit drawn at the rate of their kind. Copied visits could be learned by heart.
    """
    table, rng = pd.read_csv(DATA / "trials" / "hillstrom.csv.gz"), np.random.default_rng(0)
    kinds = ["segment", "mens", "womens", "newbie", "zip_code"]
    table["rate"] = table.groupby(kinds)["visit"].transform("mean")
    table = table.sample(rows, replace=rows > len(table), random_state=0)
    if not table.index.is_unique:
        table["history"] += rng.random(rows)
        table["visit"] = (rng.random(rows) < table["rate"]).astype(int)
    return table[HILLSTROM].assign(action=table["segment"], reward=table["visit"])


def on_hillstrom(rows: int, one_core: bool = False) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        hillstrom(rows).to_csv(log := Path(folder) / "log.csv", index=False)
        return train(log, {"propensity": "uniform"}, Path(folder), one_core)


def forest_on_hillstrom(rows: int) -> dict:
    log = hillstrom(rows)
    found = peer("econml", "forest", Task(log, log[HILLSTROM][:1], len), seed=0)
    return {key: found[key] for key in ("seconds", "cpu_seconds")}


def speed(rows: int, results: Results) -> None:
    jobs = {
        f"`train`, {rows:,} rows": partial(on_hillstrom, rows),
        f"`train`, {rows:,} rows, on one core": partial(on_hillstrom, rows, one_core=True),
        f"`train`, {4 * rows:,} rows": partial(on_hillstrom, 4 * rows),
        f"`train`, {4 * rows:,} rows, on one core": partial(on_hillstrom, 4 * rows, one_core=True),
        f"`train`, {10 * rows:,} rows": partial(on_hillstrom, 10 * rows),
        f"`DRPolicyForest.fit`, {rows:,} rows": partial(forest_on_hillstrom, rows),
    }
    table = []
    for name, job in jobs.items():
        found = results.measure(name, job)
        peak = f"{found['peak_mb']:.0f}" if "peak_mb" in found else ""
        table.append([name, f"{found['seconds']:.1f}", f"{found['cpu_seconds']:.1f}", peak])
    print_table(["Hillstrom", "Seconds", "CPU seconds", "Peak MB"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20_000)
    parser.add_argument("--logs", type=int, default=3, help="how many of the demo's logs")
    parser.add_argument("--rows", type=int, default=64_000, help="of Hillstrom's, for the times")
    arguments, results, rows = parser.parse_args(), Results("auto"), []
    keys = ("chosen", "verdict", "difference")
    for seed in range(arguments.logs):
        name = f"demo, {arguments.episodes:,} episodes, seed {seed}"
        found = results.measure(name, partial(on_demo, arguments.episodes, seed))
        truth = [f"{found['gain']:.1f}", f"{found['share']:.0%}"]
        rows.append([name, *map(found.get, keys), *truth, f"{found['seconds']:.0f}"])
    for log, with_table in (
        product(("random", "bts"), (False, True)) if (DATA / "obd").is_dir() else ()
    ):
        name = f"obd {log}" + ", with its item table" * with_table
        found = results.measure(name, partial(on_obd, log, with_table))
        rows.append([name, *map(found.get, keys), "", "", f"{found['seconds']:.0f}"])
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
    if (DATA / "trials").is_dir():
        speed(arguments.rows, results)


if __name__ == "__main__":
    main()
