"""How the time to read a table grows with its columns, and with the length of one cell.

python -m benchmarks.wide_tables [--columns 5000] [--cell 1500000] [--repeats 3]
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa

import backtrail as bt
from backtrail.logs import write_table
from benchmarks.harness import hardware, print_table


def wide(columns: int) -> pa.Table:
    """300 rows of numbers, with one column of text in every ten."""
    rng = np.random.default_rng(0)
    features = {
        f"x{place}": rng.normal(size=300).round(4) if place % 10 else rng.choice(["a", "b"], 300)
        for place in range(columns)
    }
    return pa.table(features | {"action": rng.integers(0, 2, 300), "reward": rng.normal(size=300)})


def long(characters: int) -> pa.Table:
    notes = ["a", "b", "c", "d", "e", ("word 12, " * characters)[:characters]]
    return pa.table({"note": notes, "action": [0, 1] * 3, "reward": [1.0, 0, 2, 0, 1, 1]})


def seconds(table: pa.Table, suffix: str, repeats: int) -> float:
    """The least processor time for what `inspect` does."""
    with tempfile.TemporaryDirectory(prefix="backtrail-benchmark-") as folder:
        write_table(table, path := Path(folder, f"log.{suffix}"))
        times = []
        for _ in range(repeats):
            start = time.process_time()
            summary = bt.read(path).summary()
            times.append(time.process_time() - start)
    if len(summary["features"]) != table.num_columns - 2:
        raise RuntimeError(f"Read {len(summary['features'])} features from {suffix}.")
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, default=5000)
    parser.add_argument("--cell", type=int, default=1_500_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = []
    for title, make, size in (
        ("columns", wide, arguments.columns),
        ("characters", long, arguments.cell),
    ):
        for suffix in ("csv", "jsonl", "parquet"):
            seconds(make(10), suffix, 1)  # Imports are no part of the growth.
            small, large = (seconds(make(n), suffix, arguments.repeats) for n in (size // 10, size))
            rows.append(
                [
                    f"{size:,} {title}",
                    suffix,
                    f"{small:.2f} s",
                    f"{large:.2f} s",
                    f"{large / small:.1f}",
                ]
            )
    print_table(["Size", "Format", "A tenth of it", "All of it", "Ratio"], rows)
    print(f"Measured on {hardware()}.")


if __name__ == "__main__":
    main()
