"""Shuffled Parquet rows to an episode store, against DuckDB alone.

python -m benchmarks.convert [--rows 10000000] [--repeats 3]
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import Results, hardware, print_table
from benchmarks.shuffled_log import STEPS, measure, write_shuffled_log

_DUCKDB = """
import sys, duckdb
database = duckdb.connect()
database.execute("SET enable_progress_bar = false")
database.read_parquet(sys.argv[1]).order("episode, time").write_parquet(sys.argv[2])
"""


def compare(rows: int, repeats: int) -> dict[str, Any]:
    """All run as fresh processes, in turn, so start-up counts. The best time of each is kept."""
    with tempfile.TemporaryDirectory(prefix="backtrail-benchmark-") as scratch:
        log, store, sorted_file = (Path(scratch) / x for x in ("log", "store", "sorted.parquet"))
        write_shuffled_log(log, rows)
        runs: dict[str, list[dict[str, Any]]] = {"duckdb": [], "backtrail": []}
        for _ in range(repeats):
            runs["duckdb"].append(measure("-c", _DUCKDB, log / "*.parquet", sorted_file))
            sorted_file.unlink()
            run = measure("-m", "backtrail", "convert", log, "--out", store, "--json")
            shutil.rmtree(store)
            found = run.pop("result")
            if (found["rows"], found["episodes"]) != (rows, -(-rows // STEPS)):
                raise RuntimeError(f"It made {found['episodes']} episodes of {found['rows']} rows.")
            runs["backtrail"].append(run)
    return {name: min(times, key=lambda run: run["seconds"]) for name, times in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    results, table = Results("convert"), []
    for rows in (arguments.rows // 10, arguments.rows):
        found = results.measure(f"{rows}", lambda rows=rows: compare(rows, arguments.repeats))
        theirs, ours = found["duckdb"], found["backtrail"]
        costs = [f"{x['seconds']:.1f} s, {x['peak_bytes'] / 1e9:.2f} GB" for x in (theirs, ours)]
        table.append([f"{rows:,}", *costs, f"{ours['seconds'] / theirs['seconds']:.2f}"])
    print_table(["Rows", "DuckDB alone", "backtrail convert", "Ratio"], table)
    print(f"Measured on {hardware()}.")


if __name__ == "__main__":
    main()
