"""Rows per second from `bt.batches` and from RLlib's offline data pipeline, in batches of 1,024.

Both read the same Parquet log. Rates leave out the set-up, which is the time to the first batch;
RLlib's includes starting Ray and caching its prepared batches.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import backtrail as bt
from benchmarks.harness import Results, hardware, print_table, run_peer
from benchmarks.rllib_log import write_log

BATCH = 1024


def ours(log: Path, seconds: float, hold: str) -> dict[str, float]:
    started = time.perf_counter()
    with bt.batches(bt.read(log), BATCH, hold=hold) as stream:
        next(stream)
        rows, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            rows += len(next(stream)["obs"])
        return {"rows_per_second": rows / (time.perf_counter() - start), "set_up": start - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000, help="also run at a tenth of this")
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    results, table = Results("batches"), []
    for rows in (arguments.rows // 10, arguments.rows):
        with tempfile.TemporaryDirectory() as folder:
            log = write_log(Path(folder) / "log", rows)
            work = {
                "RLlib, cached": partial(run_peer, "rllib", "rllib_offline.py", "batches", log),
                "backtrail": partial(ours, log, hold="auto"),
                "backtrail, prepared anew each epoch": partial(ours, log, hold="nothing"),
            }
            measured = {
                name: results.measure(f"{name} {rows}", partial(run, arguments.seconds))
                for name, run in work.items()
            }
        peer = measured["RLlib, cached"]["rows_per_second"]
        for name, one in measured.items():
            rate = one["rows_per_second"]
            table.append(
                [f"{rows:,}", name, f"{one['set_up']:.1f}", f"{rate:,.0f}", f"{rate / peer:.1f}"]
            )
    print(f"{hardware()}.\n")
    print_table(["Rows", "Pipeline", "Set-up (s)", "Rows per second", "Times RLlib"], table)


if __name__ == "__main__":
    main()
