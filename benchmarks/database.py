"""Shuffled rows in PostgreSQL to an episode store, against a bare ADBC fetch and a DuckDB sort.

    python -m benchmarks.database [--rows 5000000] [--repeats 3]

It starts a server of its own on loopback. The peer holds all rows in memory and writes nothing.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.dataset
from adbc_driver_postgresql import dbapi

from benchmarks.harness import Results, hardware, print_table
from benchmarks.shuffled_log import STEPS, measure, write_shuffled_log
from tests import postgres

_QUERY = "SELECT * FROM decisions"
_FETCH_AND_SORT = """
import sys, duckdb
from adbc_driver_postgresql import dbapi
with dbapi.connect(sys.argv[1]) as connection, connection.cursor() as cursor:
    rows = cursor.execute(sys.argv[2]).fetch_arrow_table()
database = duckdb.connect()
database.execute("SET enable_progress_bar = false")
database.from_arrow(rows).order("episode, time").to_arrow_table()
"""


def fill(url: str, rows: int, folder: Path) -> None:
    write_shuffled_log(folder, rows)
    with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("decisions", pyarrow.dataset.dataset(folder).scanner().to_reader())
        cursor.execute("VACUUM FREEZE decisions")  # Or the first reader would pay for it.
    shutil.rmtree(folder)


def compare(rows: int, repeats: int) -> dict[str, Any]:
    """Both run as fresh processes, in turn, so start-up counts. The best time of each is kept."""
    runs: dict[str, list[dict[str, Any]]] = {"peer": [], "backtrail": []}
    with postgres.server() as url, tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
        fill(url, rows, Path(scratch) / "log")
        store = Path(scratch) / "store"
        convert = ["convert", url, "--query", _QUERY, "--memory", "1GB", "--out", store, "--json"]
        for _ in range(repeats):
            runs["peer"].append(measure("-c", _FETCH_AND_SORT, url, _QUERY))
            ours = measure("-m", "backtrail", *convert)
            shutil.rmtree(store)
            found = ours.pop("result")
            if (found["rows"], found["episodes"]) != (rows, -(-rows // STEPS)):
                raise RuntimeError(f"Read {found['rows']} rows in {found['episodes']} episodes.")
            runs["backtrail"].append(ours)
    return {name: min(times, key=lambda run: run["seconds"]) for name, times in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rows = arguments.rows
    found = Results("database").measure(f"{rows}", lambda: compare(rows, arguments.repeats))
    theirs, ours = found["peer"], found["backtrail"]
    costs = [f"{run['seconds']:.1f} s, {run['peak_bytes'] / 1e9:.2f} GB" for run in (theirs, ours)]
    print_table(
        ["Rows", "ADBC fetch and DuckDB sort", "backtrail convert", "Time against the peer"],
        [[f"{rows:,}", *costs, f"{ours['seconds'] / theirs['seconds']:.2f}"]],
    )
    print(f"Measured on {hardware()}.")


if __name__ == "__main__":
    main()
