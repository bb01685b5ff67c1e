"""What Ray costs and gives: the driver's memory, `bc` on two workers beside RLlib on two learners,
the cost of an update and of an exchange of gradients, and the CartPole mark.

Every measurement runs in a process of its own with no network but loopback.
"""

import argparse
import contextlib
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    DATA,
    LOOPBACK_ONLY,
    ROOT,
    Results,
    hardware,
    print_table,
    run_json,
    run_peer,
)
from benchmarks.rllib_log import write_log

BATCH = 1024
ON_RAY = ["--ray", "local", "--workers", 2]
NETWORKS = ("64,64", "256,256", "1024,1024")
CARTPOLE = DATA / "rllib" / "parquet" / "cartpole-v1_large"
ITSELF = [sys.executable, "-m", "benchmarks.cluster"]


def inside(*arguments: object) -> Any:
    return run_json([LOOPBACK_ONLY, *ITSELF, *arguments], cwd=ROOT)


def command(*arguments: str) -> dict[str, Any]:
    """A `backtrail` command's JSON, with the wall time and peak memory of this process alone."""
    began = time.perf_counter()
    from backtrail.cli.app import main

    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([*arguments, "--json"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return json.loads(output.getvalue()) | {"wall": time.perf_counter() - began, "peak_mb": peak}


def on_one_core(*arguments: str) -> dict[str, Any]:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    return command(*arguments)


def exchange(rank: str, *sizes: str) -> dict[str, float]:
    """Seconds to average a vector of each size between two processes, inside a compiled loop."""
    other = subprocess.Popen([*ITSELF, "exchange", "1", *sizes]) if rank == "0" else None
    import jax
    import numpy as np

    from backtrail.cluster.mesh import stop_preempting
    from backtrail.replay.devices import AXIS, across_devices

    stop_preempting()
    jax.distributed.initialize(
        "127.0.0.1:7000", 2, int(rank), cluster_detection_method="deactivate"
    )
    mesh, whole = jax.sharding.Mesh(np.array(jax.devices()), (AXIS,)), jax.sharding.PartitionSpec()
    repeats, seconds = 500, {}

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    def average(vector: Any) -> Any:
        return jax.lax.fori_loop(0, repeats, lambda _, x: across_devices(x), vector)

    for size in sizes:
        vector = average(np.ones(int(size), np.float32))
        vector = average(vector).block_until_ready()
        began = time.perf_counter()
        average(vector).block_until_ready()
        seconds[size] = (time.perf_counter() - began) / repeats
    jax.distributed.shutdown()
    if other:
        other.wait()
    return seconds


def convert(folder: Path, rows: int) -> dict[str, Any]:
    log = write_log(folder / f"scattered-{rows}", rows, scattered=True)
    done = inside("command", "convert", log, "--out", folder / f"store-{rows}", *ON_RAY)
    return {key: done[key] for key in ("rows", "wall", "peak_mb")}


def cloning(log: Path, out: Path, hidden: str, batch: int, updates: int) -> list[object]:
    sizes = ["--hidden", hidden, "--batch-size", batch, "--updates", updates]
    return ["train", log, "--out", out, "--algorithm", "bc", *sizes]


def cartpole(out: Path) -> dict[str, Any]:
    inside("command", "train", CARTPOLE, "--out", out, "--algorithm", "bc", *ON_RAY)
    return inside("command", "rollout", out, "--env", "CartPole-v1", "--episodes", 50)


def show_memory(results: Results, folder: Path, rows: int) -> None:
    small, large = (
        results.measure(f"convert {count}", partial(convert, folder, count))
        for count in (rows // 10, rows)
    )
    print_table(
        ["Rows converted on two workers", "Seconds", "Driver's peak (MB)"],
        [[f"{x['rows']:,}", f"{x['wall']:.0f}", f"{x['peak_mb']:.0f}"] for x in (small, large)],
    )
    speed = (large["rows"] - small["rows"]) / (large["wall"] - small["wall"]) / 2
    print(f"Each further second converts {speed:,.0f} rows per worker.\n")


def show_speed(results: Results, log: Path, out: Path, updates: int) -> None:
    """Both train for the same time. The whole run adds starting Ray, reading and compiling."""
    arguments = cloning(log, out, NETWORKS[0], BATCH, updates)
    ours = results.measure(f"bc {updates}", partial(inside, "command", *arguments, *ON_RAY))
    seconds = updates / ours["updates_per_second"]
    train_peer = partial(run_peer, "rllib", "rllib_offline.py", "train", log, seconds)
    peer = results.measure(f"rllib bc {updates}", train_peer)
    runs = {
        "backtrail, two workers": (ours["updates_per_second"] * BATCH, ours["wall"] - seconds),
        "RLlib, two learners": (peer["rows_per_second"], peer["set_up"]),
    }
    rates = {name: (rate, rate * seconds / (seconds + wait)) for name, (rate, wait) in runs.items()}
    table = [[name, f"{runs[name][1]:.0f}", *(f"{x:,.0f}" for x in rates[name])] for name in runs]
    ratios = (f"{a / b:.1f}" for a, b in zip(*rates.values(), strict=True))
    print_table(
        [f"bc for {seconds:.0f} s", "Set-up (s)", "Rows/s while training", "Rows/s, whole run"],
        [*table, ["Ratio", "", *ratios]],
    )


def show_costs(results: Results, log: Path, out: Path, updates: int) -> None:
    alone = {
        hidden: results.measure(
            f"update {hidden} {updates}",
            partial(inside, "one-core", *cloning(log, out, hidden, BATCH // 2, updates // fewer)),
        )
        for hidden, fewer in zip(NETWORKS, (4, 20, 200), strict=True)
    }
    weights = [sum(one["parameters"]["default"].values()) for one in alone.values()]
    exchanges = results.measure("exchange", partial(inside, "exchange", 0, *weights))
    table = []
    for (hidden, one), count in zip(alone.items(), weights, strict=True):
        update, exchanged = 1 / one["updates_per_second"], exchanges[str(count)]
        gain = f"{2 * update / (update + exchanged):.2f}"
        table.append([hidden, f"{count:,}", f"{update * 1e3:.2f}", f"{exchanged * 1e3:.2f}", gain])
    header = ["Hidden", "Weights", f"Update of {BATCH // 2} rows on one core (ms)", "Exchange (ms)"]
    print_table([*header, "Implied gain from a second worker"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000, help="converted, and a tenth of it")
    parser.add_argument("--updates", type=int, default=40_000, help="of bc on two workers")
    arguments = parser.parse_args()
    results = Results("cluster")
    print(f"{hardware()}\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log, out = write_log(folder / "log", arguments.rows // 50), folder / "policy"
        show_memory(results, folder, arguments.rows)
        show_speed(results, log, out, arguments.updates)
        show_costs(results, log, out, arguments.updates)
        if CARTPOLE.exists():
            played = results.measure("cartpole", partial(cartpole, out))
            mean, error = played["mean_return"], played["standard_error"]
            print(f"Two-worker bc on CartPole: {mean:.0f} ± {error:.0f} (mark 400).")


PARTS = {"command": command, "one-core": on_one_core, "exchange": exchange}

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in PARTS:
        print(json.dumps(PARTS[sys.argv[1]](*sys.argv[2:])), flush=True)
    else:
        main()
