"""Memory on a million rows, a tenth of them in one episode: nothing is padded, and nothing grows."""

import resource
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import backtrail as bt
from benchmarks.harness import Results, print_table


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def write_log(path: Path) -> None:
    rng = np.random.default_rng(0)
    episode = np.minimum(np.arange(1_000_000) // 9, 100_000)
    columns = {f"x{i}": rng.random(len(episode), np.float32) for i in range(20)}
    outcome = {"action": rng.integers(0, 4, len(episode)), "reward": rng.random(len(episode))}
    pq.write_table(pa.table({"episode": episode, **columns, **outcome}), path)


def measure() -> dict[str, Any]:
    train, idle, at_step = bt.train, resident_megabytes(), {}
    with tempfile.TemporaryDirectory() as folder:
        write_log(path := Path(folder) / "log.parquet")
        logs = bt.read(path)
        note = [lambda progress: at_step.update({progress.step: resident_megabytes()})]
        train(logs, algorithm="cql", hidden=[64, 64], updates=20_000, callbacks=note)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return {
        "episodes": logs.episodes,
        "peak": peak - idle,
        "early": at_step[2000],
        "late": at_step[20_000],
    }


def main() -> None:
    found = Results("flat_memory").measure("million rows", measure)
    print_table(
        ["Episodes", "Peak above idle, MB", "At update 2,000, MB", "At update 20,000, MB"],
        [[f"{found[key]:,.0f}" for key in ("episodes", "peak", "early", "late")]],
    )


if __name__ == "__main__":
    main()
