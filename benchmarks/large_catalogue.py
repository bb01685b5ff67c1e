"""Train on a log with a large action table and judge the policy: time, peak memory and the verdict.

python -m benchmarks.large_catalogue [--rows 1000000] [--actions 10000]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import backtrail as bt
from backtrail.evaluation import Interval
from benchmarks.catalogue_logs import CATALOGUES
from benchmarks.harness import Results, hardware, print_table
from benchmarks.shuffled_log import measure


def run(rows: int, actions: int) -> dict[str, Any]:
    world = CATALOGUES["bilinear"].sized(actions=actions, rows=rows).draw(seed=0)
    with tempfile.TemporaryDirectory(prefix="backtrail-benchmark-") as scratch:
        log, later, table, policy = (
            Path(scratch) / name for name in ("log.parquet", "later.parquet", "items.parquet", "p")
        )
        for path, rows_of in {log: world.log(0), later: world.log(1), table: world.table()}.items():
            pq.write_table(rows_of, path)
        command = ("-m", "backtrail")
        options = ("--action", "item", "--action-table", table, "--out", policy, "--json")
        found = {
            "train, with its verdict": measure(*command, "train", log, *options),
            "evaluate, on a new log": measure(*command, "evaluate", policy, later, "--json"),
        }
        gain = world.gain(lambda users: bt.load(policy).act(users)["item"].to_numpy())
    for step in found.values():
        result = step.pop("result")
        result = result.get("evaluation", result)
        step |= {key: result[key] for key in ("verdict", "difference")}
        step |= {"rows": result["diagnostics"]["rows"], "gain": gain}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--actions", type=int, default=10_000)
    size = vars(parser.parse_args())
    found = Results("large_catalogue").measure(str(size), lambda: run(**size))
    print(f"{size['rows']:,} rows and {size['actions']:,} actions, on {hardware()}.\n")
    print_table(
        ["Command", "CPU", "Peak memory", "Rows judged", "Verdict", "Difference", "True gain"],
        [
            [
                name,
                f"{step['cpu_seconds']:.0f} s",
                f"{step['peak_bytes'] / 1e9:.2f} GB",
                f"{step['rows']:,}",
                step["verdict"],
                Interval(**step["difference"]),
                f"{step['gain']:.2f}",
            ]
            for name, step in found.items()
        ],
    )


if __name__ == "__main__":
    main()
